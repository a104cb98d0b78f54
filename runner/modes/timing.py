"""Step times, and the speed-up over eager PyTorch."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from typing import Callable, Iterator, Sequence

import numpy as np

from runner.data import BatchSource
from runner.devices.base import Executable, HostDriven, Outcome
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Provenance
from runner.reference import Reference
from runner.step import Step, Tensors

WARMUP_STEPS = 2  # the first steps pay for allocation and cold caches
FEWEST_ROUNDS = 3  # few, because a model that needs an accelerator is slow on the host
ENOUGH_ROUNDS, ENOUGH_PRECISION = 7, 1.05  # it stops after these, if the interval's ends are within this factor
MOST_ROUNDS, BUDGET_S = 25, 1.5
SHORTEST_TURN_S = 0.01  # a side's first step after the other's turn finds cold caches
PAUSE_S = 0.02  # before each turn: OpenMP's threads spin on for several milliseconds after torch's last operator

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
    """The two take turns, so that the machine's drift cancels in their ratio. It changes the device's state.

    Returns the times of the device's first `warmup` + `steps` steps. `watch` gets the outputs of all its steps.
    """
    step = trial.work.step
    trial.report.progress("Timing")
    takes_turns = isinstance(executable, HostDriven) and step.has_code
    if not takes_turns or not _differs_from_eager(trial):
        outcomes = executable.run(BatchSource.repeating(step.sample), warmup + steps) if steps else ()
        seconds = [_seconds(outcome, watch) for outcome in outcomes]
        time_reference(trial)
        return seconds
    sides = _step_times(executable, step, watch), _eager_step_times(trial.work.in_float)
    seconds, metrics = take_turns(*sides, steps, warmup)
    trial.report.send(Update(metrics=metrics))
    return seconds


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


def take_turns(
    device: Iterator[float], eager: Iterator[float], steps: int, warmup: int
) -> tuple[list[float], dict[str, float]]:
    """Each side takes a step when it is asked for its time. Returns the device's first times, and the speed-up."""
    seconds = list(itertools.islice(device, warmup))
    next(eager)
    ratios: list[float] = []
    of_eager, started = [], time.perf_counter()
    while not _is_settled(ratios, time.perf_counter() - started):
        own = _turn(device, math.ceil((warmup + steps - len(seconds)) / max(FEWEST_ROUNDS - len(ratios), 1)))
        seconds += own
        of_eager.append(min(_turn(eager, 1)))
        ratios.append(of_eager[-1] / min(own))
    low, high = median_interval(ratios)
    speed_up = {"speed_up": statistics.median(ratios), "speed_up_low": low, "speed_up_high": high}
    return seconds[: warmup + steps], {"reference_step_ms": 1000 * statistics.median(of_eager), **speed_up}


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Two of the values that enclose their true median with 90% confidence, or all of them if they are too few."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    outside = max(sum(tail <= 0.05 for tail in tails) - 1, 0)
    return ordered[outside], ordered[-1 - outside]


def _turn(side: Iterator[float], fewest: int) -> list[float]:
    time.sleep(PAUSE_S)
    seconds, ends = [next(side)], time.perf_counter() + SHORTEST_TURN_S
    while len(seconds) < fewest or (seconds[0] < SHORTEST_TURN_S and time.perf_counter() < ends):
        seconds.append(next(side))
    return seconds


def _is_settled(ratios: Sequence[float], elapsed: float) -> bool:
    if len(ratios) < FEWEST_ROUNDS:
        return False
    low, high = median_interval(ratios)
    is_precise = len(ratios) >= ENOUGH_ROUNDS and high <= ENOUGH_PRECISION * low
    return is_precise or len(ratios) >= MOST_ROUNDS or elapsed > BUDGET_S
