"""What a quantized format means, as two operators.

To torch each is its plain arithmetic. The default exporter writes them as QuantizeLinear and DequantizeLinear, and the
checks find a model's codes by them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

FLOAT8_LARGEST = 448  # of e4m3


class Grid(NamedTuple):
    """The numbers that codes stand for. Its tensors broadcast to the quantized one."""

    scale: Tensor
    zero_point: Tensor | None  # None: the codes are float8
    low: int
    high: int

    def scaled(self, x: Tensor) -> Tensor:
        """Within the range, in units of the scale, and not yet rounded."""
        zero = 0 if self.zero_point is None else self.zero_point.float()
        return torch.clamp(x.float() / self.scale.float(), self.low - zero, self.high - zero)  # type: ignore[arg-type]

    def rounded(self, scaled: Tensor) -> Tensor:
        return scaled.to(torch.float8_e4m3fn).float() if self.zero_point is None else scaled.round()

    def spacing(self, rounded: Tensor) -> Tensor | float:
        """Between a scaled number and the next one further from zero."""
        return (rounded.abs().clamp(min=2.0**-6).log2().floor() - 3).exp2() if self.zero_point is None else 1.0


def _fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, known: Tensor | None = None
) -> Tensor:
    """The nearest numbers that codes stand for. `known` has them as a library's kernel has found them."""
    if known is not None:
        return known.clone()
    grid = Grid(scale, zero_point, low, high)
    return (grid.rounded(grid.scaled(x)) * scale.float()).to(x.dtype)


def _dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    """`scale` has the rank of `codes`, and one number for each block of them. `bits` is the width of a code."""
    blocks = [size for count, length in zip(scale.shape, codes.shape) for size in (count, length // count)]
    of_blocks = [size for count in scale.shape for size in (count, 1)]
    values = codes.float().reshape(blocks)
    if zero_point is not None:
        values = values - zero_point.float().reshape(of_blocks)
    return (values * scale.float().reshape(of_blocks)).reshape(codes.shape)


SCHEMAS = {
    "fake_quantize": "(Tensor x, Tensor scale, Tensor? zero_point, int low, int high, Tensor? known=None) -> Tensor",
    "dequantize": "(Tensor codes, Tensor scale, Tensor? zero_point, int bits) -> Tensor",
}
_library = torch.library.Library("runner_quantization", "DEF")
for _name, _definition in {"fake_quantize": _fake_quantize, "dequantize": _dequantize}.items():
    _library.define(_name + SCHEMAS[_name])
    _library.impl(_name, _definition, "CompositeImplicitAutograd")
fake_quantize = torch.ops.runner_quantization.fake_quantize.default
dequantize = torch.ops.runner_quantization.dequantize.default
