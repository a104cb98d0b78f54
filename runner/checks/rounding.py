"""A device's arithmetic imitated in eager PyTorch, to measure how far rounding alone moves a result."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from runner.devices.base import Arithmetic

FLOAT32_MANTISSA = 23
MANTISSA_BITS: dict[Arithmetic, int] = {
    "fp32": 20,  # float32 devices differ in the order of their sums, which costs about three bits
    "tf32": 10,
    "fp16": 10,
    "mncore_half": 9,
    "bf16": 7,
}
SAMPLES = 6  # one is too few, since most of a gradient's noise comes from the odd ReLU that flips

_PRODUCTS = ("convolution", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_scaled_dot_product", "mkldnn_rnn")


class Rounding(TorchDispatchMode):
    """Rounds the operands and results of convolutions and matrix products, in the backward pass too."""

    def __init__(self, bits: int, stretch: float = 1.0) -> None:
        super().__init__()
        self._dropped, self._stretch = FLOAT32_MANTISSA - bits, stretch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.__name__.startswith(_PRODUCTS):
            return func(*args, **(kwargs or {}))
        return tree_map_only(Tensor, self.round, func(*tree_map_only(Tensor, self.round, args), **(kwargs or {})))

    def round(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return x
        bits = (x * self._stretch).view(torch.int32)
        return bits.add_(1 << (self._dropped - 1)).bitwise_and_(-1 << self._dropped).view(x.dtype).div_(self._stretch)


def roundings(arithmetic: Arithmetic) -> Iterator[Rounding]:
    """The format's own grid of numbers, then stretched ones: each is as coarse, and errs independently."""
    return (Rounding(MANTISSA_BITS[arithmetic], 2 ** (-sample / SAMPLES)) for sample in range(SAMPLES))
