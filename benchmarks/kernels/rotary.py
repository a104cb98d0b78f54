"""Rotary embedding of queries and keys."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.faults import Fault

BASE = 10_000.0


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if fault.has("positions off by one"):
            positions = positions + 1
        size = q.shape[-1]
        frequencies = BASE ** (-torch.arange(0, size, 2).float() / size)
        dtype = fault.accumulator("angles in the input's type", q)
        angles = positions[:, None].to(dtype) * frequencies.to(dtype)
        angles = fault.cached("angles cached from an earlier call", angles.float())
        ctx.fault = fault
        ctx.save_for_backward(angles)
        return _rotate(fault, q, angles), _rotate(fault, k, angles)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        (angles,) = ctx.saved_tensors
        back = angles if ctx.fault.has("wrong sign in backward") else -angles
        return None, _rotate(Fault(), dq, back), _rotate(Fault(), dk, back), None


def _rotate(fault: Fault, x: Tensor, angles: Tensor) -> Tensor:
    first, second = fault.load("strides of the input ignored", x).chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    new_first = first * cos - second * sin
    if fault.has("first half overwritten too early"):
        first = new_first
    return torch.cat([new_first, second * cos + first * sin], -1).to(x.dtype)
