"""The checks of a whole training run: `loss_decreased` and `accuracy`."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from typing import NamedTuple, Sequence

from runner.checks.judging import NOISE_MULTIPLES
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.formats import Format
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.reference import Reference
from runner.reference.rounding import Rounding, roundings
from runner.step import State

SMALLEST_FALL = 1e-3  # of the loss: far above rounding, far below any learning
RANDOM_REPEATS = 16
STANDARD_ERRORS = 5


def measure_loss(
    executable: Executable, source: BatchSource, batches: int, state: State, *, stays_random: bool
) -> list[float]:
    """The mean loss over the first batches from `state`, with nothing learned and randomness off.

    That is one exact number, unless the model stays random: then it is measured repeatedly. It leaves the executable
    in another state.
    """
    losses = []
    executable.write_state(state)
    for _ in range(RANDOM_REPEATS if stays_random else 1):
        outcomes = executable.run(source, batches, schedule=Schedule(0.0), randomness=False)
        losses.append(sum(float(outcome.outputs["loss"]) for outcome in outcomes) / batches)
    return losses


def loss_decreased(before: Sequence[float], after: Sequence[float], losses: Sequence[float]) -> Check:
    """`before` and `after` come from `measure_loss`. The training curve itself is too noisy to judge by."""
    for index, loss in enumerate(losses):
        if not math.isfinite(loss):
            return Check(False, reason=f"the loss is {loss} at step {index + 1}")
    if not all(map(math.isfinite, [*before, *after])):
        return Check(False, reason=f"the loss went from {before[0]:.4g} to {after[0]:.4g}")
    start, end = statistics.fmean(before), statistics.fmean(after)
    spread = math.sqrt(sum(statistics.variance(side) / len(side) for side in (before, after) if len(side) > 1))
    limit = max(SMALLEST_FALL * abs(start), STANDARD_ERRORS * spread)
    if start - end > limit:
        return Check(True, start - end, limit, f"the loss fell from {start:.4g} to {end:.4g}")
    return Check(False, start - end, limit, f"the loss went from {start:.4g} to {end:.4g}, so it did not clearly fall")


class Cause(NamedTuple):
    """Why a loss has not fallen."""

    sentence: str
    is_device: bool = False


IS_EAGER = Cause("This device is eager PyTorch, so no compiler is at fault: change the settings")
LONGEST_EAGER_RUN_S = 300


def in_eager_pytorch(
    reference: Reference, start: State, source: BatchSource, steps: int, batches: int, number_format: Format
) -> Cause:
    """Whether the same training works without a compiler, exactly and with the device's rounding."""
    deadline = time.monotonic() + LONGEST_EAGER_RUN_S

    def train(rounding: Rounding | None = None) -> Check:
        trained, losses = reference.executable(rounding, randomness=True), []
        trained.write_state(start)
        for outcome in trained.run(dataclasses.replace(source, start=start.step), steps):
            losses.append(float(outcome.outputs["loss"]))
            if not math.isfinite(losses[-1]):
                break
            if time.monotonic() > deadline and len(losses) < steps:
                return Check(None, reason=f"it took {len(losses)} of the {steps} steps")
        sides = State(reference.step.weights()), State(trained.live_state().weights)
        trained.close()
        measured = reference.executable(rounding)
        before, after = (measure_loss(measured, source, batches, side, stays_random=False) for side in sides)
        return loss_decreased(before, after, losses)

    exact = train()
    if exact.passed is None:
        return Cause(f"Eager PyTorch is too slow here to try these settings: {exact.reason}")
    if not exact.passed:
        return Cause(f"Eager PyTorch does not learn with these settings either ({exact.reason}), so change them first")
    learns = f"Eager PyTorch does learn with these settings ({exact.reason})"
    for rounded in map(train, roundings(number_format)):
        if rounded.passed is False or _could_hide_the_fall(exact, rounded):
            return Cause(f"{learns}, but rounding to {number_format.name} can hide that fall, so change them first")
        if time.monotonic() > deadline:
            break
    return Cause(f"{learns}, so suspect the device", is_device=True)


def _could_hide_the_fall(exact: Check, rounded: Check) -> bool:
    """A correct device may stray further than a rerun does, by the same multiple as in the other checks."""
    if exact.value is None or rounded.value is None:
        return False
    return NOISE_MULTIPLES.l2 * abs(rounded.value - exact.value) >= exact.value


def accuracy(top1: float, minimum: float) -> Check:
    return Check(top1 > minimum, top1, minimum, f"top-1 accuracy is {top1:.2%}; it must be above {minimum:.2%}")
