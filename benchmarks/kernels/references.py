"""What each kernel replaces, in plain PyTorch as a model's author would write it."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.kernels.losses import SMOOTHING
from benchmarks.kernels.norms import EPS
from benchmarks.kernels.rotary import BASE


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
    return weight * normed.to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def rotary(q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    size = q.shape[-1]
    frequencies = 1 / BASE ** (torch.arange(0, size, 2).float() / size)
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    return q * cos + _quarter_turn(q) * sin, k * cos + _quarter_turn(k) * sin


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads, tokens, size = q.shape
    group = heads // len(k)
    scores = q @ k.repeat_interleave(group, 0).mT * size**-0.5
    future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    weights = scores.masked_fill(future, -torch.inf).float().softmax(-1)
    return weights.to(q.dtype) @ v.repeat_interleave(group, 0)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, label_smoothing=SMOOTHING)


def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), labels)


def kl_divergence(log_probabilities: Tensor, target: Tensor) -> Tensor:
    return functional.kl_div(log_probabilities.float(), target.float(), reduction="batchmean")
