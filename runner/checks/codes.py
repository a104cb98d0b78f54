"""The codes of a tensor that the model quantizes. Near the boundary between two codes, either is right."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.quantization.activations import along
from runner.quantization.operators import Grid, fake_quantize

CODES = "codes"


class Codes(NamedTuple):
    """It has the fields and methods of a `Choice`."""

    scores: Tensor  # the values, before they are rounded
    grid: Grid
    indices: Tensor  # what the operator returns: the numbers that the codes stand for, or the codes themselves
    side: str = CODES

    def scores_at(self, indices: Tensor) -> Tensor:
        """The values nearest to `scores` that round to these codes. For right codes they are `scores` themselves.

        As far as a number is none that a code stands for, it moves its value too.
        """
        if indices.shape != self.indices.shape:
            return torch.full(self.indices.shape, torch.nan, device=self.indices.device)
        grid, scale = self.grid, self.grid.scale.detach().float()
        values = indices.detach().float()
        if grid.zero_point is not None and not self.indices.is_floating_point():
            values = (values - grid.zero_point) * scale
        nearest = grid.rounded(grid.scaled(values)).detach()
        reach = grid.spacing(nearest) / 2
        within = grid.scaled(self.scores).detach().clamp(nearest - reach, nearest + reach)
        return (within - nearest) * scale + values

    def as_own(self, tapped: Tensor) -> Tensor:
        return tapped.to(self.indices, copy=True)

    def result_with(self, indices: Tensor) -> Tensor:
        """It keeps the gradient that passes straight through."""
        return self.indices + (indices - self.indices).detach() if self.indices.requires_grad else indices


def codes_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Codes | None:
    """None unless `func` quantizes a tensor."""
    if func is fake_quantize:
        return Codes(args[0], Grid(*args[1:5]), result)
    if func is torch.fake_quantize_per_channel_affine:
        x, scale, zero_point, axis, low, high = _positional(args, kwargs, "axis")
        return Codes(x, Grid(along(scale, axis, x), along(zero_point, axis, x), low, high), result)
    if func is torch.fake_quantize_per_tensor_affine or _is_decomposed(func):
        x, scale, zero_point, low, high = _positional(args, kwargs)[:5]
        return Codes(x, Grid(_as_tensor(scale, x), _as_tensor(zero_point, x), low, high), result)
    return None


def _is_decomposed(func: Any) -> bool:
    """The operator of a model that torchao's flow for exported graphs has converted."""
    is_operator = isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return is_operator and str(func).startswith("quantized_decomposed.quantize_per_tensor")


def _positional(args: Any, kwargs: dict[str, Any], *further: str) -> list[Any]:
    names = ("input", "scale", "zero_point", *further, "quant_min", "quant_max")
    return [*args, *(kwargs[name] for name in names[len(args) :])]


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    return number.reshape(()) if isinstance(number, Tensor) else like.new_full((), number, dtype=torch.float32)
