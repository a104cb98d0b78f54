"""Run a worker, read what it says, and make sure that nothing of it is left."""

import contextlib
import fcntl
import json
import math
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from runner.events import Event
from runner.supervisor import warm
from runner.supervisor.interruption import POLL_S, Interruption
from runner.supervisor.launch import Channels, Launch, Worker, blame_activation, spawn

GRACE_S = 3.0  # for a worker to act on a signal
EXIT_S = 20.0  # for a worker to exit after its verdict
KEPT_STDERR_BYTES = 1 << 18

Cause = Literal["verdict", "died", "timeout", "interrupted"]


@dataclass(frozen=True)
class Ending:
    cause: Cause
    returncode: int | None  # None if it was lost
    stderr: str  # its end


def run_worker(
    launch: Launch,
    arguments: Sequence[str],
    log_file: Path,
    on_event: Callable[[Event], None],
    interruption: Interruption,
) -> Ending:
    """`arguments` are a task of runner/worker/main.py and its job file."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(log_file.open("ab", buffering=0))
        (stderr, stderr_end), (events, events_end), (lifeline_end, _) = (_pipe(stack) for _ in range(3))
        channels = Channels(*(file.fileno() for file in (log, stderr_end, events_end, lifeline_end)))
        worker = warm.fork(launch, arguments, channels, interruption) or spawn(launch, arguments, channels)
        stack.callback(worker.has_ended, EXIT_S)
        stack.callback(_kill_group, worker)
        _tie_to_supervisor(worker, lifeline_end)
        stderr_end.close()
        events_end.close()
        watch = _Watch(worker, events, stderr, log, on_event)
        stack.callback(watch.selector.close)

        watch.until(launch.timeout or math.inf, lambda: watch.has_verdict or bool(interruption.signal))
        cause: Cause
        if watch.has_verdict:
            cause = "verdict"
            watch.until(EXIT_S, lambda: bool(interruption.signal))
        elif worker.has_ended() and not interruption.signal:
            cause = "died"
        else:
            cause = "interrupted" if interruption.signal else "timeout"
            # On SIGINT the worker releases its device. On SIGABRT faulthandler prints where each thread is.
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGINT if interruption.signal else signal.SIGABRT)
            watch.until(GRACE_S, lambda: False)
    if cause == "died" and not watch.has_spoken:
        blame_activation(launch, worker.returncode, watch.stderr)
    return Ending(cause, worker.returncode, watch.stderr)


class _Watch:
    def __init__(
        self, worker: Worker, events: IO[bytes], stderr: IO[bytes], log: IO[bytes], on_event: Callable[[Event], None]
    ) -> None:
        self._worker, self._log, self._on_event = worker, log, on_event
        self._unfinished_line = self._stderr = b""
        self.has_spoken = self.has_verdict = False
        self.selector = selectors.DefaultSelector()
        self.selector.register(events, selectors.EVENT_READ, self._read_events)
        self.selector.register(stderr, selectors.EVENT_READ, self._read_stderr)

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace")

    def until(self, seconds: float, done: Callable[[], bool]) -> None:
        """Read until the worker has exited, the time is up, or `done`."""
        deadline = time.monotonic() + seconds
        while not self._worker.has_ended(0 if self.selector.get_map() else POLL_S):
            if done() or time.monotonic() > deadline:
                return
            self._read(POLL_S if self.selector.get_map() else 0)
        _kill_group(self._worker)  # its children may hold the pipes open
        deadline = time.monotonic() + GRACE_S
        while self._read(0) and time.monotonic() < deadline:
            pass

    def _read(self, seconds: float) -> bool:
        ready = self.selector.select(seconds)
        for key, _ in ready:
            if chunk := os.read(key.fd, 1 << 16):
                key.data(chunk)
            else:
                self.selector.unregister(key.fileobj)
        return bool(ready)

    def _read_events(self, chunk: bytes) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        for event in map(json.loads, lines):
            self.has_spoken = True
            self.has_verdict |= event["kind"] == "verdict"
            self._on_event(event)

    def _read_stderr(self, chunk: bytes) -> None:
        self._log.write(chunk)
        self._stderr = (self._stderr + chunk)[-KEPT_STDERR_BYTES:]


def _pipe(stack: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb", 0)), stack.enter_context(os.fdopen(writing, "wb", 0))


def _tie_to_supervisor(worker: Worker, lifeline: IO[bytes]) -> None:
    """Have the kernel kill the worker's group when our end of the lifeline closes, even if we are killed outright.

    A thread in the worker could not do it while a compiler holds the GIL. Without Linux's F_SETSIG, the worker dies
    at its next event instead.
    """
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -worker.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _kill_group(worker: Worker) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
