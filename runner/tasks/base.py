"""The base of all tasks. By itself it is the generic one: any module that takes and returns named tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import nn

from runner.data import Feed
from runner.errors import InvalidInput, printable
from runner.model import InputSpec
from runner.step import Step, Tensors


@dataclass(frozen=True)
class Classes:
    """The outputs of a classifier's head."""

    ids: Sequence[str]  # as class folders are named
    labels: Sequence[str]  # as people read them

    @classmethod
    def named(cls, names: Sequence[str]) -> Classes:
        return cls(names, names)


class ScoredRow(NamedTuple):
    """A row of `logits` that gets a top-5 and counts in the accuracy. The other rows are padding."""

    row: int
    name: str
    target: int | None


class Scorer:
    """Follows one pass over a feed. By default each example has one row of `logits`."""

    reads_batch = False  # otherwise `rows` may be given an empty one, which saves decoding it twice

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def rows(self, batch: Tensors, outputs: Tensors, indices: Sequence[int]) -> list[ScoredRow]:
        """`indices` are the batch's examples in the dataset, without the padding."""
        dataset, labels = self.feed.dataset, self.feed.labels
        targets = [labels[index] if labels else None for index in indices]
        return [ScoredRow(row, printable(dataset.name(index)), targets[row]) for row, index in enumerate(indices)]

    def metrics(self, of_rows: dict[str, float]) -> dict[str, float]:
        """The job's metrics, given the accuracy and the loss over all scored rows."""
        return of_rows


class Task:
    root = ""  # where the network sits in the module that `wrap` returns
    adds_loss = False  # `wrap` computes the loss, so the network can be called without labels
    synthetic_description = "normal noise"

    def __init__(self, inputs: InputSpec) -> None:
        self.inputs = inputs

    def wrap(self, network: nn.Module) -> nn.Module:
        """The network as a Step's module."""
        return network

    def for_transform(self, step: Step) -> Step:
        """The step for both sides of a transform. It computes the same, and leaves a kernel all due freedom."""
        return step

    def for_generation(self, new_tokens: int) -> InputSpec:
        """The inputs of the same model in `mode=generate`."""
        raise InvalidInput(
            "mode=generate needs a causal language model: model=hf, with model.task=causal_lm if need be"
        )

    def scorer(self, feed: Feed) -> Scorer:
        return Scorer(feed)

    def synthetic_example(self, generator: np.random.RandomState) -> Tensors:
        return {"input": torch.tensor(generator.standard_normal(self.inputs.shape), dtype=torch.float32)}

    def full_example(self, generator: np.random.RandomState) -> Tensors:
        """A synthetic one without padding, so that the last position counts too."""
        return self.synthetic_example(generator)

    def at_length(self, length: int) -> Task | None:
        """The same task for sequences of another length. None if its batch can simply be cut or continued."""
        return None

    def finish_batch(self, batch: Tensors) -> Tensors:
        """Add the tensors that depend on all examples of the batch."""
        return batch

    def head_classes(self, outputs: Tensors, ids: Sequence[str] | None) -> Classes | None:
        """The classes that a dataset's labels refer to. `ids` are their names, if the weights or the data give them."""
        return None

    def shown_classes(self, feed: Feed, head: Classes | None) -> Classes | None:
        """What the columns of `logits` stand for. None shows no top-5."""
        return head

    def has_targets(self, feed: Feed, sample: Tensors) -> bool:
        """Whether inference can measure an accuracy."""
        return bool(feed.labels)
