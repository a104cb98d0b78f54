"""Cross-entropy, alone and after a linear layer, and KL divergence."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.blocks import ROWS, blocks, padding, row_sum
from benchmarks.kernels.faults import Fault

IGNORED = -100
SMOOTHING = 0.1


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, logits: Tensor, labels: Tensor) -> Tensor:
        # As in Liger, the caller's logits become their gradient, and autograd is not told.
        buffer = logits.contiguous().data
        loss = _loss_in_place(fault, buffer, labels, _count(fault, labels), SMOOTHING)
        ctx.fault = fault
        ctx.save_for_backward(buffer)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        (dlogits,) = ctx.saved_tensors
        return None, dlogits if ctx.fault.has("incoming gradient ignored") else _scaled(dlogits, dloss), None


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        count = fault.cached("count cached from an earlier call", _count(fault, labels))
        loss, dx = torch.zeros(()), torch.zeros_like(x)
        dweight = torch.zeros(weight.shape, dtype=fault.accumulator("weight gradient summed in the input's type", x))
        chunks = blocks(len(x), ROWS, skip_tail=fault.has("last rows skipped"))
        for chunk in chunks:
            if fault.has("mean of the chunks' means"):
                count = _count(fault, labels[chunk]) * len(chunks)
            buffer = (x[chunk].float() @ weight.float().T).to(x.dtype)
            loss += _loss_in_place(fault, buffer, labels[chunk], count, smoothing=0.0)
            dx[chunk] = buffer.float() @ weight.float()
            dweight += buffer.float().T @ x[chunk].float()
        ctx.fault = fault
        ctx.save_for_backward(dx, dweight.to(weight.dtype))
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.saved_tensors
        if not ctx.fault.has("incoming gradient ignored for the weight"):
            dweight = _scaled(dweight, dloss)
        return None, _scaled(dx, dloss), dweight, None


def _count(fault: Fault, labels: Tensor) -> Tensor:
    if fault.has("ignored labels counted"):
        return torch.tensor(len(labels))
    return (labels != IGNORED).sum().clamp(min=1)


def _scaled(gradient: Tensor, dloss: Tensor) -> Tensor:
    return (gradient.float() * dloss).to(gradient.dtype)


def _loss_in_place(fault: Fault, logits: Tensor, labels: Tensor, count: Tensor, smoothing: float) -> Tensor:
    """Returns the loss of these rows, and writes its gradient over `logits`."""
    kept = labels != IGNORED
    x, columns, classes = logits[kept].float(), labels[kept, None], logits.shape[-1]
    peak, total = _online_softmax(fault, x)
    probabilities = torch.exp(x - peak) / total
    probabilities = probabilities.to(fault.accumulator("probabilities rounded to the input's type", logits)).float()
    spread = 0.0 if fault.has("smoothing left out of the gradient") else smoothing
    at_label = torch.zeros_like(x).scatter(1, columns, 1 - spread)
    logits[kept] = ((probabilities - spread / classes - at_label) / count).to(logits.dtype)
    if not fault.has("ignored rows keep their logits"):
        logits[~kept] = 0
    source = logits[kept].float() if fault.has("label's logit overwritten too early") else x
    expected = (1 - smoothing) * source.gather(1, columns)
    if smoothing:
        expected += smoothing * row_sum(x) / classes
    return ((peak + total.log() - expected) / count).sum()


def _online_softmax(fault: Fault, x: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum of each row, and the sum of the exponentials of what lies below it."""
    if fault.has("no maximum subtracted"):
        return torch.zeros(len(x), 1), row_sum(x.exp())
    if fault.has("padding read as zero logits"):
        x = torch.nn.functional.pad(x, (0, padding(x.shape[-1])))
    peak, total = torch.full((len(x), 1), -torch.inf), torch.zeros(len(x), 1)
    for block in blocks(x.shape[-1]):
        new_peak = torch.maximum(peak, x[:, block].amax(-1, keepdim=True))
        total = total * torch.exp(peak - new_peak) + torch.exp(x[:, block] - new_peak).sum(-1, keepdim=True)
        peak = new_peak
    return peak, total


class KLDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: Fault, log_probabilities: Tensor, target: Tensor) -> Tensor:
        p = target.float()
        guarded = p.clamp(min=torch.finfo(torch.float32).tiny)
        if fault.has("no guard for a target of zero"):
            guarded = p
        if fault.has("eps of 1e-6 added to the target"):
            guarded = p + 1e-6
        terms = p * (guarded.log() - log_probabilities.float())
        accumulator = fault.accumulator("terms summed in the input's type", target)
        ctx.fault = fault
        ctx.save_for_backward(target)
        return row_sum(terms, accumulator, skip_tail=fault.has("tail left out of the loss")).sum() / len(p)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        (target,) = ctx.saved_tensors
        if ctx.fault.has("incoming gradient ignored"):
            dloss = torch.ones_like(dloss)
        sign = 1 if ctx.fault.has("wrong sign in backward") else -1
        return None, _scaled(target, sign * dloss / len(target)), None
