"""Texts in a JSON Lines, CSV, TSV or Parquet file, found by the names of its columns."""

from __future__ import annotations

import importlib
import itertools
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Sequence

from runner.errors import DeviceUnavailable, InvalidInput, listing, raising
from runner.storage.files import open_text

from .corpus import Passage
from .tables import DECIMAL, DELIMITERS, LABEL_HEADINGS, Row, as_label, filled, find_column, fitted, read_rows

JSON_LINES = (".jsonl", ".ndjson", ".json")
FIRST_LINES = 20  # a title may stand above the headings
PARQUET_ROWS = 1024  # that are read at once
NO_CLASS = re.compile(rf"{DECIMAL.pattern}|-?inf|\[.*\]|{{.*}}")  # a score, or several labels
HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can hold one, and no tokenizer takes it


class TextTable:
    """It reads the file anew each time that it is iterated over."""

    def __init__(self, path: Path, column: str | None, *, pairs: bool = False, labelled: bool = False) -> None:
        self.path, self._asked, self._pairs, self._labelled = path, column, pairs, labelled
        self._text_names = (column,) if column else ("text", "source" if pairs else "messages")
        self.column: str | None = None  # the heading of the texts, once it is read

    def __iter__(self) -> Iterator[Passage]:
        suffix = self.path.suffix.lower()
        readers = {**dict.fromkeys(JSON_LINES, self._json_lines), ".parquet": self._parquet}
        read = readers.get(suffix, self._delimited)
        return (passage for passage in read() if passage.text.strip() or (passage.target or "").strip())

    def _json_lines(self) -> Iterator[Passage]:
        known: dict[tuple[str, ...], dict[str, str]] = {}
        with open_text(self.path) as lines:
            for number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                record = None
                with suppress(ValueError):
                    record = json.loads(line)
                if not isinstance(record, dict):
                    raise InvalidInput(f"{self.path}, line {number}: JSON Lines has one whole object on each line")
                if (keys := tuple(record)) not in known:
                    known[keys] = self._columns(keys, f"{self.path}, line {number}")
                yield self._passage(record, known[keys], f"line {number}")

    def _parquet(self) -> Iterator[Passage]:
        with raising(
            DeviceUnavailable, f"{sys.executable} cannot read Parquet", advice="Install it: pip install pyarrow"
        ):
            parquet = importlib.import_module("pyarrow.parquet")
        with raising(InvalidInput, f"cannot read {self.path} as Parquet"), self.path.open("rb") as opened:
            file = parquet.ParquetFile(opened)
            columns = self._columns(file.schema_arrow.names, str(self.path))
            batches = file.iter_batches(PARQUET_ROWS, columns=sorted(set(columns.values())))
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), start=1):
                yield self._passage(record, columns, f"row {number}")

    def _delimited(self) -> Iterator[Passage]:
        is_tsv = self.path.suffix.lower() == ".tsv"
        delimiter, headings = self._headings(is_tsv)
        if headings is None and is_tsv and not self._asked:
            yield from map(self._without_headings, _rows(self.path, "\t"))
            return
        rows = _rows(self.path, delimiter)
        if headings := headings or next(rows, None):
            columns = self._columns(headings.cells, str(self.path))
            for row in (row for row in rows if row.line > headings.line):
                record = dict(zip(headings.cells, fitted(self.path, row, len(headings.cells))))
                yield self._passage(record, columns, f"line {row.line}")

    def _headings(self, is_tsv: bool) -> tuple[str, Row | None]:
        """The delimiter, and the row that has a heading which we know."""
        known = {*map(_folded, self._text_names), "label", "target"}
        with open_text(self.path) as file:
            lines = list(itertools.islice(file, FIRST_LINES))
        delimiters = "\t" if is_tsv and "\t" in "".join(lines) else DELIMITERS
        for delimiter in delimiters:
            rows: list[Row] = []
            with suppress(InvalidInput):  # the quotes may fit another delimiter
                for row in read_rows(self.path, lines, delimiter):
                    rows.append(row)
            # A TSV file needs no headings, so a later row that looks like them is data.
            wide = [row for row in rows if len(filled(row.cells)) > 1][: 1 if is_tsv else None]
            for row in wide + rows[:1]:
                if known & set(map(_folded, row.cells)):
                    return delimiter, row
        return "\t" if is_tsv else ",", None

    def _without_headings(self, row: Row) -> Passage:
        text, target, *_ = *row.cells, ""
        if filled(row.cells[2 if self._pairs else 1 :]):
            raise InvalidInput(
                f"{self.path}, line {row.line} has {len(row.cells)} columns, and none is headed "
                f"{'source and target' if self._pairs else 'text'}. Add headings, or name the texts' column with "
                "data.column. In a .txt file, each whole line is a text"
            )
        return Passage(text, target if self._pairs else None)

    def _columns(self, headings: Sequence[str], place: str) -> dict[str, str]:
        """The heading of each part of a passage that the task uses."""

        def headed(names: Sequence[str]) -> str | None:
            for name in names:
                found = [each for each in headings if each == name]
                found = found or [each for each in headings if _folded(each) == _folded(name)]
                if found[1:]:
                    raise InvalidInput(f"{place} has {len(found)} columns named {name!r}")
                if found:
                    return found[0]
            return None

        if (text := headed(self._text_names)) is None:
            wanted = " or ".join(map(repr, self._text_names))
            present = listing((repr(h[:40]) for h in headings), 12)
            raise InvalidInput(
                f"{place} has no column {wanted}. Name the one with the texts in data.column: it has {present}"
            )
        self.column, others = text, [each for each in headings if each != text]
        columns = {"text": text}
        if self._pairs and (target := headed(["target"])):
            columns["target"] = target
        if self._labelled and (label := find_column(self.path, others, LABEL_HEADINGS)) is not None:
            columns["label"] = others[label]
        return columns

    def _passage(self, record: dict[str, Any], columns: dict[str, str], place: str) -> Passage:
        values = {part: record[heading] for part, heading in columns.items() if record[heading] not in (None, [])}

        def require(condition: object, part: str, wanted: str) -> None:
            if not condition:
                raise InvalidInput(f"{self.path}, {place}: {columns[part]} must be {wanted}, not {values[part]!r:.60}")

        text = values.get("text", "")
        target = values.get("target", "")
        messages = None
        is_chat = isinstance(text, list) or (not self._asked and _folded(columns["text"]) == "messages")
        if text and is_chat and not self._pairs:
            require(
                isinstance(text, list) and all(map(_is_message, text)), "text", "a list of roles with their content"
            )
            # Parquet gives each message the fields of all, and templates test whether a field is there.
            messages = [{key: x for key, x in each.items() if x is not None or key == "content"} for each in text]
            text = " ".join(f"{each['role']}: {each.get('content') or ''}" for each in messages)
        for part, value in (("text", text), ("target", target)):
            require(isinstance(value, str), part, "text")
            require(not HALF_CHARACTER.search(value), part, "text without half of a surrogate pair")
        label = as_label(str(values.get("label", "")))
        require(not NO_CLASS.fullmatch(label), "label", "one class, as a name or a whole number")
        return Passage(text, target if self._pairs else None, None if label in ("", "nan") else label, messages)


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    quotes = delimiter != "\t" or _has_quoted_cells(path)
    with open_text(path) as lines:
        for row in read_rows(path, lines, delimiter, quotes=quotes):
            if not quotes and any(re.fullmatch(r'".+"".*"', cell) for cell in row.cells):
                raise InvalidInput(f"{path}, line {row.line} is quoted as by a spreadsheet, but other lines are not")
            yield row


def _has_quoted_cells(path: Path) -> bool:
    """Spreadsheets and pandas quote the cells of a TSV file. Other programs do not, and their quotes are text."""
    with open_text(path) as lines, suppress(InvalidInput):
        cells = (cell for row in read_rows(path, lines, "\t") for cell in row.cells)
        return not any("\t" in cell and "\n" in cell for cell in cells)  # which would be rows between two quotes
    return False


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))


def _folded(heading: str) -> str:
    return heading.strip().casefold()
