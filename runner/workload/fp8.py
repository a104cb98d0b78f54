"""A linear layer in FP8, after Graphcore's recipe. It is emulated in float32 operators that any exporter can lower."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.formats import FORMATS, Format
from runner.protocol.job import Fp8

LARGEST_SCALE = 31
GRADIENT_HEADROOM = 3  # bits by which a gradient's scale stays below its metric's
HISTOGRAM_REACH = 48  # in powers of two, above and below 1
Rounder = Callable[[Tensor], Tensor]

E4M3 = Format("1.4.3", 3, smallest=2.0**-10, largest=240.0)
E5M2 = Format("1.5.2", 2, smallest=2.0**-17, largest=57344.0)
FLOAT16 = FORMATS["fp16"]


def amax_scale(x: Tensor, fp8: Format) -> Tensor:
    """The largest scale at which nothing overflows."""
    return _exponent(fp8.largest / x.abs().max().clamp(min=2.0**-HISTOGRAM_REACH))


def mse_scale(x: Tensor, fp8: Format) -> Tensor:
    """The scale that loses least to underflow and overflow, by a histogram of exponents. Ties give the middle one."""
    magnitudes = x.abs().flatten()
    bins = _exponent(magnitudes.clamp(2.0**-HISTOGRAM_REACH, 2.0**HISTOGRAM_REACH)).nan_to_num() + HISTOGRAM_REACH
    exponents = torch.arange(-HISTOGRAM_REACH, HISTOGRAM_REACH + 1, dtype=x.dtype, device=x.device)
    shares = torch.zeros_like(exponents).scatter_add(0, bins.long(), (magnitudes > 0).to(x.dtype)) / len(magnitudes)

    scales = torch.arange(1 - LARGEST_SCALE, LARGEST_SCALE + 1, dtype=x.dtype, device=x.device)
    underflows = exponents + scales[:, None] < math.log2(fp8.smallest)
    highest_exponent = math.floor(math.log2(fp8.largest))
    overflow = (2**exponents - 2 ** (highest_exponent - scales[:, None])).clamp(min=0)
    # Rounding within the range costs next to nothing, and the same at every scale. Without it, ties are exact.
    costs = (shares * torch.where(underflows, 2**exponents, overflow).square()).sum(1)
    cheapest = (costs == costs.min()).to(x.dtype)
    return ((scales * cheapest).sum() / cheapest.sum()).floor()


def _exponent(x: Tensor) -> Tensor:
    """floor(log2(x)), exactly, however a device computes its logarithm."""
    nearest = x.log2().round()
    return nearest - (x < 2**nearest).to(x.dtype)


class LinearFP8(nn.Module):
    """Inputs and weights in 1.4.3, the incoming gradient in 1.5.2, the product in float16, the bias as it is."""

    def __init__(self, linear: nn.Linear, settings: Fp8) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias, self.settings = linear.weight, linear.bias, settings

    def forward(self, x: Tensor) -> Tensor:
        operand = functools.partial(self._scaled_and_rounded, fp8=E4M3)
        gradient = functools.partial(self._scaled_and_rounded, fp8=E5M2, headroom=GRADIENT_HEADROOM)
        product = functional.linear(*(_Rounded.apply(each.float(), operand, None) for each in (x, self.weight)))
        product = _Rounded.apply(product.float(), FLOAT16.round, gradient)
        return product if self.bias is None else product + self.bias

    def _scaled_and_rounded(self, x: Tensor, fp8: Format, headroom: int = 0) -> Tensor:
        """The scale is a power of two, so taking it out again before the product changes no digit."""
        metric = {"amax": amax_scale, "mse": mse_scale}.get(self.settings.scale_metric)
        scale = metric(x, fp8) if metric else x.new_full((), self.settings.scale)
        factor = 2 ** (scale.clamp(max=LARGEST_SCALE) - headroom).clamp(min=-LARGEST_SCALE)
        return fp8.round(x * factor) / factor


class _Rounded(torch.autograd.Function):
    """Rounds a tensor. Its gradient passes through, rounded in a way of its own or not at all."""

    is_surrogate = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, of_value: Rounder, of_gradient: Rounder | None) -> Tensor:
        ctx.of_gradient = of_gradient
        return of_value(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.of_gradient(gradients[0]) if ctx.of_gradient else gradients[0], None, None


def with_fp8(module: nn.Module, settings: Fp8) -> nn.Module:
    """The module with each nn.Linear in it replaced. The parameters, and their names, stay."""
    if type(module) is nn.Linear:  # a subclass computes something of its own
        return LinearFP8(module, settings)
    for name, child in module._modules.items():  # named_children would skip a second use of one module
        module._modules[name] = child if child is None else with_fp8(child, settings)
    return module
