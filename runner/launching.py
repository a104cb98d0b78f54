"""Starting a worker's process. The supervisor does so, and so does a worker that needs further ones."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Sequence

from runner.protocol.job import Job
from runner.storage.files import unnamed_file

BOOT = Path(__file__).parent / "worker" / "boot.py"


class WorkerProcess(subprocess.Popen):  # type: ignore[type-arg]  # Python 3.8 cannot subscript it
    def __init__(self, python: Sequence[str], task: str, fds: Sequence[int], *arguments: str, **options: Any) -> None:
        """`python` is the command that starts an interpreter. The worker inherits `fds`, and answers on the first."""
        command = [*python, "-u", "-X", "faulthandler", str(BOOT), task, ",".join(map(str, fds)), *arguments]
        super().__init__(command, stdin=subprocess.DEVNULL, pass_fds=fds, **options)

    def has_ended(self, within: float | None = 0) -> bool:
        try:
            self.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True


def start_child(job: Job, task: str) -> WorkerProcess:
    """A worker's own worker, which sends no events. It writes into the same log, and ends with the same group."""
    with Path(os.devnull).open("w") as events, unnamed_file(job.to_json()) as given:
        return WorkerProcess([sys.executable], task, [events.fileno(), given.fileno()])
