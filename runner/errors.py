"""Failures that end a job with a verdict and one line for the user, in place of a traceback."""

from __future__ import annotations

import difflib
import errno
import os
import re
from contextlib import contextmanager
from typing import Iterable, Iterator, Literal

# No result.json says `skipped`: a sweep notes such a job in another file.
Verdict = Literal[
    "passed", "failed", "invalid", "unavailable", "error", "crashed", "timeout", "mismatch", "interrupted", "skipped"
]
Stage = Literal["setup", "data", "export", "compile", "run", "check"]
Phase = Literal["forward", "backward", "update"]


class JobError(Exception):
    verdict: Verdict = "error"
    stage: Stage | None = None  # None: the stage that the job had reached


class InvalidInput(JobError):
    """The config, or a file that it names, is wrong."""

    verdict: Verdict = "invalid"


class WrongReplacement(JobError):
    """A replacement cannot be compared with its original, through a fault of its own."""

    verdict: Verdict = "failed"


class DeviceUnavailable(JobError):
    """The device cannot be used here."""

    verdict: Verdict = "unavailable"


class DeviceAbsent(DeviceUnavailable):
    """This machine has neither the device nor its SDK. Only this error permits a stand-in."""


class VersionMismatch(JobError):
    """The SDK and the cluster are of versions that do not work together."""

    verdict: Verdict = "mismatch"


class CannotWrite(JobError):
    """The disk is full, or the folder is not ours to write."""


class ExportError(JobError):
    """The step cannot be written as a graph."""

    stage: Stage | None = "export"


class CompileError(JobError):
    """A compiler fails. The message has its cause and, if known, the operator and where that comes from."""


class EveryRankFails(JobError):
    """All ranks have raised the same error in one program, so they can go on to another."""


class RankFailed(JobError):
    """One of a job's ranks has died, hangs, or fails where the others do not. None of them can go on."""


@contextmanager
def raising(kind: type[JobError], message: str, *causes: type[Exception], advice: str = "") -> Iterator[None]:
    """Turns the block's errors of the types `causes` into `kind`. The default is any that is not one of ours."""
    try:
        yield
    except Exception as error:
        if isinstance(error, causes) if causes else not isinstance(error, (JobError, MemoryError)):
            raise kind(f"{message}: {describe(error)}" + (f". {advice}" if advice else "")) from error
        raise


def require_known_format(path: object, stored: int, newest: int) -> None:
    if stored > newest:
        raise InvalidInput(f"{path} has format {stored}, from a newer runner; this one reads up to {newest}")


def describe(error: BaseException) -> str:
    """One line that says what went wrong."""
    return printable(_described(error))


def printable(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, since databases and fonts reject them."""
    return text.encode(errors="backslashreplace").decode()


def _described(error: BaseException) -> str:
    if isinstance(error, JobError):
        return " ".join(str(error).split())
    if advice := advice_on_writing(error):
        file = getattr(error, "filename", None)
        return f"{file}: {advice}" if file else advice
    first_line, *more = str(error).strip().split("\n")
    if more and first_line.endswith(":"):
        first_line += f" {more[0].strip()}"
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def advice_on_writing(error: BaseException) -> str | None:
    """For a full or read-only disk. It matches the system's text, which libraries pass on in their own errors."""
    advice = {
        "Free some space, or set hydra.run.dir to another disk": (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
        "Work in a folder that you can write to, or set hydra.run.dir to one": (errno.EROFS,),
    }
    for text, numbers in advice.items():
        for cause in map(os.strerror, numbers):
            if cause in str(error):
                return f"{cause}. {text}"
    return None


def normalized_message(message: str) -> str:
    """A failure's message without its place, advice and numbers, which differ from one model to the next."""
    message = re.sub(r" in (module '.*?'|the top module) \(.*?\)", "", message)
    message = re.sub(r"\b([A-Z][A-Za-z0-9]*)_\d+(\.\d+)?", r"\1", message)  # the name of a graph's node
    message = re.sub(r"\[[\d, ]*\]|(?<=<)(\d+x)+", "", message)  # shapes
    message = re.sub(r" (Nor can it export|Try mode\.exporter=|The other exporter).*", "", message)
    return re.sub(r"(?<![\w.])(0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?)\b", "N", message)


def suggest(typed: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names nearest to a mistyped one."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(typed, names, n=3)
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Nearest names: {', '.join(difflib.get_close_matches(typed, names, n=12, cutoff=0))}."


def listing(names: Iterable[object], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    texts = sorted(map(str, names))
    return ", ".join(texts[:shown]) + (f" and {len(texts) - shown} more" if texts[shown:] else "")
