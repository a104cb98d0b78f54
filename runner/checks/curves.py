"""`loss_curve`: the device and the reference train side by side, for faults that two steps do not show."""

from __future__ import annotations

import itertools
from typing import Callable, Iterable

import torch

from runner.checks.judging import Finding, Observed, Rules, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.data import BatchSource
from runner.devices.base import Executable

CURVE = Subject("curve", "loss")


def compare_curves(
    executable: Executable,
    reference: Reference,
    rules: Rules,
    source: BatchSource,
    steps: int,
    progress: Callable[[str, int, int], None],
) -> tuple[Finding, dict[str, list[float]]]:
    """Both start from the step's weights, with randomness off. Neither is ever set to the other's state."""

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
