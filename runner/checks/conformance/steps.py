"""The suite's models and batches. They are smooth, so that no flipped ReLU can excuse a difference."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from runner.data import BatchSource
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import Step, Tensors
from runner.tasks.classification import Classifier

SGD = Optimizer("sgd", 0.1, momentum=0.9, weight_decay=0.1)
BATCH = 8


class Tied(nn.Module):
    """Integer inputs, a tied weight, a frozen one, and a buffer that is a view."""

    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.words, self.scores = nn.Embedding(12, 4), nn.Linear(4, 12)
        self.scores.weight = self.words.weight
        self.scores.bias.requires_grad = False
        self.register_buffer("positions", torch.arange(3).expand(2, 3)[:1], persistent=False)

    def forward(self, input: Tensor, label: Tensor) -> Tensors:  # noqa: A002
        logits = self.scores(self.words(input + self.positions).mean(1).tanh())
        return {"loss": nn.functional.cross_entropy(logits, label), "logits": logits}


def classifier(optimizer: Optimizer | None = None, middle: nn.Module | None = None, seed: int = 0, **more: Any) -> Step:
    """With BatchNorm, unless something else is given in its place."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(2, 4, 3, bias=False), middle or nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5)]
    return _step(Classifier(nn.Sequential(*layers)), pictures(), optimizer, root="network", **more)


def tied() -> Step:
    torch.manual_seed(0)
    return _step(Tied(), words(), SGD)


def pictures(start: int = 0) -> BatchSource:
    return BatchSource(_batches, {"of_words": False}, start)


def words() -> BatchSource:
    return BatchSource(_batches, {"of_words": True})


def _step(module: nn.Module, source: BatchSource, optimizer: Optimizer | None, **fields: Any) -> Step:
    step = Step(module, next(source.open()), optimizer, Schedule(optimizer.lr if optimizer else 0.0))
    return dataclasses.replace(step, **fields).copy()


def _batches(of_words: bool, start: int) -> Iterator[Tensors]:
    for number in itertools.count(start):
        seeded: dict[str, Any] = {"generator": torch.Generator().manual_seed(number)}
        x = torch.randint(10, (BATCH, 3), **seeded) if of_words else torch.randn(BATCH, 2, 4, 4, **seeded)
        yield {"input": x, "label": torch.randint(5, (BATCH,), **seeded)}
