"""`parity` of whole steps: two on the device, each repeated by the reference from the device's state before it."""

from __future__ import annotations

import dataclasses

from runner.checks.changes import RATES, StepView, parameter_of, with_missing
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Judge, Observed, conclude
from runner.checks.zero_init import zero_init_replacements
from runner.data import BatchSource
from runner.errors import listing
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.reference import ReferenceState
from runner.reference.rounding import Rounding, roundings
from runner.step import GRADIENT_NORM, State

STEPS = 2  # dropped momentum shows only in the second


def check(given: Given) -> Finding:
    """Leaves the program as it found it, as far as its state can be written."""
    step, replacements = given.step, zero_init_replacements(given.step)
    with given.program.restoring_state(like=step) as original:
        given.program.write_state(State(replacements, step=original.step))
        finding = conclude(compare_steps(given, ReferenceState(replacements)), given.rules)
    unread = {*step.weights(), *step.slot_names()} - {*original.weights, *original.slots}
    if finding.check.passed and unread.issuperset(step.trainable()):
        finding = dataclasses.replace(finding, check=Check.not_run("the device cannot read back any parameter"))
    if unread:
        finding = finding.noting([f"the device cannot read back {listing(unread)}"])
    return finding.noting(["the device returns no output but the loss"]) if given.loss_only else finding


def compare_steps(given: Given, state: ReferenceState) -> list[Comparison]:
    """It stops after a step that fails, since the next would start from wrong state."""
    comparisons: list[Comparison] = []
    for _ in range(STEPS):
        if all(each.passed for each in comparisons):
            found, state = _compare_step(given, state.following(given.program.live_state().copy(like=given.step)))
            comparisons += found
    return comparisons


def _compare_step(given: Given, before: ReferenceState) -> tuple[list[Comparison], ReferenceState]:
    """Also returns the part of the reference's new state that the device cannot give."""
    step, program, reference = given.step, given.program, given.reference
    rate = RATES[step.optimizer.name] if step.optimizer else 0.0
    [outcome] = program.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(rate), randomness=False)
    after, expected = program.live_state(), reference.run(before, step.sample, rate)
    required = ["loss"] if given.loss_only and step.training else expected.outputs.keys() - {GRADIENT_NORM}
    view = StepView(step, before, expected.state, reference.place)
    judge = Judge(
        view.observe(with_missing(outcome.outputs, required), after),
        view.observe(*expected),
        given.rules,
        slack=view.resolution_and_momentum,
        when=f" in step {before.step + 1}",
    )

    def rerun(rounding: Rounding) -> Observed:
        wanted = set(map(parameter_of, judge.pending)) & step.trainable().keys()
        return view.observe(*reference.run(before, step.sample, rate, rounding, wanted))

    comparisons = judge.settle(map(rerun, roundings(given.rules.format)), always_rerun=given.rules.format.is_narrow)
    return comparisons, expected.state.without(after)
