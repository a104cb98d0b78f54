"""Files that people bring, and files written so that a reader sees the old content or the new, never a part."""

from __future__ import annotations

import codecs
import shutil
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from runner.errors import CannotWrite, InvalidInput, JobError, advice_on_writing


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
        shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):
            partial.unlink()


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte order mark, as Windows saves it. Any line ending becomes a newline."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InvalidInput(f"{path} is neither UTF-8 nor UTF-16 text: {error}") from error


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def spreadsheet_cell(cell: object) -> object:
    """A spreadsheet would run a name or a message that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
