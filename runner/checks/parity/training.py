"""`parity` of whole steps: two on the device, each repeated by the reference from the device's state before it.

The first is at the point for which the program was compiled, and the other at the second point.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Iterable

import torch

from runner.checks.changes import RATES, StepView, parameter_of, recording_gradients, with_gradients, with_missing
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Judge, Observed, conclude
from runner.checks.own_update import compare_update
from runner.checks.points import Point
from runner.checks.zero_init import zero_init_replacements
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import listing
from runner.protocol.optimizer import GRADIENT, Schedule
from runner.protocol.result import Check
from runner.reference import ReferenceState
from runner.reference.rounding import Rounding, roundings
from runner.step import GRADIENT_NORM, State, Step, Tensors, slot_name

OWN_UPDATES = 6  # in 16 bits, where one moves a weight by less than the noise
ONLY_AT_THE_SECOND = "Step 1 was right. This one has another input, other weights and the optimizer's earlier state"


def check(given: Given) -> Finding:
    """Leaves the program as it found it, as far as its state can be written."""
    step, second = given.step, given.second or Point(given.step.sample)
    first = Point(step.sample, zero_init_replacements(step))
    with given.program.restoring_state(like=step) as original:
        comparisons = compare_steps(given, ReferenceState({}), [first, second])
    finding = conclude(comparisons, given.rules).noting(second.notes)
    if any(not each.passed and each.when != comparisons[0].when for each in comparisons):
        finding = finding.adding(ONLY_AT_THE_SECOND)
    unread = _unread(step, original)
    if finding.check.passed and unread.issuperset(step.trainable()):
        finding = dataclasses.replace(finding, check=Check.not_run("the device cannot read back any parameter"))
    if unread:
        finding = finding.noting([f"the device cannot read back {listing(unread)}"])
    return finding.noting(["the device returns no output but the loss"]) if given.loss_only else finding


def compare_steps(given: Given, state: ReferenceState, points: Iterable[Point]) -> list[Comparison]:
    """It stops after a step that fails, since the next would start from wrong state."""
    comparisons: list[Comparison] = []
    for point in points:
        if all(each.passed for each in comparisons):
            found, state = compare_step(given, _move_to(point, given, state), point.batch, rate_for(given.step))
            comparisons += found
    return comparisons


def rate_for(step: Step) -> float:
    return RATES[step.optimizer.name] if step.optimizer else 0.0


def _move_to(point: Point, given: Given, state: ReferenceState) -> ReferenceState:
    """Gives the point's weights to the device, and returns the state that both sides then have."""
    program, step = given.program, given.step
    if point.weights:
        live = program.live_state()
        number, can_follow = live.step, not _unread(step, live)
        del live
        program.write_state(State(point.weights, step=number))
        if number and can_follow:
            _train_briefly(given)
    read = program.live_state().copy(like=step)
    unread = {name: point.weights[name] for name in point.weights if name not in read.weights}
    return dataclasses.replace(state, weights={**state.weights, **unread}).following(read)


def _train_briefly(given: Given) -> None:
    """A copy of a weight may follow each write, and yet miss the device's own updates. It stops before it diverges."""
    lowest = math.inf
    for _ in range(OWN_UPDATES if given.rules.format.is_narrow else 1):
        if not (loss := float(_take_step(given.program, given.step.sample, rate_for(given.step))["loss"])) < lowest:
            return
        lowest = loss


def _take_step(program: Executable, batch: Tensors, rate: float) -> Tensors:
    [outcome] = program.run(BatchSource.repeating(batch), 1, schedule=Schedule(rate), randomness=False)
    return outcome.outputs


def _unread(step: Step, read: State) -> set[str]:
    return {*step.weights(), *step.slot_names()} - {*read.weights, *read.slots}


def compare_step(
    given: Given, before: ReferenceState, batch: Tensors, rate: float
) -> tuple[list[Comparison], ReferenceState]:
    """`before` is the program's state. Also returns the part of the reference's new one that the device cannot give."""
    step, program, reference = given.step, given.program, given.reference
    with recording_gradients(program, step) as gradients:
        outputs = _take_step(program, batch, rate)
    after, expected = program.live_state(), reference.run(before, batch, rate)
    required = ["loss"] if given.loss_only and step.training else expected.outputs.keys() - {GRADIENT_NORM}
    view = StepView(step, before, expected.state, reference.place)
    judge = Judge(
        view.observe(with_missing(outputs, required), with_gradients(after, gradients)),
        view.observe(*expected),
        given.rules,
        slack=view.resolution_and_momentum,
        when=f" in step {before.step + 1}",
    )

    def rerun(rounding: Rounding) -> Observed:
        wanted = set(map(parameter_of, judge.pending)) & step.trainable().keys()
        return view.observe(*reference.run(before, batch, rate, rounding, wanted))

    comparisons = judge.settle(map(rerun, roundings(given.rules.format)), always_rerun=given.rules.format.is_narrow)
    unread = expected.state.without(after)
    if not (step.optimizer and step.optimizer.is_custom):
        return comparisons, unread
    if all(each.passed for each in comparisons):
        # The optimizer must skip the parameters to which eager PyTorch gives no gradient, and only those.
        reached = {name: p for name, p in step.trainable().items() if slot_name(name, GRADIENT) in expected.state.slots}
        gradients = {name: gradients[name] if name in gradients else torch.zeros_like(p) for name, p in reached.items()}
        comparisons += compare_update(given, before, after, gradients, rate, f" in step {before.step + 1}")
    return comparisons, dataclasses.replace(unread, slots={})
