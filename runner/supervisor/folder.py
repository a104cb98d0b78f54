"""A job's output folder, as the supervisor keeps it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner.errors import CannotWrite
from runner.protocol.result import Result
from runner.storage.files import remove_partial_files, write_text
from runner.storage.results import RESULT, write_result
from runner.storage.secrets import SECRETS

RESERVED_BYTES = 4 << 20


def remove_leftovers(folder: Path) -> None:
    """Remove the partial files of a job that was killed while it wrote."""
    for each in (folder, folder / "checkpoint", folder / ".hydra"):
        remove_partial_files(each)


@contextlib.contextmanager
def reserved_space(folder: Path) -> Iterator[None]:
    """Keeps some space from the worker, which may fill the disk."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # macOS has no posix_fallocate
            os.posix_fallocate(stack.enter_context(tempfile.TemporaryFile(dir=folder)).fileno(), 0, RESERVED_BYTES)
        yield


def save_result(result: Result, folder: Path) -> None:
    """If the folder cannot be written, it saves into a temporary one, and raises an error that names it."""
    try:
        write_result(result, folder / RESULT)
    except (CannotWrite, OSError) as error:
        write_result(result, rescued := Path(tempfile.mkdtemp(prefix="runner-"), RESULT))
        raise CannotWrite(f"{error}. The result is in {rescued}") from error


def scrub_hydras_files(folder: Path) -> None:
    """Hydra writes the config and the command line as they are, for each job and for a sweep."""
    for file in (*folder.glob(".hydra/*.yaml"), *folder.glob("multirun.yaml")):
        text = file.read_text(encoding="utf-8", errors="replace")
        if (scrubbed := SECRETS.scrub(text)) != text:
            write_text(file, scrubbed)
