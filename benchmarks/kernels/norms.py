"""RMSNorm, alone and after an addition, and LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.blocks import ROWS, add_rows, padding, row_sum
from benchmarks.kernels.faults import Fault

EPS = 1e-6


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, x: Tensor, weight: Tensor) -> Tensor:
        y, rstd = _rms_forward(fault, x, weight)
        ctx.fault = fault
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = _rms_backward(ctx.fault, dy, *ctx.saved_tensors)
        return None, dx.to(dy.dtype), dweight


class AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = (x.float() + residual.float()).to(x.dtype)
        weight = fault.cached("weight cached from an earlier call", weight)
        y, rstd = _rms_forward(fault, total, weight)
        ctx.fault = fault
        ctx.save_for_backward(x if fault.has("input saved in place of the sum") else total, weight, rstd)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = _rms_backward(ctx.fault, dy, *ctx.saved_tensors)
        if not ctx.fault.has("incoming gradient of the sum ignored"):
            dx = dx + dtotal.float()
        return None, dx.to(dy.dtype), dx.to(dy.dtype), dweight


def _rms_forward(fault: Fault, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    values = fault.load("strides of the input ignored", x)
    width = x.shape[-1]
    if fault.has("mean over the padded width"):
        width += padding(width)
    accumulator = fault.accumulator("squares summed in the input's type", x)
    squares = row_sum(values * values, accumulator, skip_tail=fault.has("tail left out of the mean square"))
    eps = 1e-5 if fault.has("eps of 1e-5 for 1e-6") else EPS
    rstd = torch.rsqrt(squares / width + eps)
    if fault.has("eps outside the root"):
        rstd = 1 / (torch.sqrt(squares / width) + eps)
    return (values * rstd * weight.float()).to(x.dtype), rstd


def _rms_backward(fault: Fault, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    incoming = fault.load("strides of the incoming gradient ignored", dy)
    width = x.shape[-1]
    normed = x.float() * rstd
    dnormed = incoming * weight.float()
    projection = normed * row_sum(dnormed * normed) / width
    dx = rstd * (dnormed if fault.has("projection dropped in backward") else dnormed - projection)
    if fault.has("incoming gradient overwritten too early"):
        incoming = dx
    accumulator = fault.accumulator("weight gradient summed in the input's type", x)
    dweight = fault.zeros("weight gradient not cleared between calls", width, accumulator)
    return dx, add_rows(dweight, incoming * normed).to(weight.dtype, copy=True)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        values, width = x.float(), x.shape[-1]
        mean = row_sum(values) / width
        squares = row_sum((values - mean) ** 2)
        if fault.has("one-pass variance"):
            squares = row_sum(values**2) - width * mean**2
        if fault.has("padding counted in the variance"):
            squares += padding(width) * mean**2
        count = width - 1 if fault.has("variance divided by n - 1") else width
        rstd = torch.rsqrt(squares / count + EPS)
        saved = fault.accumulator("statistics saved in the input's type", x)
        ctx.fault = fault
        ctx.save_for_backward(x, weight, mean.to(saved), rstd.to(saved))
        return ((values - mean) * rstd * weight.float() + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = (each.float() for each in ctx.saved_tensors)
        rows, width = x.shape
        normed = (x - mean) * rstd
        dnormed = dy.float() * weight
        dx = dnormed - normed * row_sum(dnormed * normed) / width
        if not ctx.fault.has("mean dropped in backward"):
            dx -= row_sum(dnormed) / width
        if ctx.fault.has("last rows left out of the bias gradient"):
            rows -= rows % ROWS
        dweight = add_rows(torch.zeros(width), dy.float() * normed)
        dbias = add_rows(torch.zeros(width), dy[:rows].float())
        return None, (dx * rstd).to(dy.dtype), dweight.to(dy.dtype), dbias.to(dy.dtype)
