"""What tables of labels and tables of texts share: rows of cells, headings, and labels."""

from __future__ import annotations

import csv
import logging
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any, Collection, Iterable, Iterator, NamedTuple, Sequence

from runner.errors import InvalidInput, listing

log = logging.getLogger(__name__)

DELIMITERS = "\t;,"  # those that are rarest within a cell first
# From the surest to the least sure.
LABEL_HEADINGS = (("label", "labels"), ("class", "category", "target"), ("classname",), ("classid", "labelid"), ("y",))
DECIMAL = re.compile(r"-?\d*\.\d+([eE][-+]\d+)?")

csv.field_size_limit(2**31 - 1)  # a cell may hold a book


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, lines: Iterable[str], delimiter: str, *, quotes: bool = True) -> Iterator[Row]:
    """Those that are not empty. Reading is strict, because a stray quote would swallow the rows after it."""
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t", strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"{path}, line {line}: a cell begins with a quote, but does not end with one") from error


def filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def fitted(path: Path, row: Row, width: int) -> list[str]:
    """The row's cells, without empty ones beyond the table's width."""
    if len(row.cells) < width or filled(row.cells[width:]):
        raise InvalidInput(
            f"{path}, line {row.line} has {len(row.cells)} columns, but the table has {width}. Give each column "
            "a heading, and put quotes around a cell that holds the separator or a line break"
        )
    return row.cells[:width]


def find_column(path: Path, headings: Sequence[str], choices: Iterable[Collection[str]]) -> int | None:
    """The column that has one of the first choice of names or, if none has, of the next."""
    for names in choices:
        found = [number for number, heading in enumerate(headings) if plain(heading) in names]
        if len(found) > 1:
            both = " and ".join(repr(headings[number]) for number in found)
            raise InvalidInput(f"{path} has the columns {both}. Rename the one that is not meant")
        if found:
            return found[0]
    return None


def plain(text: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def as_label(cell: str) -> str:
    """pandas may have saved the class 3 as 3.0, and numpy as 3.000e+00."""
    label = unicodedata.normalize("NFC", cell.strip())
    return str(int(float(label))) if DECIMAL.fullmatch(label) and float(label).is_integer() else label


def classes_of(labels: Collection[str], source: Path) -> tuple[list[str], bool]:
    """The different labels in order, and whether they are whole numbers from 0."""
    found = set(labels)
    spellings = Counter(map(plain, found))
    if alike := [repr(each) for each in found if spellings[plain(each)] > 1 and not plain(each).isdigit()]:
        log.warning(f"These labels in {source} are almost the same, but count as different classes: {listing(alike)}")
    are_numbers = bool(found) and all(each.isascii() and each.isdigit() for each in found)
    return sorted(found, key=lambda each: (int(each) if are_numbers else 0, each)), are_numbers
