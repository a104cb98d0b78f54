"""Which file a cell of a table names."""

from __future__ import annotations

import unicodedata
from pathlib import Path
from typing import Collection

from .folders import SPLITS, find_files


class FileNames:
    def __init__(self, root: Path, suffixes: Collection[str]) -> None:
        self.files = [root] if root.is_file() else find_files(root, suffixes)
        self._suffixes = tuple(suffixes)
        self._folder = root.parent if root.is_file() else root
        self._by_end: dict[tuple[str, ...], list[Path]] = {}
        for file in self.files:
            for parts in (_parts(str(file.absolute())), _parts(str(file.absolute().with_suffix("")))):
                for start in range(len(parts)):
                    self._by_end.setdefault(parts[start:], []).append(file)
        # A path through one of these is not from another machine: it names another file of this data set.
        self._own_folders = {name for file in self.files for name in file.relative_to(self._folder).parts[:-1]}
        if self._folder.name in SPLITS:
            self._own_folders.update(SPLITS)

    def matches(self, cell: str) -> list[Path]:
        """The cell is the end of a file's path, or it leads to the data's folder as another machine has it."""
        parts = _parts(cell)
        start = next((start for start in range(len(parts)) if parts[start:] in self._by_end), None)
        if start is None:
            return []
        found = self._by_end[parts[start:]]
        folders = len(parts) - start - 1
        if start == 0 or (folders and parts[start] == self._folder.name):
            return found
        if parts[start - 1] in self._own_folders:
            return []
        return [file for file in found if len(file.relative_to(self._folder).parts) - 1 <= folders]

    def has_extension(self, cell: str) -> bool:
        return cell.lower().endswith(self._suffixes)

    def is_name(self, cell: str) -> bool:
        """Perhaps of a file that is missing."""
        return self.has_extension(cell) or bool(self.matches(cell))


def _parts(path: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))
