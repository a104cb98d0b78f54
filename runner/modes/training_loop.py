"""The loop of training steps, with its checkpoints and its answer to a signal."""

from __future__ import annotations

import dataclasses
import logging
import math
import signal
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

from runner.data import BatchSource
from runner.devices.base import Executable, Outcome
from runner.devices.pytorch.optimizers import make_optimizer, rate_unit
from runner.errors import CannotWrite, InvalidInput
from runner.modes.checkpoint_clock import CheckpointClock
from runner.modes.evaluation import Evaluator
from runner.modes.timing import record_step_times
from runner.modes.trial import Trial
from runner.protocol.events import Reporter, Steps, Training, Update
from runner.protocol.result import Provenance
from runner.step import GRADIENT_NORM, State, for_saving, lacks_optimizer_state
from runner.storage.checkpoint import IN_BLOCKS, Checkpoint, read_checkpoint
from runner.workload.base import Workload

SEND_EVERY_S = 0.1  # so a crash loses at most this much of the log
log = logging.getLogger(__name__)


def checkpoint_to_resume(trial: Trial) -> Checkpoint | None:
    """It is read before compiling, so that a wrong checkpoint is refused quickly."""
    if trial.job.mode.resume is None:
        return None
    checkpoint, steps = read_checkpoint(Path(trial.job.mode.resume).expanduser()), trial.work.steps
    checkpoint.require_fit(trial.work.step.initial_state())
    if trial.job.optimizer.is_custom:  # only it can tell whether the state fits
        make_optimizer(trial.work.step.shared()).write(checkpoint.state.slots, checkpoint.state.step)
    if len(checkpoint.losses) >= steps:
        raise InvalidInput(
            f"mode.resume has taken {len(checkpoint.losses)} steps, and this job ends after {steps}; "
            "raise mode.steps or mode.epochs, which count from the start"
        )
    for key, value in _run_settings(trial).items():
        if checkpoint.settings.get(key, value) != value:
            log.warning(f"This is no exact continuation: {key} was {checkpoint.settings[key]}, and is now {value}.")
    resumed: dict[str, str | int] = {"from": trial.job.mode.resume, "step": checkpoint.state.step}
    trial.report.provenance(Provenance(resumed=resumed, resumable=Path(trial.job.mode.resume) == trial.folder))
    return checkpoint


def run_steps(
    trial: Trial,
    executable: Executable,
    source: BatchSource,
    checkpoint: Checkpoint | None,
    evaluator: Evaluator | None,
) -> list[float]:
    """Returns the loss of each step, those in the checkpoint included."""
    work, report, every = trial.work, trial.report, trial.job.mode.checkpoint_every
    eval_every = trial.job.mode.eval_every
    start, earlier = (checkpoint.state, checkpoint.losses) if checkpoint else (work.start, [])
    if checkpoint or start.step:
        executable.write_state(start)
        report.send(Steps(0, {"loss": earlier}))
    report.stage("run", "Training")
    offset = start.step - len(earlier)
    log, started = StepLog(work, report, earlier, offset), time.perf_counter()
    with deferred_interruption(report) as interrupted:
        clock = CheckpointClock(work.step.device_iterations) if every is None else None
        while len(log.losses) < work.steps:
            steps = _steps_to_next_pause(len(log.losses), work.steps, every, eval_every)
            steps = min(steps, clock.steps_left(len(log.losses))) if clock else steps
            try:
                outcomes = executable.run(dataclasses.replace(source, start=offset + len(log.losses)), steps)
                _log_until_stopped(outcomes, log, interrupted, work.step.device_iterations)
            finally:
                log.send()
            if not math.isfinite(log.losses[-1]):  # it never recovers
                break
            done = len(log.losses)
            if evaluator and eval_every and (done % eval_every == 0 or done == work.steps):
                evaluator.during_training(done, State(executable.live_state().weights).copy(like=work.step).weights)
            is_due = clock.is_due() if clock else every and done % every == 0
            if not (is_due or done == work.steps or interrupted.is_set()):
                continue
            history = evaluator.history if evaluator else []
            can_resume = every != 0 and save_checkpoint(trial, executable, log.losses, history) and done < work.steps
            report.provenance(Provenance(resumable=can_resume))
            if clock:
                clock.restart()
            if interrupted.is_set():
                advice = f"to go on after step {done}, add mode.resume={trial.folder}"
                raise KeyboardInterrupt(advice if can_resume else "")
    report.send(Update(metrics={"loss": log.losses[-1], "run_s": time.perf_counter() - started}))
    record_step_times(trial, log.seconds)
    return log.losses


def _log_until_stopped(outcomes: Iterator[Outcome], log: StepLog, interrupted: threading.Event, at_once: int) -> None:
    for outcome in outcomes:
        log.add(outcome)
        if not math.isfinite(log.losses[-1]) or (interrupted.is_set() and len(log.losses) % at_once == 0):
            return


def _steps_to_next_pause(done: int, total: int, *periods: int | None) -> int:
    """A device's state can be read only between two runs."""
    return min([total - done, *(every - done % every for every in periods if every)])


class StepLog:
    """Sends the steps to the supervisor in groups. One event for each would take longer than a small step."""

    def __init__(self, work: Workload, report: Reporter, earlier: list[float], offset: int) -> None:
        """`earlier` holds the losses that are reported already. The schedule is `offset` steps ahead of them."""
        self._work, self._report, self._offset = work, report, offset
        self._unit = rate_unit(work.step)
        self.losses = list(earlier)
        self.seconds: list[float] = []
        self._norms: list[float] = []
        self._sent, self._due = len(earlier), 0.0

    def add(self, outcome: Outcome) -> None:
        self.losses.append(outcome.outputs["loss"].item())
        self.seconds.append(outcome.seconds)
        if GRADIENT_NORM in outcome.outputs:
            self._norms.append(outcome.outputs[GRADIENT_NORM].item())
        if time.perf_counter() > self._due:
            self.send()

    def send(self) -> None:
        work, first, done = self._work, self._sent, len(self.losses)
        if first == done:
            return
        seconds = self.seconds[first - done :]
        metrics = {
            "loss": self.losses[first:],
            "learning_rate": [self._unit * work.step.schedule.rate(self._offset + each) for each in range(first, done)],
            "step_ms": [1000 * each for each in seconds],
            "step_samples_per_s": [work.feed.batch_size / each for each in seconds],
        }
        self._report.send(Steps(first, {**metrics, GRADIENT_NORM: self._norms} if self._norms else metrics))
        self._report.progress(f"Training, loss {self.losses[-1]:.4g}", done, work.steps)
        self._sent, self._norms, self._due = done, [], time.perf_counter() + SEND_EVERY_S


@contextmanager
def deferred_interruption(report: Reporter) -> Iterator[threading.Event]:
    """A scheduler may signal the worker itself, beside its supervisor. The block must stop once the event is set."""
    asked = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()  # `runner.check` may be called in another
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2) if is_main else ()
    previous = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    report.send(Training(True))
    try:
        yield asked
    finally:
        report.send(Training(False))
        if not asked.is_set():  # otherwise the worker is on its way out, and a second signal would cut that short
            for number, handler in previous.items():
                signal.signal(number, handler)


def save_checkpoint(
    trial: Trial, executable: Executable, losses: list[float], evaluations: list[dict[str, float]]
) -> bool:
    """Returns whether a run can go on from it."""
    state = executable.live_state()
    if any(tensor.isnan().any() for tensor in state.weights.values()):  # keep the last usable checkpoint
        return False
    checkpoint = Checkpoint(for_saving(state, trial.work.step), losses, _run_settings(trial), evaluations)
    try:
        checkpoint.save(trial.folder)
    except CannotWrite as error:
        with suppress(CannotWrite, OSError):
            checkpoint.save(elsewhere := Path(tempfile.mkdtemp(prefix="runner-")))
            error.args = (f"{error}. Step {len(losses)} is saved elsewhere; to go on, add mode.resume={elsewhere}",)
        raise
    return not lacks_optimizer_state(state, trial.work.step)


def _run_settings(trial: Trial) -> dict[str, Any]:
    work = trial.work
    return {
        **{f"optimizer.{key}": value for key, value in dataclasses.asdict(trial.job.optimizer).items()},
        "the schedule's length": work.steps if trial.job.optimizer.is_scheduled else None,
        "seed": trial.job.seed,
        "model.transform": trial.job.transform and trial.job.transform.target,
        "batch_size": work.feed.batch_size,
        "mode.repeat_batch": work.repeat_batch,
        "data.augment": bool(trial.job.data.options.get("augment")),
        "the data": work.feed.dataset.description,
        IN_BLOCKS: work.feed.in_blocks,
    }
