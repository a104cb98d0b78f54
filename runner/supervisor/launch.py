"""Starting a worker in a new interpreter."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from runner.errors import DeviceUnavailable

BOOT = ("-u", "-X", "faulthandler", str(Path(__file__).parent.parent / "worker" / "boot.py"))
# Left alone, glibc gives freed memory back at a threshold that shifts as it runs, and a step's time shifts with it.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
ACTIVATION_FAILED, NOT_FOUND = 78, 127
# The script and the command arrive as arguments, so the shell never parses them.
ACTIVATE = f'_script=$1 _worker=("${{@:2}}"); set --; . "$_script" || exit {ACTIVATION_FAILED}; exec "${{_worker[@]}}"'


@dataclass(frozen=True)
class Launch:
    python: str | None = None
    activate: str | None = None
    env: dict[str, str | None] = field(default_factory=dict)  # None unsets a variable
    timeout: float | None = None
    import_paths: tuple[str, ...] = ()
    warm: bool = False  # it may be forked from a warm parent

    @property
    def interpreter(self) -> str:
        if self.python:
            return str(Path(self.python).expanduser())
        return "python3" if self.activate else sys.executable

    def environment(self) -> dict[str, str]:
        env = {name: value for name, value in {**STEADY_MALLOC, **os.environ, **self.env}.items() if value is not None}
        if os.sep in self.interpreter:  # as activating its environment would: SDKs start their tools through PATH
            env["PATH"] = os.pathsep.join([str(Path(self.interpreter).absolute().parent), env.get("PATH", os.defpath)])
        return env


class Channels(NamedTuple):
    """The descriptors that a worker is given."""

    stdout: int
    stderr: int
    events: int
    job: int
    lifeline: int


class Worker(Protocol):
    """A process that leads a group of its own."""

    pid: int
    returncode: int | None

    def has_ended(self, within: float = 0) -> bool: ...


class Spawned(subprocess.Popen[bytes]):
    def has_ended(self, within: float = 0) -> bool:
        try:
            self.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True


def spawn(launch: Launch, task: str, channels: Channels) -> Worker:
    command = [launch.interpreter, *BOOT, str(channels.events), task, str(channels.job)]
    if launch.activate:
        script = Path(launch.activate).expanduser().absolute()
        if not script.is_file():
            raise DeviceUnavailable(f"device.activate: there is no file {script}")
        command = ["bash", "-c", ACTIVATE, "bash", str(script), *command]
    try:
        return Spawned(
            command,
            env=launch.environment(),
            stdin=subprocess.DEVNULL,
            stdout=channels.stdout,
            stderr=channels.stderr,
            pass_fds=(channels.events, channels.job, channels.lifeline),
            start_new_session=True,
        )
    except OSError as error:
        raise DeviceUnavailable(f"cannot start the worker with {command[0]}: {error.strerror}") from error


def blame_activation(launch: Launch, returncode: int | None, stderr: str) -> None:
    """Given a worker that died without a word, raise if its activation script is the cause."""
    if launch.activate and returncode in (ACTIVATION_FAILED, NOT_FOUND):
        last_words = stderr.strip().rpartition("\n")[2] or "it printed nothing"
        raise DeviceUnavailable(f"device.activate={launch.activate} gave no working Python: {last_words}")
