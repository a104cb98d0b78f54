"""transformers' static cache, taken apart into named tensors and the plain values around them."""

from __future__ import annotations

import functools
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

    @property
    def is_counter(self) -> bool:
        """Whether it holds the number of tokens that its layer has seen."""
        return not self.shape and not self.dtype.is_floating_point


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
        self.length = length
        self.has_attention = any(hasattr(layer, "max_cache_len") for layer in self._cache.layers)
        self.has_recurrence = any(hasattr(layer, "recurrent_states") for layer in self._cache.layers)
        self._cache.update = functools.partial(_update, self._cache)
        self.layout = self.take_apart()[0]  # for each layer, its attributes

    def assemble(self, tensor_of: Callable[[Slot], Tensor], place: torch.device) -> Any:
        """The object to pass to a model that runs on `place`."""
        for layer, attributes in zip(self._cache.layers, self.layout):
            for name, value in attributes.items():
                setattr(layer, name, _filled(value, tensor_of, place))
        return self._cache

    def take_apart(self) -> tuple[list[dict[str, Any]], Tensors]:
        """The layout and the tensors, as the model has left them. The counters are left out."""
        tensors: Tensors = {}
        layout = [_emptied(vars(layer), f"layer{number}", tensors) for number, layer in enumerate(self._cache.layers)]
        for layer, attributes in zip(self._cache.layers, layout):
            for name, value in attributes.items():
                setattr(layer, name, value)
        return layout, tensors


def _update(cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, *rest: Any, **keywords: Any) -> Any:
    layer = cache.layers[layer_idx]
    if hasattr(layer, "cumulative_length"):  # it is raised in place, but a model may hold on to the old count
        layer.cumulative_length = layer.cumulative_length.clone()
    if layer.keys is not None:  # under autocast the new ones are narrower than the cache
        key_states, value_states = key_states.to(layer.keys.dtype), value_states.to(layer.values.dtype)
    return type(cache).update(cache, key_states, value_states, layer_idx, *rest, **keywords)


def _emptied(value: Any, name: str, tensors: Tensors) -> Any:
    if isinstance(value, dict):
        return {key: _emptied(item, f"{name}_{key}", tensors) for key, item in value.items()}
    if isinstance(value, Tensor):
        slot = Slot(name, tuple(value.shape), value.dtype)
        if not slot.is_counter:
            tensors[name] = value
        return slot
    return value


def _filled(value: Any, tensor_of: Callable[[Slot], Tensor], place: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, tensor_of, place) for key, item in value.items()}
    if isinstance(value, torch.device):
        return place
    return tensor_of(value) if isinstance(value, Slot) else value
