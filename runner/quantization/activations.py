"""How a tensor that flows through the model is quantized: by a calibrated scale, or by one from its own range."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.quantization.operators import FLOAT8_LARGEST, Grid, fake_quantize

SMALLEST_SCALE = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Static:
    """The module holds the scale and the zero point, in buffers whose names start with `prefix`."""

    prefix: str
    low: int
    high: int
    axis: int | None = None  # along which they vary

    def attach(self, module: nn.Module, scale: Tensor, zero_point: Tensor | None) -> None:
        shape = () if self.axis is None else (-1,)
        if zero_point is not None:
            zero_point = zero_point.detach().to(torch.int8 if self.low < 0 else torch.uint8).reshape(shape)
        module.register_buffer(f"{self.prefix}scale", scale.detach().float().reshape(shape).clone())
        module.register_buffer(f"{self.prefix}zero_point", zero_point)

    def grid(self, module: nn.Module, x: Tensor) -> Grid:
        scale, zero_point = getattr(module, f"{self.prefix}scale"), getattr(module, f"{self.prefix}zero_point")
        if self.axis is not None:
            scale, zero_point = along(scale, self.axis, x), along(zero_point, self.axis, x)
        return Grid(scale, zero_point, self.low, self.high)

    def on_output(self, module: nn.Module, arguments: Any, y: Tensor) -> Tensor:
        """As a forward hook."""
        return fake_quantize(y, *self.grid(module, y))


@dataclass(frozen=True)
class Dynamic:
    """The scales that torchao's kernels are specified to choose. Its own code for that is under test."""

    by_row: bool
    kind: str  # "symmetric", "asymmetric" or "float8"
    low: int = -128
    high: int = 127

    def grid(self, module: nn.Module, x: Tensor) -> Grid:
        x = x.detach().float()
        lowest, highest = (x.amin(-1, True), x.amax(-1, True)) if self.by_row else (x.min(), x.max())
        lowest, highest = lowest.clamp(max=0), highest.clamp(min=0)
        if self.kind == "float8":
            scale = torch.maximum(-lowest, highest) / FLOAT8_LARGEST
            return Grid(scale.clamp(min=torch.finfo(torch.float32).tiny), None, -FLOAT8_LARGEST, FLOAT8_LARGEST)
        width = 2 * torch.maximum(-lowest, highest) if self.kind == "symmetric" else highest - lowest
        scale = (width / (self.high - self.low)).clamp(min=SMALLEST_SCALE)
        zero_point = torch.zeros_like(scale) if self.kind == "symmetric" else self.low - (lowest / scale).round()
        return Grid(scale, zero_point.clamp(self.low, self.high).to(torch.int8), self.low, self.high)


class Quantizer(nn.Module):
    """Stands in for a FakeQuantize module, whose switches are tensors that no graph can branch on."""

    def __init__(self, format_: Static, scale: Tensor, zero_point: Tensor) -> None:
        super().__init__()
        self.format = format_
        format_.attach(self, scale, zero_point)

    def forward(self, x: Tensor) -> Tensor:
        return fake_quantize(x, *self.format.grid(self, x))


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    return vector.reshape([-1 if each == axis % like.ndim else 1 for each in range(like.ndim)])
