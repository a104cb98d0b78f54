"""How a data set lies in folders: `train/` and `val/`, and within them a folder for each class."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Collection, Sequence

from runner.errors import InvalidInput, listing
from runner.storage.files import walk

log = logging.getLogger(__name__)

HELD_OUT = ("val", "validation", "valid", "test")
SPLITS = ("train", *HELD_OUT)


def split_folder(root: Path, training: bool, suffixes: Collection[str]) -> Path:
    folders = {each.name for each in root.glob("*") if each.is_dir() and _visible(each.name)}
    held_out = [root / name for name in HELD_OUT if name in folders]
    if "train" not in folders:
        has_files = any(each.suffix.lower() in suffixes for each in root.iterdir()) if held_out else False
        return held_out[0] if held_out and len(held_out) == len(folders) and not has_files else root
    if not held_out and len(folders) > 1:
        return root  # `train` is one of the classes
    return held_out[0] if held_out and not training else root / "train"


def find_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InvalidInput(f"cannot list the files in {error.filename}: {error.strerror}")

    files = []
    for folder, subfolders, names in walk(root, on_error=refuse):
        subfolders[:] = filter(_visible, subfolders)
        files += [folder / name for name in names if _visible(name) and Path(name).suffix.lower() in suffixes]
    return sorted(files)


def class_folders(root: Path, files: Sequence[Path]) -> list[str]:
    """The names of the classes, if every file is in a folder."""
    folders = [file.relative_to(root).parts[:-1][:1] for file in files]
    if all(folders):
        return sorted({name for (name,) in folders})
    if any(folders):
        loose = listing(file.name for file, folder in zip(files, folders) if not folder)
        log.warning(f"The folders in {root} are not taken for classes, because files lie beside them: {loose}.")
    return []


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))
