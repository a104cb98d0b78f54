"""Plain text, read by the model's own tokenizer."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput
from runner.host.imports import resolve
from runner.step import Tensors
from runner.storage.files import read_text
from runner.tasks import task_of
from runner.tasks.text import TextTask

from .folders import class_folders, find_files, split_folder

log = logging.getLogger(__name__)

SUFFIXES = {".txt", ".tsv"}
LONGEST_NAME = 60


class Passage(NamedTuple):
    text: str
    label: int | None = None


class Tokenized(Dataset):
    def __init__(self, request: DataRequest, passages: Sequence[Passage], description: str) -> None:
        task = task_of(request.inputs)
        assert isinstance(task, TextTask)
        self._task, self._seed, self.description = task, request.seed, description
        self._examples = [(passage, encoded) for passage in passages for encoded in task.encode(passage.text)]
        self.cut = sum(encoded.was_cut for _, encoded in self._examples)
        if self.classes:
            self.labels = [passage.label or 0 for passage, _ in self._examples]

    def __len__(self) -> int:
        return len(self._examples)

    def name(self, index: int) -> str:
        text = " ".join(self._examples[index][0].text.partition("\t")[0].split())
        return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 3]}..."

    def example(self, index: int) -> Tensors:
        return self._task.example(self._examples[index][1], np.random.RandomState([self._seed, index]))

    def batch(self, indices: Sequence[int]) -> Tensors:
        return self._task.finish_batch(super().batch(indices))


class Text(Tokenized):
    """For BERT's pretraining this gives a BertText."""

    def __new__(cls, request: DataRequest | None = None, **keys: Any) -> Any:
        if request and not request.inputs.tokens:
            return resolve(f"{__package__}.bert_text.BertText")(request, **keys)
        return super().__new__(cls)

    def __init__(
        self, request: DataRequest, path: str | None = None, text: str | None = None, vocab: str | None = None
    ) -> None:
        if (path is None) == (text is None):
            raise InvalidInput("data=text takes either data.path, a file or a folder, or data.text")
        if vocab:
            raise InvalidInput("data.vocab is for BERT's pretraining. This model brings its own tokenizer")
        if path is None:
            self.batch_size, self.repeat_batch = 1, True
            super().__init__(request, [Passage(str(text))], repr(text))
        else:
            root = split_folder(Path(path), request.training, SUFFIXES)
            super().__init__(request, list(self._read(root, request)), str(root))
        if self.cut:
            limit = f"model.sequence_length={self._task.spec.sequence_length}"
            log.warning(f"{self.cut} of {len(self)} texts in {self.description} are longer than {limit}, and are cut.")

    def _read(self, root: Path, request: DataRequest) -> Iterator[Passage]:
        """In folders of classes each file is one text. Otherwise each line is."""
        files = [root] if root.is_file() else find_files(root, SUFFIXES)
        if getattr(task_of(request.inputs), "has_classes", False):
            self.classes = class_folders(root, files)
        for file in files:
            if self.classes:
                yield Passage(read_text(file).strip(), self.classes.index(file.relative_to(root).parts[0]))
            else:
                yield from (Passage(line) for line in read_text(file).split("\n") if line.strip())
