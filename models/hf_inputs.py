"""What a transformers model takes, as its own processor and generation config say."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from runner.errors import InvalidInput, raising
from runner.host.imports import import_transformers
from runner.model import InputSpec

from .hf_config import has_file

log = logging.getLogger(__name__)

USUAL_SIZE = 224
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def processor_source(config: Any, named: str, base: str, task: str) -> str | None:
    """Where the tokenizer or the image processor is. `named` may be an adapter of `base`, and have its own."""
    takes_images = task == "image_classification"
    files = IMAGE_PROCESSOR_FILES if takes_images else TOKENIZER_FILES
    if named != base and has_file(named, *files):
        return named
    # timm's processor is described in config.json. A tokenizer may be one file of SentencePiece.
    is_elsewhere = config.model_type == "timm_wrapper" or any(Path(base).glob("*.model"))
    if not Path(base).is_dir() or is_elsewhere or has_file(base, *files):
        return base
    if takes_images:
        log.warning(f"{base} has no image processor, so images are prepared as timm does by default.")
    else:
        log.warning(f"{base} has no tokenizer, so each byte of a text is taken as a token.")
    return None


def image_inputs(config: Any, source: str | None, trusted: bool, *, resized: bool) -> InputSpec:
    """`source` has the image processor. It decides the size, unless the user has `resized` the model."""
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or USUAL_SIZE
    channels = getattr(vision, "num_channels", 3)
    height, width = (size, size) if isinstance(size, int) else size
    if not source:
        return InputSpec((channels, height, width))
    with raising(InvalidInput, f"cannot use the image processor of {source}"):
        processor = import_transformers().AutoImageProcessor.from_pretrained(source, trust_remote_code=trusted)
        if timms := getattr(processor, "data_config", None):  # it only calls timm's transform
            return InputSpec(tuple(timms["input_size"]), timms)
        blank = Image.new("L" if channels == 1 else "RGB", (width, height))
        shape = processor(blank, return_tensors="pt")["pixel_values"].shape
        if resized:
            processor = _scaled(processor, height / shape[2], width / shape[3])
            shape = processor(blank, return_tensors="pt")["pixel_values"].shape
    stored = {**json.loads(processor.to_json_string()), "image_processor_type": type(processor).__name__}
    return InputSpec(tuple(shape[1:]), stored, image_processor=processor)


def _scaled(processor: Any, down: float, across: float) -> Any:
    stored = json.loads(processor.to_json_string())
    for key in ("size", "crop_size"):
        if lengths := stored.get(key):
            stored[key] = {side: round(x * (across if side == "width" else down)) for side, x in lengths.items() if x}
    return type(processor).from_dict(stored)


def starts_with_last_token(network: Any) -> bool:
    """Whether the decoder is first given the target's last token, which for mBART names the language."""
    with suppress(AttributeError, ValueError, TypeError):  # it has no such method, or its config no first token
        labels = torch.tensor([[1001, 1002], [1003, 1004]])
        return torch.equal(network.prepare_decoder_input_ids_from_labels(labels)[:, 0], labels[:, -1])
    return False
