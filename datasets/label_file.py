"""`data.labels`: a table that gives each image its class. docs/formats.md lists the forms that it may have."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path, PureWindowsPath
from typing import Collection, Sequence

from runner.errors import InvalidInput, listing
from runner.storage.files import read_text

from .file_names import FileNames
from .folders import HELD_OUT, SPLITS
from .tables import DELIMITERS, LABEL_HEADINGS, Row, as_label, classes_of, filled, find_column, fitted, plain, read_rows

log = logging.getLogger(__name__)

FILE_HEADINGS = {"file", "filename", "filepath", "path", "image", "imageid", "imagename", "imagepath"}
SPLIT_HEADINGS = (("split",), ("set", "subset"))
HEADINGS = FILE_HEADINGS.union(*LABEL_HEADINGS, *SPLIT_HEADINGS)
FIRST_LINES = 100  # which show the delimiter


class LabelFile:
    def __init__(self, path: Path, root: Path, suffixes: Collection[str]) -> None:
        self._path = path
        self._root = root
        self._names = FileNames(root, suffixes)
        self._labels: dict[Path, str] = {}
        self._splits: dict[Path, str] = {}
        if not filled(lines := read_text(path).split("\n")):
            raise InvalidInput(f"{path} is empty")
        if delimiter := self._delimiter(filled(lines)[:FIRST_LINES]):
            self._take_table(*self._table(lines, delimiter))
        else:
            self._take_in_order(lines)
        self.classes, self.are_numbers = classes_of(self._labels.values(), path)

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
        if not (present := set(self._splits.values())):
            return None
        return "train" if training else next((name for name in HELD_OUT if name in present), "train")

    def _rows(self, lines: list[str], delimiter: str) -> list[Row]:
        trimmed = (line.expandtabs(1).strip() if delimiter == " " else line.rstrip(" ") for line in lines)
        rows = read_rows(self._path, (f"{line}\n" for line in trimmed), delimiter)
        return [Row(line, [cell.strip() for cell in cells]) for line, cells in rows]

    def _delimiter(self, lines: list[str]) -> str | None:
        """The one that sets the name of an image apart in the most lines."""
        has_file_heading = {"id", *FILE_HEADINGS} & set(map(plain, lines[0].split()))

        def names_an_image(line: str, delimiter: str) -> bool:
            with suppress(InvalidInput, ValueError):  # the quotes may fit another delimiter
                [(_, (first, *rest))] = self._rows([line], delimiter)
                if delimiter == " " and not has_file_heading:  # "type 1" is a label, even beside 1.jpg
                    return bool(rest) and any(map(self._names.matches, [first, *filterfalse(str.isdigit, rest)]))
                return bool(filled(rest)) and any(map(self._names.matches, [first, *rest]))
            return False

        counts = {each: sum(names_an_image(line, each) for line in lines) for each in f"{DELIMITERS} "}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else None

    def _table(self, lines: list[str], delimiter: str) -> tuple[list[str], list[list[str]]]:
        """The headings, if there are any, and the cells below them."""
        rows = self._rows(lines, delimiter)
        start = next((at for at, row in enumerate(rows) if any(map(self._names.is_name, row.cells))), 0)
        # Above the first image are a title, the headings, and rows whose file is missing.
        above = [at for at in range(start) if len(filled(rows[at].cells)) > 1 or rows[at].cells[0] == ""]
        known = [at for at in above if HEADINGS & set(map(plain, rows[at].cells))]
        headed = known[-1:] or [at for at in above if len(rows[at].cells) == len(rows[start].cells)]
        headings, rows = (rows[headed[0]].cells, rows[headed[0] + 1 :]) if headed else ([], rows[start:])
        if delimiter == " ":
            self._join_words(rows, len(headings))
        return headings, [fitted(self._path, row, len(headings or rows[0].cells)) for row in rows]

    def _join_words(self, rows: list[Row], width: int) -> None:
        """Between spaces, a file's name may have several words. So may a label, in a table of two columns."""
        for _, cells in rows:
            end = next((at for at, cell in enumerate(cells, 1) if self._names.has_extension(cell)), 1)
            whole, last_word = self._names.matches(name := " ".join(cells[:end])), self._names.matches(cells[end - 1])
            if len(cells) > max(width, end) and whole and (whole != last_word or re.search(r"[/\\]", cells[0])):
                cells[:end] = [name]
        if width == 2 or (not width and any(len(cells) == 2 for _, cells in rows)):
            for _, cells in (row for row in rows if self._names.is_name(row.cells[0])):
                cells[1:] = [" ".join(cells[1:])]

    def _take_table(self, headings: list[str], rows: list[list[str]]) -> None:
        of_files, of_labels, of_splits = self._columns(headings, rows)
        if missing := [row[of_files] for row in rows if not self._names.matches(row[of_files])]:
            raise InvalidInput(
                f"{self._path} names {len(missing)} files that are not in {self._root}: {listing(missing, 3)}"
            )
        for row in (row for row in rows if row[of_labels]):
            file, *others = self._names.matches(name := row[of_files])
            if others:
                raise InvalidInput(f"{self._path}: {name} could be {file} or {others[0]}; give more of its path")
            if self._labels.setdefault(file, label := as_label(row[of_labels])) != label:
                raise InvalidInput(f"{self._path} gives {name} two labels: {self._labels[file]} and {label}")
            if of_splits is not None and self._splits.setdefault(file, split := row[of_splits].lower()) != split:
                raise InvalidInput(f"{self._path} puts {name} in two splits: {self._splits[file]} and {split}")
        if unknown := set(self._splits.values()) - set(SPLITS):
            raise InvalidInput(f"{self._path} has the split {min(unknown)!r}; there are {', '.join(SPLITS)}")
        if not self._labels:
            raise InvalidInput(f"{self._path} has no labels")

    def _columns(self, headings: list[str], rows: list[list[str]]) -> tuple[int, int, int | None]:
        """Those of the files, the labels and the splits."""
        of_labels, of_splits = (find_column(self._path, headings, each) for each in (LABEL_HEADINGS, SPLIT_HEADINGS))
        free = {at: cells for at, cells in enumerate(zip(*rows)) if any(cells) and at not in (of_labels, of_splits)}

        def evidence(at: int) -> tuple[bool, ...]:
            """That it holds the files, the strongest first. A number or a label can equal a name by chance."""
            cells = free[at]
            heading = plain(headings[at]) if headings else None
            found = [cell for cell in cells if self._names.matches(cell)]
            return (
                heading in FILE_HEADINGS and any(map(self._names.is_name, cells)),
                not all(cell.isdigit() for cell in found),
                any(map(self._names.has_extension, cells)),
                bool(found),
                heading != "",  # pandas leaves its numbers of rows without one
                of_labels is None and len(set(cells)) == len(cells),
            )

        scores = {at: evidence(at) for at in free}
        best = [at for at in free if scores[at] == max(scores.values())]
        if len({tuple(PureWindowsPath(cell).stem for cell in free[at]) for at in best}) != 1:
            raise InvalidInput(f"{self._path}: give the column of files the heading 'file', to tell it from the others")
        of_files = max(best, key=lambda at: len(free[at][0]))  # of a name and its path
        others = [at for at in free if at not in best]
        if 0 in others and (headings or others[1:]) and _numbers_the_rows(free[0]):
            others.remove(0)
        if of_labels is None and len(others) != 1:
            raise InvalidInput(
                f"{self._path}: give the column of labels the heading 'label', to tell it from the others"
            )
        return of_files, others[0] if of_labels is None else of_labels, of_splits

    def _take_in_order(self, lines: list[str]) -> None:
        files = self._names.files
        bare = [re.sub(r'"[^"]*"', "_", line).strip() for line in filled(lines)]
        if re.search(f"[{DELIMITERS}]", "".join(bare)) or all(" " in line for line in bare):
            raise InvalidInput(
                f"no column of {self._path} names images in {self._root}, such as {files[0]}. "
                f"It has the line {filled(lines)[-1]!r:.80}. If that is one label, put quotes around it; "
                "if it has columns, give them the headings 'file' and 'label'"
            )
        labels = [as_label(cells[0]) for _, cells in self._rows(lines, "\t")]
        if find_column(self._path, labels[:1], LABEL_HEADINGS) == 0:
            del labels[0]
        names_files = all(self._names.is_name(label) and not label.isdigit() for label in labels)
        if len(labels) != len(files) or names_files or any(map(self._names.has_extension, labels)):
            raise InvalidInput(
                f"{self._path} has one column of {len(labels)} lines. It needs a file and a label on each line, "
                f"or one label for each of the {len(files)} images in sorted order"
            )
        for file, other in zip(files, sorted(files, key=_as_people_sort)):
            if file != other:
                raise InvalidInput(
                    f"{self._path} has only labels, but programs differ in whether {file} or {other} is sorted first. "
                    "Give each line its file too"
                )
        self._labels = dict(zip(files, labels))


def _numbers_the_rows(cells: Sequence[str]) -> bool:
    return any(list(cells) == [str(first + number) for number in range(len(cells))] for first in (0, 1))


def _as_people_sort(file: Path) -> list[str]:
    """Numbers by their value, and letters whatever their case."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(255), part.casefold()) for part in file.parts]
