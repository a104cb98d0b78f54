"""Starting a worker in a new interpreter."""

from pathlib import Path
from typing import NamedTuple, Protocol

from runner.config.plan import Launch
from runner.errors import DeviceUnavailable
from runner.launching import WorkerProcess

ACTIVATION_FAILED, NOT_FOUND = 78, 127
# The script and the command arrive as arguments, so the shell never parses them.
ACTIVATE = f'_script=$1 _worker=("${{@:2}}"); set --; . "$_script" || exit {ACTIVATION_FAILED}; exec "${{_worker[@]}}"'


class Channels(NamedTuple):
    """The descriptors that a worker is given."""

    stdout: int
    stderr: int
    events: int
    job: int
    parent_pipe: int


class Worker(Protocol):
    """A process that leads a group of its own."""

    pid: int
    returncode: int | None

    def has_ended(self, within: float = 0) -> bool: ...


def spawn(launch: Launch, task: str, channels: Channels) -> Worker:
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
