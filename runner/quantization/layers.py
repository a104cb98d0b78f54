"""A layer whose weight is held as codes and scales. It keeps its class's own code, which reads `weight` as before."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from runner.quantization.activations import Dynamic, Static
from runner.quantization.operators import dequantize, fake_quantize

CODES, SCALE, ZERO_POINT = "weight_codes", "weight_scale", "weight_zero_point"


@dataclass(frozen=True)
class Kernels:
    """How to make a library's tensor subclass again, whose operators are that library's kernels."""

    subclass: Any
    context: Any  # as `__tensor_flatten__` gives it
    attributes: Mapping[str, str]  # of the layer, by the names of the subclass's inner tensors
    quantize_input: Callable[[Any, Tensor], Tensor] | None = None  # from the weight and an input, as its kernel does
    places: tuple[str, ...] | None = None  # the types of device that have them. None is all

    def weight_of(self, layer: nn.Module) -> Tensor:
        tensors = {inner: getattr(layer, name).detach() for inner, name in self.attributes.items()}
        return self.subclass.__tensor_unflatten__(tensors, self.context, None, None)


class Quantized(nn.Module):
    """Mixed into a layer's class by `make_quantized`."""

    weight_codes: Tensor
    weight_scale: Tensor | None  # None: `weight_codes` are the values themselves, in a format that we do not know
    weight_zero_point: Tensor | None
    bits: int
    dtype: torch.dtype
    input_format: Static | Dynamic | None = None
    kernels: Kernels | None = None
    own_weight: Tensor | None = None  # of `kernels`, on a device that runs them
    was_changed = False  # its float weight, by the function that then quantized it, as SmoothQuant and AWQ do
    shows_codes = False  # of its input, even though a kernel makes them

    @property
    def weight(self) -> Tensor:
        if self.own_weight is not None:
            return self.own_weight
        if self.weight_scale is None:
            return self.weight_codes
        return dequantize(self.weight_codes, self.weight_scale, self.weight_zero_point, self.bits).to(self.dtype)

    @property
    def bias(self) -> Tensor | None:
        """An integer kernel adds it to its sum, and so has it in that sum's units."""
        if "bias_codes" in self._buffers:
            return dequantize(self.bias_codes, self.bias_scale, None, 32).to(self.dtype)
        return self._parameters.get("bias")

    def forward(self, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if self.own_weight is None and "weight_act_pre_scale" in self._buffers:
            x = x * self.weight_act_pre_scale  # type: ignore[operator]  # of AWQ and SmoothQuant
        if isinstance(self, nn.Linear) and x.ndim > 2:  # so that no reshaping stands between its codes and its product
            return self._product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return self._product(x, *arguments, **keywords)

    def _product(self, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if self.input_format and self.own_weight is None:
            x = fake_quantize(x, *self.input_format.grid(self, x))
        elif self.input_format and self.shows_codes and self.kernels and self.kernels.quantize_input:
            fake_quantize(x, *self.input_format.grid(self, x), self.kernels.quantize_input(self.own_weight, x))
        return super().forward(x, *arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module names the mixed class."""
        return _empty, (type(self).__bases__[1],), self.__dict__


def make_quantized(layer: nn.Module, codes: Tensor, scale: Tensor | None, zero_point: Tensor | None, bits: int) -> Any:
    """In place. The codes are a parameter, so that copies of the layer share them."""
    dtype = layer._parameters.pop("weight").dtype  # type: ignore[union-attr]
    layer.__class__ = _mixed(type(layer))  # type: ignore[arg-type]
    layer.register_parameter(CODES, nn.Parameter(codes.detach(), requires_grad=False))
    layer.register_buffer(SCALE, scale)
    layer.register_buffer(ZERO_POINT, zero_point)
    vars(layer).update(bits=bits, dtype=dtype)
    return layer


def quantized_layers(module: nn.Module) -> Iterator[tuple[str, Quantized]]:
    return ((name, each) for name, each in module.named_modules() if isinstance(each, Quantized))


def has_own_kernels(module: nn.Module, place: torch.device) -> bool:
    return any(_has_kernels(layer, place) for _, layer in quantized_layers(module))


def use_own_kernels(module: nn.Module, place: torch.device) -> None:
    """For a module that lies in `place`, and stays there."""
    for _, layer in quantized_layers(module):
        if layer.kernels and _has_kernels(layer, place):
            vars(layer)["own_weight"] = layer.kernels.weight_of(layer)


def size_in_bytes(module: nn.Module) -> float:
    """Of its weights, as they would be stored."""
    widths = {id(layer.weight_codes): layer.bits / 8 for _, layer in quantized_layers(module)}
    tensors = {id(x): x for x in module.state_dict(keep_vars=True).values()}
    return sum(x.numel() * widths.get(key, x.element_size()) for key, x in tensors.items())


def _has_kernels(layer: Quantized, place: torch.device) -> bool:
    return layer.kernels is not None and place.type in (layer.kernels.places or [place.type])


@functools.lru_cache(None)
def _mixed(kind: type) -> type:
    return type(f"Quantized{kind.__name__}", (Quantized, kind), {})


def _empty(kind: type) -> Any:
    return object.__new__(_mixed(kind))
