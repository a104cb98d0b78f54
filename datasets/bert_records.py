"""Google's pretraining records for BERT. Memory holds the offsets of a few files' records, and no more."""

from __future__ import annotations

import bisect
import functools
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput
from runner.step import Tensors
from runner.storage.files import matching
from runner.tasks.bert_pretraining import as_example, feature_lengths, text_spec, with_mask_weights

from . import tfrecord

FILES_MIXED = 10  # whose records are shuffled together
NOT_RECORDS = (".index", ".json", ".md", ".txt")


class BertRecords(Dataset):
    def __init__(self, request: DataRequest, path: str) -> None:
        self._spec = text_spec(request.inputs)
        self.description = path
        self._files = _find(path)
        self._starts = [0]
        for file in self._files:
            self._starts.append(self._starts[-1] + len(_records(file).offsets))
            if self._starts[-1] > self._starts[-2]:  # now, so that no file of another shape costs a compile
                self.example(self._starts[-2])

    def __len__(self) -> int:
        return self._starts[-1]

    def shuffled(self, generator: np.random.RandomState) -> Iterator[int]:
        files = generator.permutation(len(self._files))
        for at in range(0, len(files), FILES_MIXED):
            records = [np.arange(self._starts[file], self._starts[file + 1]) for file in files[at : at + FILES_MIXED]]
            yield from map(int, generator.permutation(np.concatenate(records)))

    def name(self, index: int) -> str:
        file, number = self._locate(index)
        return f"{file.name}:{number}"

    def example(self, index: int) -> Tensors:
        file, number = self._locate(index)
        spec = self._spec
        offset = (records := _records(file)).offsets[number]
        features = records.integers(offset)
        bounds = {"input_ids": spec.vocabulary_size, "masked_lm_ids": spec.vocabulary_size}
        bounds["masked_lm_positions"] = spec.sequence_length
        for name, length in feature_lengths(spec).items():
            if name not in features:
                raise tfrecord.damaged(file, offset, f"it has no {name}")
            if len(features[name]) != length:
                key = "model.mask_tokens" if name.startswith("masked") else "model.sequence_length"
                wanted = "it must have 1" if name == "next_sentence_labels" else f"{key}={length}"
                raise tfrecord.damaged(file, offset, f"it has {len(features[name])} {name}, but {wanted}")
            if max(features[name]) >= (bound := bounds.get(name, 2)):
                raise tfrecord.damaged(file, offset, f"its {name} reach {max(features[name])}, beyond {bound - 1}")
        return as_example(features, spec)

    def batch(self, indices: Sequence[int]) -> Tensors:
        return with_mask_weights(super().batch(indices))

    def _locate(self, index: int) -> tuple[Path, int]:
        file = bisect.bisect_right(self._starts, index) - 1
        return self._files[file], index - self._starts[file]


def _records(file: Path) -> tfrecord.Records:
    status = file.stat()
    return _open(file, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(2 * FILES_MIXED)
def _open(file: Path, *_version: int) -> tfrecord.Records:
    return tfrecord.Records(file)


def _find(pattern: str) -> list[Path]:
    named = Path(pattern)
    if named.is_file():
        return [named]
    found = named.iterdir() if named.is_dir() else matching(pattern)
    files = sorted(p for p in found if p.is_file() and not p.name.startswith(".") and p.suffix not in NOT_RECORDS)
    if not files:
        raise InvalidInput(f"there are no files of records in {pattern}")
    return files
