"""Causal attention with grouped heads, computed as flash attention does. The axes are heads, tokens and features."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.blocks import blocks
from benchmarks.kernels.faults import Fault


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        owners = _owners(fault, q, k)
        keys, values = k[owners].float(), v[owners].float()
        peak = torch.full((*q.shape[:-1], 1), -torch.inf)
        total = torch.zeros_like(peak)
        summed = torch.zeros(q.shape, dtype=fault.accumulator("output summed in the input's type", q))
        for block in blocks(k.shape[1], skip_tail=fault.has("last keys skipped")):
            scores = _scores(fault, q, keys, block)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            if fault.has("no maximum subtracted"):
                new_peak = torch.zeros_like(peak)
            weights, shrink = torch.exp(scores - new_peak), torch.exp(peak - new_peak)
            total = total * shrink + weights.sum(-1, keepdim=True)
            if not fault.has("accumulator not rescaled"):
                summed *= shrink
            summed += _operand(weights, q.dtype) @ values[:, block]
            peak = new_peak
        out = (summed / total).to(q.dtype)
        log_sum = (peak + total.log()).to(fault.accumulator("log-sum-exp saved in the input's type", q))
        ctx.fault = fault
        ctx.save_for_backward(q, k, v, out, log_sum)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        fault, incoming = ctx.fault, dout.float()
        q, k, v, out, log_sum = ctx.saved_tensors
        owners = _owners(fault, q, k)
        keys, values = k[owners].float(), v[owners].float()
        row_term = (incoming * out.float()).sum(-1, keepdim=True)
        if fault.has("row term dropped in backward"):
            row_term.zero_()
        dq, dkeys, dvalues = torch.zeros(q.shape), torch.zeros(keys.shape), torch.zeros(values.shape)
        for block in blocks(k.shape[1], skip_tail=fault.has("last keys skipped")):
            weights = torch.exp(_scores(fault, q, keys, block) - log_sum)
            dvalues[:, block] = _operand(weights, q.dtype).mT @ incoming
            dscores = _operand(weights * (incoming @ values[:, block].mT - row_term), q.dtype)
            dq += dscores @ keys[:, block] * _scale(fault, q)
            dkeys[:, block] = dscores.mT @ q.float() * _scale(fault, q)
        dk, dv = torch.zeros(k.shape), torch.zeros(v.shape)
        for head, owner in enumerate(owners):
            if fault.has("key gradient not summed over the group"):
                dk[owner] = 0
            dk[owner] += dkeys[head]
            dv[owner] += dvalues[head]
        return None, dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _owners(fault: Fault, q: Tensor, k: Tensor) -> Tensor:
    """The head of the keys that each head of the queries reads."""
    heads, group = torch.arange(len(q)), len(q) // len(k)
    return heads % len(k) if fault.has("wrong head grouping") else heads // group


def _scale(fault: Fault, q: Tensor) -> float:
    scale = q.shape[-1] ** -0.5
    return 1.03 * scale if fault.has("scale 3% too large") else scale


def _scores(fault: Fault, q: Tensor, keys: Tensor, block: slice) -> Tensor:
    scores = q.float() @ keys[:, block].mT * _scale(fault, q)
    tokens = torch.arange(q.shape[1])
    last_seen = tokens + 1 if fault.has("mask off by one") else tokens
    return scores.masked_fill(tokens[block] > last_seen[:, None], -torch.inf)


def _operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor cores take operands of the input's type, and sum in float32."""
    return x.to(dtype).float()
