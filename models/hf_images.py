"""The input of a transformers model that classifies images, in timm's terms."""

from __future__ import annotations

from typing import Any

from runner.errors import InvalidInput, raising
from runner.host.imports import import_transformers
from runner.model import InputSpec

USUAL_SIZE = 224
INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def image_inputs(config: Any, source: str | None, trusted: bool) -> InputSpec:
    """The size is the config's if it has one, so that it follows `model.args.image_size`."""
    stored: dict[str, Any] = {}
    if source:
        with raising(InvalidInput, f"cannot read the image processor of {source}"):
            stored = (
                import_transformers().AutoImageProcessor.from_pretrained(source, trust_remote_code=trusted).to_dict()
            )
    vision = getattr(config, "vision_config", config)
    resized = stored.get("size") or {}
    cropped = stored.get("crop_size") if stored.get("do_center_crop") else None
    processed = _pair(cropped or resized)
    size, channels = _pair(getattr(vision, "image_size", None)) or processed, getattr(vision, "num_channels", 3)
    shape = (channels, *(size or (USUAL_SIZE, USUAL_SIZE)))
    if not stored:
        return InputSpec(shape)
    normalizes = stored.get("do_normalize", True)
    preprocessing = {
        "input_size": shape,
        "interpolation": INTERPOLATIONS.get(int(stored.get("resample", 2)), "bilinear"),
        "mean": tuple(stored["image_mean"]) if normalizes else (0.0,) * channels,
        "std": tuple(stored["image_std"]) if normalizes else (1.0,) * channels,
        "crop_pct": stored.get("crop_pct") or (processed[0] / _pair(resized)[0] if cropped and resized else 1.0),
        "crop_mode": "center" if resized.get("shortest_edge") else "squash",
    }
    return InputSpec(shape, preprocessing)


def _pair(size: Any) -> tuple[int, ...]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size[side] for side in ("height", "width") if size.get(side)]
    return (size, size) if isinstance(size, int) else tuple(size or ())
