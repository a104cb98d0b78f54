"""Start the worker, read what it says, and make sure that nothing of it is left."""

import contextlib
import fcntl
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from runner.errors import DeviceUnavailable
from runner.events import Event
from runner.supervisor.interruption import Interruption

BOOT = Path(__file__).parent.parent / "worker" / "boot.py"
POLL_S = 0.1
GRACE_S = 3.0  # for a worker to act on a signal
EXIT_S = 20.0  # for a worker to exit after its verdict
KEPT_STDERR_BYTES = 1 << 18
ACTIVATION_FAILED, NOT_FOUND = 78, 127
# The script and the command arrive as arguments, so the shell never parses them.
ACTIVATE = f'_script=$1 _worker=("${{@:2}}"); set --; . "$_script" || exit {ACTIVATION_FAILED}; exec "${{_worker[@]}}"'

Cause = Literal["verdict", "died", "timeout", "interrupted"]


@dataclass(frozen=True)
class Launch:
    python: str | None = None
    activate: str | None = None
    env: dict[str, str | None] | None = None  # None unsets a variable
    timeout: float | None = None


@dataclass(frozen=True)
class Ending:
    cause: Cause
    returncode: int
    stderr: str  # its end


def run_worker(
    launch: Launch, job_file: Path, log_file: Path, on_event: Callable[[Event], None], interruption: Interruption
) -> Ending:
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(log_file.open("ab", buffering=0))
        events, events_end = _pipe(stack)
        lifeline_end, _ = _pipe(stack)
        process = stack.enter_context(_spawn(launch, job_file, log, events_end, lifeline_end))
        stack.callback(_kill_group, process)
        _tie_to_supervisor(process, lifeline_end)
        events_end.close()
        watch = _Watch(process, events, log, on_event)
        stack.callback(watch.selector.close)

        watch.until(launch.timeout or math.inf, lambda: watch.has_verdict or bool(interruption.signal))
        cause: Cause
        if watch.has_verdict:
            cause = "verdict"
            watch.until(EXIT_S, lambda: bool(interruption.signal))
        elif process.poll() is not None and not interruption.signal:
            cause = "died"
        else:
            cause = "interrupted" if interruption.signal else "timeout"
            # On SIGINT the worker releases its device. On SIGABRT faulthandler prints where each thread is.
            process.send_signal(signal.SIGINT if interruption.signal else signal.SIGABRT)
            watch.until(GRACE_S, lambda: False)
    if cause == "died" and launch.activate and not watch.has_spoken:
        _blame_activation(launch, process.returncode, watch.stderr)
    return Ending(cause, process.returncode, watch.stderr)


class _Watch:
    def __init__(
        self, process: subprocess.Popen[bytes], events: IO[bytes], log: IO[bytes], on_event: Callable[[Event], None]
    ) -> None:
        assert process.stderr
        self._process, self._log, self._on_event = process, log, on_event
        self._unfinished_line = self._stderr = b""
        self.has_spoken = self.has_verdict = False
        self.selector = selectors.DefaultSelector()
        self.selector.register(events, selectors.EVENT_READ, self._read_events)
        self.selector.register(process.stderr, selectors.EVENT_READ, self._read_stderr)

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace")

    def until(self, seconds: float, done: Callable[[], bool]) -> None:
        """Read until the worker has exited, the time is up, or `done`."""
        deadline = time.monotonic() + seconds
        while self._process.poll() is None:
            if done() or time.monotonic() > deadline:
                return
            self._read(POLL_S)
        _kill_group(self._process)  # its children may hold the pipes open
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


def _spawn(
    launch: Launch, job_file: Path, log: IO[bytes], events: IO[bytes], lifeline: IO[bytes]
) -> subprocess.Popen[bytes]:
    python = str(Path(launch.python).expanduser()) if launch.python else sys.executable
    env = {name: value for name, value in {**os.environ, **(launch.env or {})}.items() if value is not None}
    if os.sep in python:  # as activating its environment would: SDKs start their tools through PATH
        env["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), env.get("PATH", os.defpath)])
    command = [python, "-u", "-X", "faulthandler", str(BOOT), str(job_file), str(events.fileno())]
    if launch.activate:
        script = Path(launch.activate).expanduser().absolute()
        if not script.is_file():
            raise DeviceUnavailable(f"device.activate: there is no file {script}")
        command = ["bash", "-c", ACTIVATE, "bash", str(script), python if launch.python else "python3", *command[1:]]
    try:
        return subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.PIPE,
            pass_fds=(events.fileno(), lifeline.fileno()),
            start_new_session=True,
        )
    except OSError as error:
        raise DeviceUnavailable(f"cannot start the worker with {command[0]}: {error.strerror}") from error


def _tie_to_supervisor(process: subprocess.Popen[bytes], lifeline: IO[bytes]) -> None:
    """Have the kernel kill the worker's group when our end of the lifeline closes, even if we are killed outright.

    A thread in the worker could not do it while a compiler holds the GIL. Without Linux's F_SETSIG, the worker dies
    at its next event instead.
    """
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -process.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _blame_activation(launch: Launch, returncode: int, stderr: str) -> None:
    if returncode in (ACTIVATION_FAILED, NOT_FOUND):
        last_words = stderr.strip().rpartition("\n")[2] or "it printed nothing"
        raise DeviceUnavailable(f"device.activate={launch.activate} gave no working Python: {last_words}")
