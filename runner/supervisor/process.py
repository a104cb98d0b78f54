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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from runner.config.plan import Launch
from runner.protocol.events import Finished, Listener, Training, decode
from runner.protocol.job import Job
from runner.protocol.result import Crash, Result
from runner.storage.files import unnamed_file
from runner.storage.secrets import SECRETS
from runner.supervisor.signals import POLL_S, Interruption
from runner.supervisor.starting import Channels, Worker, raise_if_activation_failed, start_worker

GRACE_S = 3.0  # for a worker to act on a signal
CHECKPOINT_S = 600.0  # for one that trains to end its step and save a checkpoint, unless a second signal comes
EXIT_S = 20.0  # for a worker to exit after its verdict
KEPT_STDERR_BYTES = 1 << 18
FREE_TEXT = ("text", "message", "reason", "notes", "provenance")

Cause = Literal["verdict", "died", "timeout", "interrupted"]
TAIL_LINES = 20
DUMP_START, DUMP_END = "Fatal Python error:", "\nExtension modules:"


@dataclass(frozen=True)
class Ending:
    cause: Cause
    returncode: int | None  # None if it was lost
    stderr: str  # its end


def run_worker(
    launch: Launch, task: str, job: Job | None, log_file: Path, on_event: Listener, interruption: Interruption
) -> Ending:
    """`task` is one of runner/worker/main.py."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(log_file.open("ab", buffering=0))
        (stdout, stdout_end), (stderr, stderr_end), (events, events_end) = (_pipe(stack) for _ in range(3))
        parent_pipe_end, _ = _pipe(stack)
        given = stack.enter_context(unnamed_file(job.to_json() if job else ""))
        channels = Channels(*(file.fileno() for file in (stdout_end, stderr_end, events_end, given, parent_pipe_end)))
        worker = start_worker(launch, task, channels, interruption)
        stack.callback(worker.has_ended, EXIT_S)
        stack.callback(_kill_group, worker)
        _tie_to_supervisor(worker, parent_pipe_end)
        for end in (stdout_end, stderr_end, events_end):
            end.close()
        watch = _Watch(worker, events, _Log(stdout, log), _Log(stderr, log), on_event)
        stack.callback(watch.close)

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
            if interruption.signal and watch.is_training:
                watch.until(CHECKPOINT_S, lambda: watch.has_verdict or interruption.is_repeated)
            watch.until(GRACE_S, lambda: False)
    if cause == "died" and not watch.has_sent_event:
        raise_if_activation_failed(launch, worker.returncode, watch.stderr)
    return Ending(cause, worker.returncode, watch.stderr)


class _Log:
    """One of the worker's streams on its way into the log. Whole lines go, so that no secret is cut in two."""

    def __init__(self, stream: IO[bytes], file: IO[bytes]) -> None:
        self.stream, self._file = stream, file
        self._unfinished = self.tail = b""

    def write(self, chunk: bytes) -> None:
        """An empty chunk flushes the unfinished last line."""
        text = self._unfinished + chunk
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk and len(text) < KEPT_STDERR_BYTES else len(text)
        self._unfinished = text[end:]
        lines = SECRETS.scrub(text[:end].decode(errors="surrogateescape")).encode(errors="surrogateescape")
        self.tail = (self.tail + lines)[-KEPT_STDERR_BYTES:]
        with contextlib.suppress(OSError):  # a full disk is the worker's to report
            self._file.write(lines)


class _Watch:
    def __init__(self, worker: Worker, events: IO[bytes], stdout: _Log, stderr: _Log, on_event: Listener) -> None:
        self._worker, self._logs, self._on_event = worker, (stdout, stderr), on_event
        self._unfinished_line = b""
        self.has_sent_event = self.has_verdict = self.is_training = False
        self.selector = selectors.DefaultSelector()
        self.selector.register(events, selectors.EVENT_READ, self._read_events)
        for log in self._logs:
            self.selector.register(log.stream, selectors.EVENT_READ, log.write)

    @property
    def stderr(self) -> str:
        return self._logs[1].tail.decode(errors="replace")

    def close(self) -> None:
        self.selector.close()
        for log in self._logs:
            log.write(b"")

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
        for kind, fields in map(json.loads, lines):
            event = decode(kind, _without_secrets(fields))
            self.has_sent_event = True
            self.has_verdict |= isinstance(event, Finished)
            if isinstance(event, Training):
                self.is_training = event.active
            self._on_event(event)


def _without_secrets(fields: dict[str, Any]) -> dict[str, Any]:
    """Only free text is searched: a password such as `passed` must not change a verdict."""
    for owner in (fields, *fields.get("checks", {}).values(), fields.get("located") or {}):
        owner.update({key: SECRETS.masked(owner[key]) for key in FREE_TEXT if key in owner})
    return fields


def _pipe(stack: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb", 0)), stack.enter_context(os.fdopen(writing, "wb", 0))


def _tie_to_supervisor(worker: Worker, parent_pipe: IO[bytes]) -> None:
    """Have the kernel kill the worker's group when our end of the pipe closes, even if we get SIGKILL.

    A thread in the worker could not do it while a compiler holds the GIL. Without Linux's F_SETSIG, the worker dies
    at its next event instead.
    """
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -worker.pid)
            fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


def _kill_group(worker: Worker) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)


def record_death(result: Result, ending: Ending, timeout: float | None) -> None:
    before, start, dump = ending.stderr.partition(DUMP_START)
    tail = before.splitlines()[-TAIL_LINES:]
    killed_by = _signal_name(-ending.returncode) if ending.returncode and ending.returncode < 0 else None
    stack = (start + dump.partition(DUMP_END)[0]).strip()
    result.crash = Crash(killed_by, None if killed_by else ending.returncode, stack, tail)
    if ending.cause == "timeout":
        result.verdict, result.message = "timeout", f"no verdict after timeout={timeout:g} s"
        return
    how = f"was killed by {killed_by}" if killed_by else f"exited with status {ending.returncode} before its verdict"
    if ending.returncode is None:
        how = "ended before its verdict"
    if killed_by == "SIGKILL":
        how += ", which often means that memory ran out: lower batch_size, or ask for more"
    last_line = next((line.strip() for line in reversed(tail) if line.strip()), None)
    result.verdict = "crashed"
    result.message = f"the worker {how}" + (f"; its last output: {last_line[:200]}" if last_line else "")


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
