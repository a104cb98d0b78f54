"""The plug-in type of a dataset, and the sources of batches that devices read."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from runner.model import InputSpec
from runner.step import Tensors


@dataclass(frozen=True)
class DataRequest:
    inputs: InputSpec
    training: bool
    batch_size: int
    batches: int  # how many different ones the job can use, for data that is made on demand
    seed: int
    skip_damaged: bool = False  # leave out what cannot be read, and list it in `skipped`
    examples: int | None = None  # the job reads at most this many, so the rest need not be prepared. None: all
    in_blocks: bool = True  # False when resuming a run that shuffled all examples of a corpus together


class Dataset(ABC):
    """Built from a DataRequest and the keys of its YAML file. It must pickle, as a cluster may read it elsewhere."""

    description: str
    repeat_batch = False  # the default of `mode.repeat_batch`
    batch_size: int | None = None  # of data that comes as one fixed batch
    classes: Sequence[str] = ()
    labels: Sequence[int] | None = None  # for each example, an index into `classes`
    classes_are_numbers = False  # they then stand for the outputs of a head that has other names
    vocabulary: Sequence[str] = ()  # of text, where it is known
    skipped: Sequence[str] = ()  # for each file that was left out, its name and why

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int) -> Tensors:
        """For a classifier, one tensor named `input`."""

    def name(self, index: int) -> str:
        return f"example {index}"

    def shuffled(self, generator: np.random.RandomState) -> Iterable[int]:
        """The order of one pass in training."""
        return generator.permutation(len(self)).tolist()

    def batch(self, indices: Sequence[int]) -> Tensors:
        examples = [self.example(index) for index in indices]
        return {key: torch.stack([example[key] for example in examples]) for key in examples[0]}

    def prepare(self, indices: Sequence[int], seed: Sequence[int]) -> Callable[[], Tensors]:
        """Reads a batch, perhaps in a thread. The result runs in the main one, and may draw numbers from `seed`."""
        batch = self.batch(indices)
        return lambda: batch


@dataclass(frozen=True)
class BatchSource:
    """An endless stream of batches, as a module-level factory and its arguments, since some devices own their loop."""

    factory: Callable[..., Iterator[Tensors]]
    arguments: Mapping[str, Any]
    start: int = 0

    def open(self) -> Iterator[Tensors]:
        return self.factory(start=self.start, **self.arguments)

    @classmethod
    def repeating(cls, batch: Tensors) -> BatchSource:
        return cls(_repeat, {"batch": batch})


@dataclass(frozen=True)
class Feed:
    """Passes over a dataset, joined end to end and cut into batches, so that all have one shape and none is dropped."""

    dataset: Dataset
    batch_size: int
    labels: Sequence[int] | None = None  # as the model's head numbers them
    training: bool = False  # shuffles each pass, and puts the labels into the batches
    seed: int = 0
    workers: int = 0
    in_blocks: bool = True  # as in its DataRequest, for the checkpoint to record

    def batches_in(self, passes: int) -> int:
        return -(-passes * len(self.dataset) // self.batch_size)

    def indices(self, start: int = 0) -> Iterator[list[int]]:
        first_pass, offset = divmod(start * self.batch_size, len(self.dataset))
        orders = map(self._order, itertools.count(first_pass))
        positions = itertools.islice(itertools.chain.from_iterable(orders), offset, None)
        while True:
            yield list(itertools.islice(positions, self.batch_size))

    def prepare(self, number: int, indices: Sequence[int]) -> Callable[[], Tensors]:
        finish = self.dataset.prepare(indices, [self.seed, number])
        return lambda: self.with_labels(finish(), indices)

    def with_labels(self, batch: Tensors, indices: Sequence[int]) -> Tensors:
        if self.training and self.labels is not None:
            return {**batch, "label": torch.tensor([self.labels[index] for index in indices])}
        return batch

    def first_batch(self) -> Tensors:
        return self.batch(0)

    def batch(self, number: int) -> Tensors:
        return self.prepare(number, next(self.indices(number)))()

    def source(self) -> BatchSource:
        return BatchSource(_stream, {"feed": self})

    def _order(self, epoch: int) -> Iterable[int]:
        if not self.training:
            return range(len(self.dataset))
        # RandomState, because its stream is frozen: every environment shuffles alike.
        return self.dataset.shuffled(np.random.RandomState([self.seed, epoch]))


def _repeat(batch: Tensors, start: int) -> Iterator[Tensors]:
    return itertools.repeat(batch)


def _stream(feed: Feed, start: int) -> Iterator[Tensors]:
    numbered = enumerate(feed.indices(start), start)
    if not feed.workers:
        yield from (feed.prepare(*each)() for each in numbered)
        return
    # Threads, because decoders release the GIL, and forking is unsafe once a vendor's SDK is open.
    with ThreadPoolExecutor(feed.workers) as pool:
        pending: deque[Future[Callable[[], Tensors]]] = deque()
        for each in numbered:
            pending.append(pool.submit(feed.prepare, *each))
            if len(pending) > feed.workers:
                yield pending.popleft().result()()
