"""Which files of a folder hold its texts."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from runner.errors import InvalidInput

from .folders import find_files, split_folder
from .text_tables import TextTable

PLAIN = {".txt", ".tsv"}
TABLES = {".csv", ".jsonl", ".ndjson", ".parquet", ".tsv"}


def find_texts(path: Path, training: bool, column: str | None) -> tuple[Path, list[Path]]:
    """The file or the split's folder, and its files. Tables beside plain texts may be mere notes on them."""
    root = split_folder(path, training, PLAIN)
    if root.is_file():
        if column and not is_table(root):
            raise InvalidInput(f"data.column is for files named .jsonl, .csv, .tsv or .parquet, and {root} is none")
        return root, [root]
    files = find_files(root, TABLES if column else PLAIN | TABLES)
    plain = [file for file in files if file.suffix.lower() in PLAIN]
    if column or not plain:
        return root, files
    for table in (TextTable(file, None) for file in files if file.suffix.lower() not in PLAIN):
        with suppress(InvalidInput):
            next(iter(table), None)
        if table.column:
            raise InvalidInput(
                f"both {plain[0]} and {table.path} may hold texts. To read only tables, set data.column={table.column}"
            )
    return root, plain


def is_table(file: Path) -> bool:
    return file.suffix.lower() in {*TABLES, ".json"}  # which in a folder is rather a description of the data
