"""Any model of transformers: by hub id, by folder, or by model type with random weights."""

from __future__ import annotations

import copy
import dataclasses
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.errors import InvalidInput, listing, raising
from runner.host.imports import import_transformers
from runner.model import InputSpec, Model, TokenSpec
from runner.storage.files import SCRATCH
from runner.tasks.classification import are_imagenets

from .hf_adapters import find_lora, save_and_unload
from .hf_config import chosen_task, generation_config, model_types, read_config, without_cache
from .hf_inputs import image_inputs, processor_source, starts_with_last_token
from .hf_loading import LOADING_KEYS, Loader
from .hf_shrinking import shrunken

log = logging.getLogger(__name__)

SEQUENCE_LENGTH = 32


class Transformers(Model):
    known_names = staticmethod(model_types)
    size_advice = "model.shrink=true builds a tiny version of it"

    def __init__(
        self,
        name: str,
        task: str | None = None,
        shrink: bool | None = None,
        sequence_length: int | None = None,
        num_classes: int | None = None,
        trust_remote_code: bool | None = None,
        recompute: bool | None = None,
        lora: dict[str, Any] | None = None,
        args: dict[str, Any] | None = None,
    ) -> None:
        self._trusted = bool(trust_remote_code)
        self.recomputes = bool(recompute)
        args = dict(args or {})
        loading = {key: args.pop(key) for key in LOADING_KEYS if key in args}
        named = _source(name)
        self._lora = find_lora(named, lora)
        source = self._lora.base() if self._lora and self._lora.source else named
        config = read_config(name, source, args, self._trusted)
        self._task = task = chosen_task(name, config, task or (self._lora.task if self._lora else None), self._trusted)
        self._loader = Loader(task, loading, self._trusted)
        if task == "causal_lm" and hasattr(config, "is_decoder"):
            config.is_decoder = True  # BERT and its like can be either
        if shrink:
            with raising(InvalidInput, f"cannot shrink {name}", advice="Set its sizes with model.args"):
                config = shrunken(config, self._loader.random, keep=args)
                source = None
                named = None
        self._config = config
        self._source = source
        self.pretrained_source = named or "random"
        self._generation = generation_config(config, source)
        self._processor_source = processor_source(config, named, source, task) if named and source else None
        if task.endswith("classification"):
            self.num_classes = num_classes or config.num_labels
            self.class_names = _class_names(config, task) if self.num_classes == config.num_labels else None
        elif num_classes:
            raise InvalidInput(f"model.num_classes is for classifiers, and the task of {name} is {task}")
        if task == "image_classification":
            resized = "image_size" in (*args, *args.get("vision_config", ()))
            inputs = image_inputs(config, self._processor_source, self._trusted, resized=resized)
        else:
            inputs = InputSpec(task=task, tokens=self._tokens(name, sequence_length or SEQUENCE_LENGTH))
        self.inputs = dataclasses.replace(inputs, problem_type=config.problem_type if self.num_classes else None)

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        config = without_cache(self._config_for(num_classes))
        resized_head = num_classes not in (None, self._config.num_labels)
        source = self._source if pretrained else None
        if source:
            network, lacking = self._loader.pretrained(config, source, resized_head=resized_head)
        else:
            network = self._loader.random(config)
            lacking = set()
        if self._lora:
            lacking -= self._lora.add_to(network, self._task, pretrained=bool(source), resized_head=resized_head)
        if lacking:
            log.warning(f"{source} lacks these weights of the new head, which start at random: {listing(lacking, 3)}")
        if network.can_generate():
            network.generation_config = copy.deepcopy(self._generation)
        if self.recomputes:
            with raising(InvalidInput, "model.recompute=true is not for this model"):
                network.gradient_checkpointing_enable({"use_reentrant": False})
            with suppress(AttributeError):  # only the reentrant kind needs this hook, which not every version adds
                network.disable_input_require_grads()
        return network

    def export(self, network: nn.Module, folder: Path) -> None:
        """The folder `transformers`, which `from_pretrained` and `model.name` read."""
        trained: Any = network
        config = self._config_for(trained.config.num_labels if self.num_classes else None)
        if not hasattr(trained.config, "quantization_config"):  # loading has made plain weights of them
            vars(config).pop("quantization_config", None)
        if names := self.class_names:
            config.update({"id2label": dict(enumerate(names)), "label2id": {x: n for n, x in enumerate(names)}})
        # The trained network would also save what we have changed in order to load and run it.
        with torch.device("meta"):
            plain = self._loader.random(config)
            adapted = self._lora.empty(plain, self._task) if self._lora else None
        _share_tensors(trained, plain)
        target = folder / "transformers"
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as scratch:
            if adapted is not None:
                save_and_unload(adapted, scratch, base_folder=target)
            plain.save_pretrained(scratch)
            if plain.can_generate():  # `save_pretrained` refuses some that load, such as a temperature without sampling
                self._generation.to_json_file(Path(scratch, "generation_config.json"))
            if processor := self.inputs.image_processor or self._text_processor():
                processor.save_pretrained(scratch)
            target.mkdir(exist_ok=True)
            for file in Path(scratch).iterdir():
                file.replace(target / file.name)

    def _config_for(self, num_classes: int | None) -> Any:
        config = copy.deepcopy(self._config)
        tokens = self.inputs.tokens
        if num_classes not in (None, config.num_labels):
            config.num_labels = num_classes
        if num_classes and tokens and getattr(config, "pad_token_id", 0) is None:  # it finds the last token by this
            config.pad_token_id = tokens.pad_id
        return config

    def _text_processor(self) -> Any:
        if not (self._processor_source and self.inputs.tokens):
            return None
        library = import_transformers()
        auto = library.AutoProcessor if self._task == "speech" else library.AutoTokenizer
        return auto.from_pretrained(self._processor_source, trust_remote_code=self._trusted)

    def _tokens(self, name: str, length: int) -> TokenSpec:
        size = getattr(self._config.get_text_config(decoder=True), "vocab_size", None)
        if not size:
            raise InvalidInput(f"the config of {name} has no vocab_size. Set model.args.vocab_size")

        def first_id(config: Any, *keys: str) -> int | None:
            values = [getattr(config, key, None) for key in keys]
            ids = [each for value in values for each in (value if isinstance(value, list) else [value])]
            return next((each for each in ids if each is not None and 0 <= each < size), None)

        # A model finds padding by the token in its own config, which the generation config may contradict.
        pad_id = first_id(generation_config(self._config, None), "pad_token_id", "eos_token_id") or 0
        start_id, wraps = None, False
        if self._task in ("seq2seq", "speech"):
            start_id = first_id(self._generation, "decoder_start_token_id", "bos_token_id")
            with torch.device("meta"):
                outline = self._loader.random(copy.deepcopy(self._config))
            wraps = starts_with_last_token(outline)
        return TokenSpec(
            self._config.model_type,
            length,
            size,
            self._processor_source,
            pad_id,
            start_id,
            trust_remote_code=self._trusted,
            starts_with_last=wraps,
        )


def _source(name: str) -> str | None:
    """A folder or a hub id. A model type has none."""
    library = import_transformers()
    folder = Path(name).expanduser()
    if folder.is_dir():
        return str(folder)
    return None if name in library.CONFIG_MAPPING else name


def _share_tensors(source: nn.Module, target: nn.Module) -> None:
    """They keep their types, and are tied as in `source`."""
    for name, x in (*source.named_parameters(remove_duplicate=False), *source.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(target.get_submodule(owner), attribute, x)


def _class_names(config: Any, task: str) -> list[str] | None:
    """ImageNet's classes are known by their number, and with the ids that its folders have."""
    names = [str(config.id2label[number]) for number in range(config.num_labels)]
    if not names or names[0] == "LABEL_0" or (task == "image_classification" and are_imagenets(names)):
        return None
    return names
