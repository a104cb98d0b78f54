"""SwiGLU, and GeGLU with the tanh approximation."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.blocks import blocks
from benchmarks.kernels.faults import Fault

ROOT = math.sqrt(2 / math.pi)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, gate: Tensor, up: Tensor) -> Tensor:
        x = fault.load("strides of the input ignored", gate)
        y = torch.zeros(gate.shape, dtype=gate.dtype)
        for block in blocks(x.shape[-1], skip_tail=fault.has("tail not written")):
            y[..., block] = x[..., block] * _sigmoid(fault, x[..., block]) * up[..., block].float()
        ctx.fault = fault
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, up = (each.float() for each in ctx.saved_tensors)
        sigmoid = _sigmoid(ctx.fault, x)
        slope = sigmoid if ctx.fault.has("term of the derivative dropped") else sigmoid + x * sigmoid * (1 - sigmoid)
        dgate = dy.float() * up * slope
        if ctx.fault.has("gate overwritten too early"):
            x = dgate
        dup = dy.float() * x * sigmoid
        if ctx.fault.has("gradient of up 2% too large"):
            dup *= 1.02
        return None, dgate.to(dy.dtype), dup.to(dy.dtype)


def _sigmoid(fault: Fault, x: Tensor) -> Tensor:
    if fault.has("sigmoid overflows"):
        return x.exp() / (1 + x.exp())
    return 1 / (1 + torch.exp(-x))


class GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, gate: Tensor, up: Tensor) -> Tensor:
        ctx.fault = fault
        ctx.save_for_backward(gate, up)
        gelu, _ = _gelu_and_slope(fault, gate.float())
        return (gelu * up.float()).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (each.float() for each in ctx.saved_tensors)
        incoming = ctx.fault.load("strides of the incoming gradient ignored", dy)
        gelu, slope = _gelu_and_slope(ctx.fault, gate)
        return None, (incoming * up * slope).to(dy.dtype), (incoming * gelu).to(dy.dtype)


def _gelu_and_slope(fault: Fault, x: Tensor) -> tuple[Tensor, Tensor]:
    if fault.has("erf in place of tanh"):
        share = (1 + torch.erf(x / math.sqrt(2))) / 2
        return x * share, share + x * torch.exp(-x * x / 2) * ROOT / 2
    if fault.has("sigmoid in place of tanh"):
        share = torch.sigmoid(1.702 * x)
        return x * share, share + 1.702 * x * share * (1 - share)
    cubic = 0.04715 if fault.has("digit of the constant dropped") else 0.044715
    inner = ROOT * (x + cubic * x**3)
    tanh = inner.tanh()
    if fault.has("tanh overflows"):
        tanh = (torch.exp(2 * inner) - 1) / (torch.exp(2 * inner) + 1)
    factor = 1 if fault.has("factor 3 dropped in backward") else 3
    inner_slope = ROOT * (1 + factor * cubic * x * x)
    share = (1 + tanh) / 2
    return x * share, share + x * (1 - tanh * tanh) * inner_slope / 2
