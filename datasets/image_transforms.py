"""From an image to a model's input: with timm's transforms, or with the image processor of a transformers model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose

from runner.errors import InvalidInput
from runner.host.imports import import_transformers
from runner.model import InputSpec


def image_transform(inputs: InputSpec, *, augment: bool = False) -> Callable[[Image.Image], Tensor]:
    shape, keys = inputs.shape, inputs.preprocessing
    if "image_processor_type" not in keys:
        grey = {"mean": (0.5,), "std": (0.5,)} if shape[0] == 1 else {}
        return create_transform(**(keys or {"input_size": shape, **grey}), is_training=augment)
    processed = _Processed(inputs.image_processor or _stored_processor(keys), shape)
    if not augment:
        return processed
    crop_and_flip, jitter, _ = create_transform((shape[1], shape[2]), is_training=True, separate=True)
    return Compose([crop_and_flip, jitter, processed])


@dataclass(frozen=True)
class _Processed:
    processor: Any
    shape: tuple[int, ...]

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = self.processor(image, return_tensors="pt")["pixel_values"][0]
        if pixels.shape != self.shape:
            raise InvalidInput(
                f"the model's image processor makes {list(pixels.shape)} of {image.width} x {image.height} pixels, "
                f"but all inputs must be {list(self.shape)}. Give it a fixed size in preprocessor_config.json"
            )
        return pixels


def _stored_processor(keys: dict[str, Any]) -> Any:
    """That of an executable file, which may name only an image processor of transformers itself."""
    library = import_transformers()
    name = str(keys["image_processor_type"])
    kind = getattr(library, name, None)
    if not (isinstance(kind, type) and issubclass(kind, library.BaseImageProcessor)):
        raise InvalidInput(
            f"transformers {library.__version__} has no image processor {name}. Name the model: model=hf"
        )
    return kind.from_dict(dict(keys))  # type: ignore[attr-defined]
