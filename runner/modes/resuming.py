"""Saving a training run's checkpoints, and going on from one."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.checkpoint import Checkpoint, read_checkpoint
from runner.devices.base import Executable
from runner.errors import CannotWrite, InvalidInput
from runner.modes.trial import Trial
from runner.step import snapshot

log = logging.getLogger(__name__)


def checkpoint_to_resume(trial: Trial) -> Checkpoint | None:
    """Read before compiling, so that a wrong one costs no time."""
    if trial.job.mode.resume is None:
        return None
    checkpoint, steps = read_checkpoint(Path(trial.job.mode.resume).expanduser()), trial.work.steps
    checkpoint.require_fit(trial.work.step.initial_state())
    if len(checkpoint.losses) >= steps:
        raise InvalidInput(
            f"mode.resume has taken {len(checkpoint.losses)} steps, and this job ends after {steps}; "
            "raise mode.steps or mode.epochs, which count from the start"
        )
    for key, value in _course(trial).items():
        if checkpoint.course.get(key, value) != value:
            log.warning(f"This is no exact continuation: {key} was {checkpoint.course[key]}, and is now {value}.")
    trial.report.record(provenance={"resumed": {"from": trial.job.mode.resume, "step": checkpoint.state.step}})
    trial.report.record(provenance={"resumable": Path(trial.job.mode.resume) == trial.folder})
    return checkpoint


def restore(trial: Trial, executable: Executable, checkpoint: Checkpoint) -> None:
    executable.write_state(checkpoint.state)
    trial.report.steps(0, loss=checkpoint.losses)


def save_checkpoint(trial: Trial, executable: Executable, losses: list[float]) -> bool:
    """Returns whether a run can go on from it."""
    state = executable.read_state()
    if any(tensor.isnan().any() for tensor in state.weights.values()):  # it would replace the last that is of use
        return False
    unread = {name: x for name, x in trial.work.step.weights().items() if name not in state.weights}
    state = dataclasses.replace(state, weights={**state.weights, **snapshot(unread)})
    checkpoint = Checkpoint(state, losses, _course(trial))
    try:
        checkpoint.save(trial.folder)
    except CannotWrite as error:
        with suppress(CannotWrite, OSError):
            checkpoint.save(elsewhere := Path(tempfile.mkdtemp(prefix="runner-")))
            error.args = (f"{error}. Step {len(losses)} is saved elsewhere; to go on, add mode.resume={elsewhere}",)
        raise
    return bool(state.slots or not trial.job.optimizer.slots)


def _course(trial: Trial) -> dict[str, Any]:
    work = trial.work
    return {
        **{f"optimizer.{key}": value for key, value in dataclasses.asdict(trial.job.optimizer).items()},
        "the schedule's length": work.steps if trial.job.optimizer.warmup is not None else None,
        "seed": trial.job.seed,
        "batch_size": work.feed.batch_size,
        "mode.repeat_batch": work.repeat_batch,
        "the data": work.feed.dataset.description,
    }
