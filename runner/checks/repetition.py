"""The same step twice: `repeatable` on one executable, and `reload` on one that went through a file."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Iterator

import torch

from runner.checks.judging import Finding, Observed, Rules, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.step_parity import RATES, StepView
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.formats import Format
from runner.host.memory import page_out
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.step import State, Step, Tensors, lacks_optimizer_state


@dataclass(frozen=True)
class StepResult:
    outputs: Tensors
    after: State


def take_step(executable: Executable, step: Step, before: State, *, randomness: bool = False) -> StepResult:
    """Take one step on the sample. `before` must be the executable's current state, and is restored afterwards."""
    schedule = Schedule(_rate(step, before))
    source = BatchSource.repeating(step.sample)
    *_, outcome = executable.run(source, step.device_iterations, schedule=schedule, randomness=randomness)
    after = executable.read_state() if step.training else State({})
    executable.write_state(before)
    return StepResult(outcome.outputs, after)


def repeatable(
    executable: Executable, step: Step, reference: Reference | None, rules: Rules
) -> tuple[Finding, Tensors]:
    """Also returns the step's outputs."""
    before = executable.read_state()
    first, second = (take_step(executable, step, before) for _ in range(2))
    return agreement(step, before, first, second, rules, reference), first.outputs


def agreement(
    step: Step, before: State, first: StepResult, second: StepResult, rules: Rules, reference: Reference | None = None
) -> Finding:
    """Compare two steps within parity's limits, since a parallel device may sum in another order each time."""
    ones, others = ({**taken.outputs, **taken.after.weights, **taken.after.slots} for taken in (first, second))
    if ones.keys() != others.keys():
        return Finding(Check(False, reason=f"only one of the two has {min(ones.keys() ^ others.keys())}"))
    if all(_same_bits(tensor, others[name]) for name, tensor in ones.items()):
        return Finding(Check(True, 0.0, reason="the same, bit for bit", largest_error=0.0))
    view, number_format, notes = StepView(step, before, first.after), rules.format, []
    rules = dataclasses.replace(rules, tolerance=None)
    actual, expected = (view.observe(taken.outputs, taken.after) for taken in (second, first))
    if not reference and number_format.is_narrow and step.training:
        expected = {subject: x for subject, x in expected.items() if subject.kind in ("output", "buffer")}
        notes = [f"gradients are left out: their noise in {number_format.name} is not known without the model's code"]
    reruns = _with_noise(expected, view, before, reference, number_format) if reference else None
    return conclude(compare(actual, expected, reruns, rules, resolutions=view.resolutions), rules).noting(notes)


def _with_noise(
    device: Observed, view: StepView, before: State, reference: Reference, number_format: Format
) -> Iterator[Observed]:
    """The device's tensors, each moved as far as rounding moves the reference's. So no fault counts as noise."""

    def run(rounding: Rounding | None) -> dict[Subject, torch.Tensor]:
        reference.write_state(reference.step.initial_state())
        reference.write_state(before)
        outputs = reference.run(reference.step.sample, _rate(reference.step, before), rounding)
        seen = view.observe(outputs, reference.live_state())
        return {subject: seen[subject]() for subject in seen.keys() & device.keys()}

    exact = {subject: x for subject, x in run(None).items() if x.is_floating_point()}
    for rounded in map(run, roundings(number_format)):
        yield {subject: (device[subject]() + (rounded[subject] - x)).detach for subject, x in exact.items()}


def _rate(step: Step, before: State) -> float:
    """Zero if the optimizer's state cannot be restored, because the second step would then differ from the first."""
    return RATES[step.optimizer.name] if step.optimizer and not lacks_optimizer_state(before, step) else 0.0


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    page_out()
    return torch.equal(one, other) or (one.shape == other.shape and bool(one.isclose(other, 0, 0, True).all()))
