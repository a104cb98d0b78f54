"""Locks between processes. The kernel releases those of a process that is killed."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from runner.supervisor.signals import POLL_S, Interruption


def machine_lock(name: str) -> Path:
    """The path of a lock that all jobs of this user on this machine share."""
    return Path(tempfile.gettempdir(), f"runner-{os.getuid()}-{name}.lock")


@contextmanager
def hold_lock(
    locks: Sequence[Path], interruption: Interruption, on_wait: Callable[[], object] = lambda: None
) -> Iterator[bool]:
    """Hold any one of `locks`. Yields False, holding none, if the wait was interrupted."""
    held = _first_free(locks)
    if locks and not held:
        on_wait()
    while locks and not held and not interruption.signal:
        time.sleep(POLL_S)
        held = _first_free(locks)
    with held or nullcontext():
        yield bool(held) or not locks


def _first_free(paths: Sequence[Path]) -> AbstractContextManager[object] | None:
    for lock in map(FileLock, paths):
        with suppress(Timeout):
            return lock.acquire(blocking=False)
    return None
