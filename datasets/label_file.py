"""`data.labels`: a table that gives each image its class. docs/formats.md lists the forms that it may have."""

from __future__ import annotations

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Collection, Sequence

from runner.errors import InvalidInput, listing, raising
from runner.storage.files import read_text

from .folders import HELD_OUT, find_files

log = logging.getLogger(__name__)

DELIMITERS = "\t,;"
# Headings of the column of labels. The first that a table has is taken.
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "classid", "labelid", "y")
SPLIT_HEADINGS = ("split", "set", "subset")


class LabelFile:
    def __init__(self, path: Path, root: Path, suffixes: Collection[str]) -> None:
        self._path, self._root = path, root
        self._files = [root] if root.is_file() else find_files(root, suffixes)
        self._by_name = _by_name(self._files)
        self._labels: dict[Path, str] = {}
        self._splits: dict[Path, str] = {}
        rows = _read_rows(path, suffixes)
        if all(len(row) == 1 for row in rows):
            self._take_in_order([label for (label,) in rows])
        else:
            self._take_table(rows, suffixes)
        found = set(self._labels.values())
        spellings = Counter(_plain(each) for each in found)
        if alike := [repr(each) for each in found if spellings[_plain(each)] > 1]:
            log.warning(f"These labels in {path} are almost the same, but count as different classes: {listing(alike)}")
        self.are_numbers = all(each.isascii() and each.isdigit() for each in found)
        self.classes = sorted(found, key=int) if self.are_numbers else sorted(found)

    def labels_of(self, files: Sequence[Path], training: bool) -> dict[Path, str]:
        """For those of the files that have a label, and are in the split."""
        if unlabelled := [file.name for file in files if file not in self._labels]:
            log.warning(
                f"{len(unlabelled)} images have no label in {self._path}, and are left out: {listing(unlabelled, 3)}"
            )
        split = self._split(training)
        return {file: self._labels[file] for file in files if file in self._labels and self._splits.get(file) == split}

    def remark(self, training: bool) -> str:
        return f" ({split})" if (split := self._split(training)) else ""

    def _split(self, training: bool) -> str | None:
        present = set(self._splits.values())
        return next(
            (name for name in (("train",) if training else (*HELD_OUT, "train")) if name in present),
            "train" if present else None,
        )

    def _take_in_order(self, labels: list[str]) -> None:
        labels = labels[1:] if _plain(labels[0]) in LABEL_HEADINGS else labels
        if len(labels) != len(self._files) or (self._matches(labels[0]) and not labels[0].isdigit()):
            raise InvalidInput(
                f"{self._path} has one column of {len(labels)} lines. It needs a file and a label on each line, "
                f"or one label for each of the {len(self._files)} images in sorted order"
            )
        self._labels = dict(zip(self._files, map(_label, labels)))

    def _take_table(self, rows: list[list[str]], suffixes: Collection[str]) -> None:
        def names_an_image(cell: str) -> bool:
            return bool(self._matches(cell)) or Path(cell).suffix.lower() in suffixes

        start = next((number for number, row in enumerate(rows) if any(map(names_an_image, row))), len(rows))
        if not any(self._matches(cell) for row in rows[start:] for cell in row):
            example = self._files[0].name if self._files else "an image"
            raise InvalidInput(f"no column of {self._path} names images in {self._root}, such as {example}")
        # Above the images are headings and perhaps a title, or rows whose file is missing and has no extension.
        width = len(rows[start])
        above = [
            [_plain(cell) for cell in row] for row in rows[:start] if len(row) == width and sum(map(bool, row)) > 1
        ]
        header = next((row for row in above if set(row) & set(LABEL_HEADINGS)), above[0] if above else [])
        if above[1:] and header is not above[-1]:
            start -= len(above) - 1 - above.index(header)
        rows = rows[start:]
        for row in (row for row in rows if len(row) != width):
            raise InvalidInput(f"{self._path}: the row {row} has {len(row)} columns, and the first has {width}")
        # A column of row numbers or of labels can match files by chance, but then it names fewer of them.
        named = [
            (len({cell for cell in cells if self._matches(cell)}), number) for number, cells in enumerate(zip(*rows))
        ]
        counts_rows = header[:1] == [""] and named[0][0] <= max(named[1:])[0]
        of_files = max(named[counts_rows:], key=lambda each: each[0])[1]
        of_splits = next((header.index(name) for name in SPLIT_HEADINGS if name in header), None)
        of_labels = self._label_column(header, rows, taken=(of_files, of_splits))
        if missing := [row[of_files] for row in rows if not self._matches(row[of_files])]:
            raise InvalidInput(
                f"{self._path} names {len(missing)} files that are not in {self._root}: {listing(missing, 3)}"
            )
        for row in (row for row in rows if row[of_labels]):
            file, *others = self._matches(row[of_files])
            if others:
                raise InvalidInput(
                    f"{self._path}: {row[of_files]} could be {file} or {others[0]}; give more of its path"
                )
            if self._labels.setdefault(file, label := _label(row[of_labels])) != label:
                raise InvalidInput(f"{self._path} gives {row[of_files]} two labels: {self._labels[file]} and {label}")
            if of_splits is not None:
                self._splits[file] = row[of_splits].lower()
        if unknown := set(self._splits.values()) - {"train", *HELD_OUT}:
            raise InvalidInput(f"{self._path} has the split {min(unknown)!r}; there are train, {', '.join(HELD_OUT)}")
        if not self._labels:
            raise InvalidInput(f"{self._path} has no labels")

    def _label_column(self, header: list[str], rows: list[list[str]], taken: Collection[int | None]) -> int:
        others = [number for number in range(len(rows[0])) if number not in taken]
        if headed := [header.index(name) for name in LABEL_HEADINGS if name in header and header.index(name) in others]:
            return headed[0]
        if others[1:]:  # without a column that numbers the rows, as pandas writes one
            counting = [[str(start + number) for number in range(len(rows))] for start in (0, 1)]
            others = [number for number in others if [row[number] for row in rows] not in counting]
        if len(others) != 1:
            raise InvalidInput(
                f"{self._path}: give the column of labels the heading 'label', to tell it from the others"
            )
        return others[0]

    def _matches(self, cell: str) -> list[Path]:
        """By the longest end of the path that fits, since a table often comes from another machine."""
        parts = cell.replace("\\", "/").split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._by_name[end] for end in ends if end in self._by_name), [])


def _by_name(files: Sequence[Path]) -> dict[str, list[Path]]:
    """By each end of the path, with and without the extension."""
    by_name: dict[str, list[Path]] = {}
    for file in files:
        for parts in {file.parts, file.with_suffix("").parts}:
            for start in range(1, len(parts)):
                by_name.setdefault(unicodedata.normalize("NFC", "/".join(parts[start:])), []).append(file)
    return by_name


def _read_rows(path: Path, suffixes: Collection[str]) -> list[list[str]]:
    text = re.sub(r"\Asep=.\n", "", unicodedata.normalize("NFC", read_text(path)))  # a hint that Excel writes
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise InvalidInput(f"{path} is empty")
    # A name ends with its extension, so the mark after that separates it from the label, whatever else they contain.
    extension = "|".join(map(re.escape, suffixes))
    marks = Counter(
        found[1]
        for line in lines[:100]
        if (found := re.search(rf'(?:{extension})"?(?: *(?=[{DELIMITERS}]))?([{DELIMITERS} ])', line, re.I))
    )
    delimiter = marks.most_common(1)[0][0] if marks else next((each for each in DELIMITERS if each in lines[0]), " ")
    if delimiter == " ":
        after_name = [re.fullmatch(rf"(.*?(?:{extension}))\s+(.*)", line, re.I) for line in lines]
        rows = [list(found.groups()) if found else line.split(None, 1) for found, line in zip(after_name, lines)]
    else:
        with raising(InvalidInput, f"cannot read {path}", csv.Error):
            read = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [[cell.strip() for cell in row] for row in read if any(cell.strip() for cell in row)]
    return rows or [[""]]


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _label(cell: str) -> str:
    """A spreadsheet or pandas may have saved the class 3 as 3.0."""
    return re.sub(r"^(\d+)\.0+$", r"\1", cell)
