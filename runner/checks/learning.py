"""The checks of a whole training run: `loss_curve`, `loss_decreased` and `accuracy`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
import time
from typing import Callable, Iterable, Sequence

import torch

from runner.checks.judging import Finding, Observed, Rules, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.devices.deterministic import without_randomness
from runner.devices.pytorch.executable import EagerExecutable
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.step import State, Step, Tensors

CURVE = Subject("curve", "loss")


def compare_curves(
    executable: Executable,
    reference: Reference,
    rules: Rules,
    source: BatchSource,
    steps: int,
    progress: Callable[[str, int, int], None],
) -> tuple[Finding, dict[str, list[float]]]:
    """Train the device and the reference independently, from the step's weights and with randomness off."""

    def collect(side: str, losses: Iterable[torch.Tensor]) -> list[float]:
        curve: list[float] = []
        for loss in losses:
            curve.append(float(loss))
            progress(f"Training {side} for comparison", len(curve), steps)
        return curve

    def train_reference(rounding: Rounding | None = None) -> list[float]:
        reference.write_state(reference.step.initial_state())
        batches, rate = enumerate(itertools.islice(source.open(), steps)), reference.step.schedule.rate
        return collect("eager PyTorch", (reference.run(batch, rate(n), rounding)["loss"] for n, batch in batches))

    with executable.restoring_state():
        outcomes = executable.run(source, steps, randomness=False)
        curves = {"device": collect("the device", (outcome.outputs["loss"] for outcome in outcomes))}
    curves["reference"] = train_reference()
    reruns = (_observe(train_reference(rounding)) for rounding in roundings(rules.format))
    return conclude(compare(_observe(curves["device"]), _observe(curves["reference"]), reruns, rules), rules), curves


def _observe(losses: list[float]) -> Observed:
    return {CURVE: lambda: torch.tensor(losses, dtype=torch.float64)}


SMALLEST_FALL = 1e-3  # of the loss: far above rounding, far below any learning
RANDOM_REPEATS = 16
STANDARD_ERRORS = 5


def measure_loss(
    executable: Executable, source: BatchSource, batches: int, weights: Tensors, *, stays_random: bool
) -> list[float]:
    """The mean loss over the first batches under `weights`, with nothing learned and randomness off.

    That is one exact number, unless the model stays random: then it is measured repeatedly.
    """
    losses = []
    with executable.restoring_state() as original:
        executable.write_state(State(weights, step=original.step))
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


IS_EAGER = "This device is eager PyTorch, so no compiler is at fault: change the settings"
LONGEST_EAGER_RUN_S = 300


def in_eager_pytorch(step: Step, start: State, source: BatchSource, steps: int, batches: int) -> str:
    """Whether the same training works without a compiler, as a sentence."""
    trained, losses, deadline = EagerExecutable(step.copy()), [], time.monotonic() + LONGEST_EAGER_RUN_S
    trained.write_state(start)
    for outcome in trained.run(dataclasses.replace(source, start=start.step), steps):
        losses.append(float(outcome.outputs["loss"]))
        if not math.isfinite(losses[-1]):
            break
        if time.monotonic() > deadline and len(losses) < steps:
            return f"Eager PyTorch is too slow here to try these settings: it took {len(losses)} of the {steps} steps"
    measured, sides = EagerExecutable(without_randomness(step)), (step.initial_state(), trained.live_state())
    before, after = (measure_loss(measured, source, batches, side.weights, stays_random=False) for side in sides)
    check = loss_decreased(before, after, losses)
    if check.passed:
        return f"Eager PyTorch does learn with these settings ({check.reason}), so suspect the device"
    return f"Eager PyTorch does not learn with these settings either ({check.reason}), so change them first"


def accuracy(top1: float, minimum: float) -> Check:
    return Check(top1 > minimum, top1, minimum, f"top-1 accuracy is {top1:.2%}; it must be above {minimum:.2%}")
