"""Step times, and the speed-up over eager PyTorch."""

from __future__ import annotations

import itertools
import logging
import statistics
from typing import Callable, Iterator, Sequence

import numpy as np
import torch

from runner.data import BatchSource
from runner.devices.base import Device, Executable, HostDriven, Outcome
from runner.devices.pytorch import Torch, places
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.peak_memory import peak_bytes
from runner.modes.trial import Trial
from runner.modes.turns import FEWEST_ROUNDS, Baseline, take_turns
from runner.protocol.events import Update
from runner.protocol.result import Provenance
from runner.reference import Reference
from runner.step import Step, Tensors

log = logging.getLogger(__name__)

WARMUP_STEPS = 2  # the first steps pay for allocation and cold caches

Watch = Callable[[Tensors], None]


def _ignore(outputs: Tensors) -> None:
    pass


def record_step_times(
    trial: Trial, seconds: Sequence[float], rate: str = "samples_per_s", warmup: int = WARMUP_STEPS
) -> None:
    warm = seconds[min(warmup, len(seconds) - 1) :]
    metrics = {f"step_ms_p{rank}": 1000 * float(np.percentile(warm, rank)) for rank in (50, 90, 99)}
    metrics[rate] = trial.work.feed.batch_size * len(warm) / sum(warm)
    trial.report.send(Update(metrics=metrics))
    trial.report.provenance(Provenance(timed_steps=len(warm)))


def time_reference(trial: Trial) -> None:
    """By itself, where the device cannot take turns with it."""
    if trial.work.step.has_code and _differs_from_eager(trial):
        trial.report.progress("Timing eager PyTorch")
        seconds = list(itertools.islice(_eager_step_times(trial.work.in_float), 1, 1 + FEWEST_ROUNDS))
        trial.report.send(Update(metrics={"reference_step_ms": 1000 * statistics.median(seconds)}))


def time_both(
    trial: Trial, executable: Executable, steps: int = 0, warmup: int = 0, watch: Watch = _ignore
) -> list[float]:
    """The device in turns with eager PyTorch. It changes the device's state.

    Returns the times of the device's first `warmup` + `steps` steps. `watch` gets the outputs of all its steps.
    """
    step = trial.work.step
    trial.report.progress("Timing")
    if not (isinstance(executable, HostDriven) and step.has_code and _differs_from_eager(trial)):
        outcomes = executable.run(BatchSource.repeating(step.sample), warmup + steps) if steps else ()
        seconds = [_seconds(outcome, watch) for outcome in outcomes]
        time_reference(trial)
        return seconds
    device_steps, reference = _step_times(executable, step, watch), Baseline(_eager_step_times(trial.work.in_float))
    same_place = _in_the_same_place(trial, reference)
    others = [same_place] if same_place and same_place is not reference else []
    seconds = take_turns(device_steps, [reference, *others], steps, warmup)
    _report(trial, reference, "reference_step_ms", "speed_up")
    if same_place:
        _report(trial, same_place, "same_place_step_ms", "same_place_speed_up")
    if same_place and isinstance(executable, EagerExecutable):
        sides = {"step_peak_mb": device_steps, "same_place_peak_mb": same_place.steps}
        peaks = {name: peak_bytes(trial.device.eager_place, side.__next__) for name, side in sides.items()}
        trial.report.send(Update(metrics={name: peak / 1e6 for name, peak in peaks.items() if peak is not None}))
    return seconds


def _in_the_same_place(trial: Trial, reference: Baseline) -> Baseline | None:
    """The model as it was built, in eager PyTorch where the device computes, and with its precision and threads."""
    device, work, place = trial.device, trial.work, trial.device.computes_on
    is_that_itself = isinstance(device, Torch) and device.is_eager and not (work.original or work.unquantized)
    if place is None or is_that_itself or device.arithmetic not in places.precisions(place):
        return None
    if (place, device.arithmetic, device.settings.threads) == (work.place, "fp32", None):
        return reference
    step = work.in_float.step
    steps = _with_threads(_step_times(EagerExecutable(step.shared(), place, device.arithmetic), step), device)
    try:
        next(steps)
    except RuntimeError:  # as when a second copy does not fit on the GPU
        log.info("Eager PyTorch cannot run in the device's place", exc_info=True)
        return None
    return Baseline(steps)


def _with_threads(steps: Iterator[float], device: Device) -> Iterator[float]:
    while True:
        threads = torch.get_num_threads()
        torch.set_num_threads(device.settings.threads or threads)
        try:
            seconds = next(steps)
        finally:
            torch.set_num_threads(threads)
        yield seconds


def _report(trial: Trial, baseline: Baseline, time_name: str, name: str) -> None:
    low, high = baseline.interval
    metrics = {time_name: 1000 * statistics.median(baseline.seconds), f"{name}_low": low, f"{name}_high": high}
    trial.report.send(Update(metrics={name: baseline.ratio, **metrics} if baseline.ratio else metrics))
    if not baseline.ratio:
        reason = f"its rounds gave anything from {low:.3g} to {high:.3g}, as happens on a busy machine"
        trial.report.provenance(Provenance(withheld=f"There is no {name}, since {reason}"))


def _differs_from_eager(trial: Trial) -> bool:
    return not trial.is_own_reference or trial.work.unquantized is not None


def _step_times(executable: Executable, step: Step, watch: Watch = _ignore) -> Iterator[float]:
    while True:
        [outcome] = executable.run(BatchSource.repeating(step.sample), 1)
        yield _seconds(outcome, watch)


def _seconds(outcome: Outcome, watch: Watch) -> float:
    watch(outcome.outputs)
    return outcome.seconds


def _eager_step_times(reference: Reference) -> Iterator[float]:
    """With its randomness on, as in a user's own loop."""
    return _step_times(reference.executable(randomness=True), reference.step)
