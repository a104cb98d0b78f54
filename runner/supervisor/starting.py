"""Starting a worker: in a new interpreter, or as a fork of a warm parent (see runner/worker/fork_server.py)."""

from __future__ import annotations

import atexit
import json
import math
import select
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from runner.config.plan import Launch
from runner.errors import DeviceUnavailable
from runner.launching import WorkerProcess
from runner.supervisor.signals import POLL_S, Interruption

KEPT = 4  # parents, one for each environment in use; each holds torch in memory
LEAST_IMPORT_S = 60.0  # a short timeout is meant for the job, not for the imports
ANSWER_S = 30.0
ACTIVATION_FAILED, NOT_FOUND = 78, 127
# The script and the command arrive as arguments, so the shell never parses them.
ACTIVATE = f'_script=$1 _worker=("${{@:2}}"); set --; . "$_script" || exit {ACTIVATION_FAILED}; exec "${{_worker[@]}}"'

_parents: dict[str, _Parent] = {}


class Channels(NamedTuple):
    """The descriptors that a worker is given."""

    stdout: int
    stderr: int
    events: int
    job: int
    parent_pipe: int


def start_worker(launch: Launch, task: str, channels: Channels, interruption: Interruption) -> Worker:
    """It leads a process group of its own."""
    return _fork(launch, task, channels, interruption) or _spawn(launch, task, channels)


def _spawn(launch: Launch, task: str, channels: Channels) -> WorkerProcess:
    python = [launch.interpreter]
    if launch.activate:
        script = Path(launch.activate).expanduser().absolute()
        if not script.is_file():
            raise DeviceUnavailable(f"device.activate: there is no file {script}")
        python = ["bash", "-c", ACTIVATE, "bash", str(script), *python]
    try:
        return WorkerProcess(
            python,
            task,
            [channels.events, channels.job, channels.parent_pipe],
            env=launch.environment(),
            stdout=channels.stdout,
            stderr=channels.stderr,
            start_new_session=True,
        )
    except OSError as error:
        raise DeviceUnavailable(f"cannot start the worker with {python[0]}: {error.strerror}") from error


def raise_if_activation_failed(launch: Launch, returncode: int | None, stderr: str) -> None:
    """For a worker that died before its first event: raise if its activation script is the cause."""
    if launch.activate and returncode in (ACTIVATION_FAILED, NOT_FOUND):
        last_line = stderr.strip().rpartition("\n")[2] or "it printed nothing"
        raise DeviceUnavailable(f"device.activate={launch.activate} gave no working Python: {last_line}")


def _fork(launch: Launch, task: str, channels: Channels, interruption: Interruption) -> _Forked | None:
    """None if this worker has to be spawned."""
    if not launch.warm or launch.python or launch.activate or sys.platform != "linux":
        return None
    key = json.dumps([launch.env, launch.import_paths, launch.preload], sort_keys=True)
    for _ in range(2):  # the second time with a new parent in place of a dead one
        parent = _parents.pop(key, None) or _Parent(launch, interruption)
        _parents[key] = parent  # now the last, so that the one that was idle longest is stopped first
        if len(_parents) > KEPT:
            _parents.pop(next(iter(_parents))).stop()
        if not parent.was_ready:  # a spawned worker will show what is wrong, if anything is
            return None
        if worker := parent.fork(task, channels):
            return worker
        _parents.pop(key).stop()
    return None


@atexit.register
def stop_parents() -> None:
    while _parents:
        _parents.popitem()[1].stop()


class _Parent:
    def __init__(self, launch: Launch, interruption: Interruption) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = WorkerProcess(
                [launch.interpreter],
                "warm",
                [theirs.fileno()],
                " ".join(launch.preload),
                *launch.import_paths,
                env=launch.environment(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        deadline = time.monotonic() + max(launch.timeout or math.inf, LEAST_IMPORT_S)
        answer = None
        while answer is None and not interruption.signal and time.monotonic() < deadline:
            answer = _receive(self._control, POLL_S)
        self.was_ready = bool(answer)
        if not self.was_ready:
            self.stop()

    def fork(self, task: str, channels: Channels) -> _Forked | None:
        try:
            socket.send_fds(self._control, [task.encode()], channels)
        except OSError:
            return None
        pid = int(_receive(self._control, ANSWER_S) or 0)
        return _Forked(pid, self._control) if pid > 1 else None  # else the status of a child that never got so far

    def stop(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()


class _Forked:
    def __init__(self, pid: int, control: socket.socket) -> None:
        self.pid, self._control = pid, control
        self.returncode: int | None = None  # stays None if the parent dies first

    def has_ended(self, within: float = 0) -> bool:
        if self.returncode is not None:
            return True
        status = _receive(self._control, within)
        if status == b"":
            time.sleep(min(within, POLL_S))
            return not _is_running(self.pid)
        self.returncode = None if status is None else int(status)
        return status is not None


Worker = WorkerProcess | _Forked


def _receive(control: socket.socket, seconds: float) -> bytes | None:
    """None if nothing came in time, and no bytes if the other side is gone."""
    try:
        return control.recv(64) if select.select([control], [], [], seconds)[0] else None
    except ConnectionError:
        return b""


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
