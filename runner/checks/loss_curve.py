"""`loss_curve`: the device and the reference train independently, from the step's weights and with randomness off."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

import torch

from runner.checks.given import Given
from runner.checks.judging import Finding, Observed, Rules, Subject, compare, conclude
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.reference.rounding import Rounding, roundings

CURVE = Subject("curve", "loss")


@dataclass(frozen=True)
class Curves(Finding):
    losses: dict[str, list[float]] = field(default_factory=dict)  # of each side


def check(given: Given, source: BatchSource, steps: int, progress: Callable[[str, int, int], None]) -> Curves:
    def train(side: str, executable: Executable) -> list[float]:
        losses: list[float] = []
        for outcome in executable.run(source, steps, randomness=False):
            losses.append(float(outcome.outputs["loss"]))
            progress(f"Training {side} for comparison", len(losses), steps)
        return losses

    def train_reference(rounding: Rounding | None = None) -> list[float]:
        return train("eager PyTorch", given.reference.executable(rounding))

    with given.program.restoring_state(like=given.step):
        device = train("the device", given.program)
    reference, rules = train_reference(), Rules(given.rules.format)  # mode.tolerance is for single steps
    reruns = (_observe(train_reference(rounding)) for rounding in roundings(rules.format))
    finding = conclude(compare(_observe(device), _observe(reference), reruns, rules), rules)
    return Curves(finding.check, finding.comparisons, losses={"device": device, "reference": reference})


def _observe(losses: list[float]) -> Observed:
    return {CURVE: lambda: torch.tensor(losses, dtype=torch.float64)}
