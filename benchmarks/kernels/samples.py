"""Ordinary random arguments for each kernel. All are contiguous, and no size is a multiple of its block."""

import random

import torch
from torch import Tensor

from benchmarks.kernels.blocks import BLOCK, ROWS
from benchmarks.kernels.losses import IGNORED

Sample = tuple[Tensor, ...]


class Samples:
    """The seed sets the shapes. The values come from torch's generator, so that each call gives new ones."""

    def __init__(self, seed: int, dtype: torch.dtype) -> None:
        choose = random.Random(seed).choice
        self.dtype = dtype
        self.rows = choose([n for n in range(64, 128) if n % ROWS])
        self.width = choose([n for n in range(96, 320, 8) if n % BLOCK])
        self.classes = choose([n for n in range(900, 1100) if n % BLOCK])
        self.heads = choose([4, 6, 8])
        self.head_size = choose([32, 40, 48])

    def rms_norm(self) -> Sample:
        return self._activations(), self._normal(self.width, mean=1, std=0.1)

    def layer_norm(self) -> Sample:
        return *self.rms_norm(), self._normal(self.width, std=0.1)

    def add_rms_norm(self) -> Sample:
        return self._activations(), *self.rms_norm()

    def rotary(self) -> Sample:
        start = torch.randint(512, ())
        return self._heads(self.heads), self._heads(2), start + torch.arange(self.rows)

    def gate(self) -> Sample:
        return self._activations(), self._activations()

    def attention(self) -> Sample:
        return self._heads(self.heads), self._heads(2), self._heads(2)

    def cross_entropy(self) -> Sample:
        return self._normal(self.rows, self.classes), self._labels()

    def linear_cross_entropy(self) -> Sample:
        return self._activations(), self._normal(self.classes, self.width, std=self.width**-0.5), self._labels()

    def kl_divergence(self) -> Sample:
        student, teacher = torch.randn(2, self.rows, self.classes)
        return student.log_softmax(-1).to(self.dtype).requires_grad_(), teacher.softmax(-1).to(self.dtype)

    def _normal(self, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        return (mean + std * torch.randn(shape)).to(self.dtype).requires_grad_()

    def _activations(self) -> Tensor:
        return self._normal(self.rows, self.width)

    def _heads(self, count: int) -> Tensor:
        return self._normal(count, self.rows, self.head_size)

    def _labels(self) -> Tensor:
        return torch.randint(self.classes, (self.rows,)).masked_fill(torch.rand(self.rows) < 0.15, IGNORED)
