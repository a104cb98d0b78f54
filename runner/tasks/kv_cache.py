"""transformers' static cache, taken apart into named tensors and the plain values around them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from runner.errors import DeviceUnavailable
from runner.host.imports import import_transformers
from runner.step import Tensors

OLDEST_TRANSFORMERS = "5.5"  # whose static layers count their tokens in a tensor
# A sliding layer counts its tokens in Python. A full one gives the same results, since the mask applies the window.
WITHOUT_WINDOW = {
    "StaticSlidingWindowLayer": "StaticLayer",
    "StaticSlidingWindowCompressedLayer": "StaticCompressedLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer": "LinearAttentionAndStaticFullAttentionLayer",
}


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor of the cache."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class KvCache:
    """Between two calls of the model it holds no tensor, so a tracer cannot leave one of its own in it."""

    def __init__(self, config: Any, length: int) -> None:
        transformers = import_transformers()
        layer = getattr(transformers.cache_utils, "StaticLayer", None)
        if not (layer and torch.is_tensor(getattr(layer(1), "cumulative_length", None))):
            found = transformers.__version__
            raise DeviceUnavailable(f"mode=generate needs transformers {OLDEST_TRANSFORMERS} or later, not {found}")
        self._cache = transformers.StaticCache(config=config, max_cache_len=length)
        for layer in self._cache.layers:
            if full := WITHOUT_WINDOW.get(type(layer).__name__):
                layer.__class__, layer.max_cache_len = getattr(transformers.cache_utils, full), length
        self.layout = self.take_apart()[0]  # for each layer, its attributes

    def assemble(self, tensor_of: Callable[[Slot], Tensor]) -> Any:
        """The object to pass to the model."""
        for layer, attributes in zip(self._cache.layers, self.layout):
            for name, value in attributes.items():
                setattr(layer, name, _filled(value, tensor_of))
        return self._cache

    def take_apart(self) -> tuple[list[dict[str, Any]], Tensors]:
        """The layout and the tensors, as the model has left them."""
        tensors: Tensors = {}
        layout = [_emptied(vars(layer), f"layer{number}", tensors) for number, layer in enumerate(self._cache.layers)]
        for layer, attributes in zip(self._cache.layers, layout):
            for name, value in attributes.items():
                setattr(layer, name, value)
        return layout, tensors


def _emptied(value: Any, name: str, tensors: Tensors) -> Any:
    if isinstance(value, dict):
        return {key: _emptied(item, f"{name}_{key}", tensors) for key, item in value.items()}
    if isinstance(value, Tensor):
        tensors[name] = value
        return Slot(name, tuple(value.shape), value.dtype)
    return value


def _filled(value: Any, tensor_of: Callable[[Slot], Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, tensor_of) for key, item in value.items()}
    return tensor_of(value) if isinstance(value, Slot) else value
