"""Reading users' files, downloading, and atomic writes: a reader sees the old content or the new, never a part."""

from __future__ import annotations

import csv
import glob
import json
import os
import re
import shutil
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Callable, Iterable, Iterator

from runner.errors import CannotWrite, InvalidInput, JobError, advice_on_writing, raising

SCRATCH = ".packing-"  # the prefix of a temporary folder among a job's files
_PARTIAL = re.compile(rf"\.[0-9a-f]{{8}}\..+|{re.escape(SCRATCH)}.+")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a path for a file or a folder, which replaces `path` if the block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except Exception as error:
        if not isinstance(error, JobError) and (advice := advice_on_writing(error)):
            raise CannotWrite(f"cannot write {path}: {advice}") from error
        raise
    finally:
        _remove(partial)


@contextmanager
def scratch_folder(parent: Path | str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=parent) as folder:
        yield Path(folder)


def remove_partial_files(folder: Path) -> None:
    """Remove the partial files of a killed process. No other process may be writing into the folder."""
    for path in folder.glob(".*"):
        if _PARTIAL.fullmatch(path.name):
            _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def walk(
    root: Path, *, follow_links: bool = True, hidden: bool = True, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in sorted order. It leaves out a link to a folder above, which would repeat without end."""
    for name, subfolders, files in os.walk(root, onerror=on_error, followlinks=follow_links):
        folder = Path(name)
        above = {each.resolve() for each in (folder, *folder.parents)} if subfolders else set()
        subfolders[:] = [each for each in subfolders if (folder / each).resolve() not in above]
        for names in (subfolders, files):
            names[:] = sorted(each for each in names if hidden or not each.startswith("."))
        yield folder, subfolders, files


def matching(pattern: str) -> Iterator[Path]:
    """As `glob` with `**`, which by itself follows a loop of links."""
    if "**" not in (parts := Path(pattern).parts):
        yield from map(Path, glob.iglob(pattern))  # noqa: PTH207
        return
    place = parts.index("**")
    for root in matching(str(Path(*parts[:place]))):
        for folder, _, _ in walk(root, hidden=False):
            yield from matching(str(Path(glob.escape(str(folder)), *parts[place + 1 :] or ["*"])))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """In any form of Unicode, with or without a byte order mark. Any line ending becomes a newline."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding) as text:
            yield text
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InvalidInput(f"{path} is neither UTF-8 nor UTF-16 text: {error}") from error


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def unnamed_file(text: str) -> Iterator[IO[bytes]]:
    """For handing secrets to another process by descriptor. No kill can leave it behind."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())
        file.seek(0)
        yield file


@contextmanager
def csv_writer(path: Path, header: Iterable[str]) -> Iterator[Any]:
    with atomically(path) as part, part.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield writer


def spreadsheet_cell(cell: object) -> object:
    """A spreadsheet would run a name or a message that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def download(repository: str, name: str, advice: str) -> Path:
    with raising(InvalidInput, f"cannot get {name} of {repository}", advice=advice):
        from huggingface_hub import hf_hub_download  # a vendor's environment needs it only for downloads

        return Path(hf_hub_download(repository, name))
