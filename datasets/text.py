"""Texts from plain files or tables, read by the model's own tokenizer."""

from __future__ import annotations

import logging
from collections import Counter
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput
from runner.host.imports import resolve
from runner.step import Tensors
from runner.storage.files import open_text, read_text
from runner.tasks import task_of
from runner.tasks.text import Encoded, TextTask

from .corpus import Corpus, Passage
from .folders import class_folders
from .tables import classes_of
from .text_files import find_texts, is_table
from .text_tables import TextTable

log = logging.getLogger(__name__)

LONGEST_NAME = 60


class Example(NamedTuple):
    name: str
    label: str | None
    encoded: Encoded


class Tokenized(Dataset):
    def __init__(self, request: DataRequest, read: Callable[[], Iterable[Passage]]) -> None:
        task = task_of(request.inputs)
        assert isinstance(task, TextTask)
        self._task, self._seed = task, request.seed
        self._corpus = Corpus(request, read, self._encode, splits_texts=task.splits_texts)
        self._examples = self._corpus.examples
        if self.classes:
            numbers: dict[str | None, int] = {name: number for number, name in enumerate(self.classes)}
            self.labels = [numbers[example.label] for example in self._examples]

    def __len__(self) -> int:
        return len(self._examples)

    def shuffled(self, generator: np.random.RandomState) -> Iterator[int]:
        return self._corpus.shuffled(generator)

    def name(self, index: int) -> str:
        return self._examples[index].name

    def example(self, index: int) -> Tensors:
        return self._task.example(self._examples[index].encoded, np.random.RandomState([self._seed, index]))

    def batch(self, indices: Sequence[int]) -> Tensors:
        return self._task.finish_batch(super().batch(indices))

    def _encode(self, passage: Passage) -> list[Example]:
        task: Any = self._task
        if passage.target is not None:
            encoded = task.encode_pair(passage.text, passage.target)
        else:
            encoded = task.encode(task.conversation(passage.messages) if passage.messages else passage.text)
        name = " ".join(passage.text.partition("\t")[0].split())
        name = name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}..."
        return [Example(name, passage.label, each) for each in encoded]


class Text(Tokenized):
    """For BERT's pretraining this gives a BertText."""

    def __new__(cls, request: DataRequest | None = None, *arguments: Any, **keys: Any) -> Any:
        if request and not request.inputs.tokens:
            return resolve(f"{__package__}.bert_text.BertText")(request, *arguments, **keys)
        return super().__new__(cls)

    def __init__(
        self,
        request: DataRequest,
        path: str | None = None,
        text: str | None = None,
        vocab: str | None = None,
        column: str | None = None,
    ) -> None:
        if (path is None) == (text is None):
            raise InvalidInput("data=text takes either data.path, a file or a folder, or data.text")
        if vocab:
            raise InvalidInput("data.vocab is for BERT's pretraining. This model brings its own tokenizer")
        if path is None:
            self.batch_size = 1
            self.repeat_batch = True
            self.description = repr(text)
            super().__init__(request, lambda: [Passage(str(text))])
        else:
            self._read(request, Path(path), column)
        if cut := sum(example.encoded.was_cut for example in self._examples):
            limit = f"model.sequence_length={self._task.spec.sequence_length}"
            log.warning(f"{cut} of {len(self)} texts in {self.description} are longer than {limit}, and are cut.")

    def _read(self, request: DataRequest, path: Path, column: str | None) -> None:
        task: Any = task_of(request.inputs)
        root, files = find_texts(path, request.training, column)
        if task.has_classes and not all(map(is_table, files)):
            self.classes = class_folders(root, files)
        has_folders = bool(self.classes)
        tables = {
            file: TextTable(file, column, pairs=task.takes_pairs, labelled=task.has_classes)
            for file in files
            if is_table(file) and not has_folders
        }

        def passages() -> Iterator[Passage]:
            """In folders of classes each file is one text. Otherwise each row or line is."""
            for file in files:
                if has_folders:
                    yield Passage(read_text(file).strip(), label=file.relative_to(root).parts[0])
                elif file in tables:
                    yield from tables[file]
                else:
                    with open_text(file) as lines:
                        yield from (Passage(line.rstrip("\n")) for line in lines if line.strip())

        if task.has_classes and tables:
            self._take_classes(Counter(passage.label for passage in passages()), root)
        super().__init__(request, lambda: (each for each in passages() if each.label or not self.classes))
        columns = sorted({table.column for table in tables.values() if table.column})
        self.description = f"{root} ({', '.join(columns)})" if columns else str(root)
        has_targets = any(example.encoded.target for example in self._examples)
        if task.takes_pairs and request.training and self._examples and not has_targets:
            raise InvalidInput(f"{root} has no targets to learn: they follow a tab, or are in the column 'target'")

    def _take_classes(self, counts: Counter[str | None], root: Path) -> None:
        self.classes, self.classes_are_numbers = classes_of([label for label in counts if label], root)
        if self.classes and counts[None]:
            log.warning(f"{counts[None]} texts have no label in {root}, and are left out.")
