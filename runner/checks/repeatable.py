"""The same step twice: `repeatable` on one executable, and `reload` on one that went through a file."""

from __future__ import annotations

import dataclasses
import functools
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple

from torch import Tensor

from runner.checks.changes import RATES, StepView, recording_gradients, with_gradients
from runner.checks.given import Given
from runner.checks.judging import Finding, Judge, Observed, Rules, Subject, conclude
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.devices.pytorch.places import HOST
from runner.formats import Format
from runner.measuring import same_bits
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.reference import Reference, ReferenceState
from runner.reference.rounding import roundings
from runner.step import State, Step, Tensors, lacks_optimizer_state


class StepResult(NamedTuple):
    outputs: Tensors
    after: State


@dataclass(frozen=True)
class Repeated(Finding):
    outputs: Tensors = field(default_factory=dict)  # of the last of the step's device iterations


def check(given: Given) -> Repeated:
    step, program = given.step, given.program
    with program.restoring_state(like=step) as before:
        first = take_step(program, step, before)
        first = StepResult(first.outputs, first.after.copy(like=step))
        program.write_state(before)
        second = take_step(program, step, before)
        finding = agreement(step, before, first, second, given.rules, given.reference if step.has_code else None)
    return Repeated(finding.check, finding.comparisons, outputs=first.outputs)


def take_step(executable: Executable, step: Step, before: State, *, randomness: bool = False) -> StepResult:
    """One step on the sample. `before` is the executable's current state, and the result has its live state."""
    schedule, source = Schedule(_rate(step, before)), BatchSource.repeating(step.sample)
    with recording_gradients(executable, step) as gradients:
        *_, outcome = executable.run(source, step.device_iterations, schedule=schedule, randomness=randomness)
    after = with_gradients(executable.live_state(), gradients) if step.training else State({})
    return StepResult(outcome.outputs, after)


def agreement(
    step: Step, before: State, first: StepResult, second: StepResult, rules: Rules, reference: Reference | None = None
) -> Finding:
    """Compare two steps within parity's limits, since a parallel device may sum in another order each time."""
    ones, others = _all_tensors(first), _all_tensors(second)
    if ones.keys() != others.keys():
        return Finding(Check(False, reason=f"only one of the two has {min(ones.keys() ^ others.keys())}"))
    if all(same_bits(tensor, others[name].cpu()) for name, tensor in ones.items()):
        return Finding(Check(True, 0.0, reason="the same, bit for bit", largest_error=0.0))
    view, notes = StepView(step, before, first.after, reference.place if reference else HOST), []
    rules = dataclasses.replace(rules, tolerance=None)
    actual, expected = view.observe(*second), view.observe(*first)
    if not reference and rules.format.is_narrow and step.training:
        expected = {subject: x for subject, x in expected.items() if subject.kind in ("output", "buffer")}
        notes = [f"gradients are left out: their noise in {rules.format.name} is not known without the model's code"]
    judge = Judge(actual, expected, rules, slack=view.resolution, knows_noise=reference is not None)
    reruns = _with_noise(expected, view, before, reference, rules.format) if reference else ()
    return conclude(judge.settle(reruns), rules).noting(notes)


def _with_noise(
    device: Observed, view: StepView, before: State, reference: Reference, number_format: Format
) -> Iterator[Observed]:
    """The device's tensors, each moved as far as rounding moves the reference's. So no fault counts as noise."""
    step = reference.step
    run = functools.partial(reference.run, ReferenceState({}).following(before), step.sample, _rate(step, before))
    exact = view.observe(*run())

    def moved(subject: Subject, rounded: Observed) -> Tensor:
        x = device[subject]()
        return x + (rounded[subject]() - exact[subject]()) if x.is_floating_point() else x

    for rounding in roundings(number_format):
        rounded = view.observe(*run(rounding))
        yield {subject: functools.partial(moved, subject, rounded) for subject in device if subject in exact}


def _all_tensors(result: StepResult) -> ChainMap[str, Tensor]:
    groups: list[Any] = [result.after.slots, result.after.weights, result.outputs]
    return ChainMap(*groups)


def _rate(step: Step, before: State) -> float:
    """Zero if the optimizer's state cannot be restored, because the second step would then differ from the first."""
    return RATES[step.optimizer.name] if step.optimizer and not lacks_optimizer_state(before, step) else 0.0
