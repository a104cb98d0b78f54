"""The number formats that devices compute in."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of the mantissa, without the hidden bit
    floor: float = 0.0  # a relative error that a few roundings in one direction explain, as of a constant factor
    smallest: float = 0.0  # the least number above zero, where values of a model may fall below it
    largest: float = math.inf
    block: int = 1  # this many operands of a product share one exponent, and have no hidden bit

    @property
    def is_narrow(self) -> bool:
        """About 16 bits wide, so that rounding sets most limits."""
        return self.floor > 0

    def round(self, x: Tensor) -> Tensor:
        """To the nearest number of a format that has a range, ties to even. Beyond that range it saturates."""
        x = x.clamp(-self.largest, self.largest)
        smallest_normal = self.smallest * 2**self.bits
        # An inexact logarithm does no harm: next to a power of two, both grids round to that power.
        spacing = 2 ** (x.abs().clamp(min=smallest_normal).log2().floor() - self.bits)
        return (x / spacing).round() * spacing


# By a device's `arithmetic`.
FORMATS = {
    "fp32": Format("fp32", 20),  # float32 devices differ in the order of their sums, which costs about three bits
    "mncore_single": Format("MN-Core's pseudo-single", 16, block=8),
    "tf32": Format("tf32", 10, floor=1.5e-3),
    "fp16": Format("fp16", 10, floor=1.5e-3, smallest=2.0**-24, largest=65504.0),
    "mncore_half": Format("MN-Core's half", 9, floor=3e-3, smallest=2.0**-30, block=16),
    "bf16": Format("bf16", 7, floor=1e-2),
}
HALF_TYPES = {torch.float16: FORMATS["fp16"], torch.bfloat16: FORMATS["bf16"]}
