"""Calling a function on the device in a new process, for compilers that crash or hang."""

from __future__ import annotations

import dataclasses
import signal
from pathlib import Path
from typing import Any, Callable

import torch

from runner.devices.base import Device
from runner.errors import JobError, describe
from runner.launching import start_child
from runner.protocol.job import Job
from runner.storage.files import scratch_folder

REQUEST, ANSWER = "request.pt", "answer.pt"


class Died(Exception):
    """Its text is `timeout`, a signal's name, or an exit status."""


def call(job: Job, seconds: float | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(device, *arguments)`. The process stays in the worker's group, so it ends with the worker."""
    with scratch_folder(job.folder) as folder:
        torch.save((function, arguments), folder / REQUEST)
        with start_child(dataclasses.replace(job, folder=str(folder)), "candidate") as child:
            try:
                if not child.has_ended(within=seconds):
                    raise Died("timeout")
            finally:
                child.kill()
        status = child.returncode
        if not (folder / ANSWER).exists():
            raise Died(signal.Signals(-status).name if status < 0 else str(status))
        error, result = torch.load(folder / ANSWER, weights_only=False)
    if error:
        raise JobError(error)
    return result


def serve(folder: Path, device: Device) -> None:
    """The other side of `call`."""
    answer: tuple[str | None, Any]
    try:
        function, arguments = torch.load(folder / REQUEST, weights_only=False)
        answer = (None, function(device, *arguments))
    except Exception as error:
        answer = (describe(error), None)
    torch.save(answer, folder / ANSWER)
