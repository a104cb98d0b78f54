"""The examples of a corpus, of which only the blocks that a job reads are tokenized."""

from __future__ import annotations

from bisect import bisect_right
from itertools import islice
from typing import Any, Callable, Generic, Iterable, Iterator, NamedTuple, TypeVar

import numpy as np

from runner.data import DataRequest

T = TypeVar("T")

BLOCK = 2**20  # characters. It decides the order of training, so checkpoints depend on it
BLOCKS_AT_FIRST = 16  # that one reading of the files keeps. Each further reading keeps as many times more


class Passage(NamedTuple):
    text: str
    target: str | None = None  # of sequence to sequence, where it comes apart from the text
    label: str | None = None
    messages: list[dict[str, Any]] | None = None  # of a conversation, whose `text` only names it and gives its size


class Corpus(Generic[T]):
    """For training, texts are dealt into blocks at random, and a pass shuffles one block after the other.

    So the first batches do not depend on how many follow them, and a resumed run may be longer than the first.
    """

    def __init__(
        self,
        request: DataRequest,
        read: Callable[[], Iterable[Passage]],
        encode: Callable[[Passage], Iterable[T]],
        *,
        splits_texts: bool,
    ) -> None:
        """`splits_texts`: a long text gives several examples. Otherwise only its start is used."""

        def pieces() -> Iterator[Passage]:
            return (piece for passage in read() for piece in islice(_pieces(passage), None if splits_texts else 1))

        self.examples: list[T] = []
        self._starts = [0]
        for block in _blocks(request, pieces) if request.in_blocks else [read()]:
            self.examples += (example for passage in block for example in encode(passage))
            self._starts.append(len(self.examples))
            if request.examples and len(self.examples) >= request.examples:
                break

    def shuffled(self, generator: np.random.RandomState) -> Iterator[int]:
        for start, end in zip(self._starts, self._starts[1:]):
            yield from (start + generator.permutation(end - start)).tolist()

    def block_of(self, index: int) -> range:
        after = bisect_right(self._starts, index)
        return range(self._starts[after - 1], self._starts[after])


def _pieces(passage: Passage) -> Iterator[Passage]:
    """Some corpora are a single line."""
    if len(passage.text) <= BLOCK or passage.messages:
        yield passage
    else:
        yield from (passage._replace(text=passage.text[at : at + BLOCK]) for at in range(0, len(passage.text), BLOCK))


def _blocks(request: DataRequest, read: Callable[[], Iterable[Passage]]) -> Iterator[list[Passage]]:
    """Each in the order of the files."""
    sizes = np.fromiter((len(passage.text) + len(passage.target or "") for passage in read()), np.int64)
    order = np.random.RandomState(request.seed).permutation(len(sizes)) if request.training else np.arange(len(sizes))
    numbers = np.empty_like(sizes)
    numbers[order] = (np.cumsum(sizes[order]) - sizes[order]) // BLOCK
    first, end = 0, BLOCKS_AT_FIRST
    while first <= numbers.max(initial=-1):
        blocks: dict[int, list[Passage]] = {}
        for number, passage in zip(numbers, read()):
            if first <= number < end:
                blocks.setdefault(number, []).append(passage)
        yield from (blocks.pop(number) for number in sorted(blocks))
        first, end = end, end * BLOCKS_AT_FIRST
