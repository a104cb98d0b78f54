"""`end_of_run`: the job's program is still right after it has run. Each function is the check for one mode."""

from __future__ import annotations

import dataclasses
from typing import Callable

from runner.checks.changes import with_missing
from runner.checks.given import Given
from runner.checks.greedy import Run
from runner.checks.judging import Finding, Observed, Subject, compare, conclude
from runner.checks.parity import generation
from runner.checks.parity.training import compare_step, rate_for
from runner.checks.repeatable import take_step
from runner.errors import listing
from runner.measuring import measure
from runner.protocol.result import Check
from runner.reference import ReferenceState
from runner.reference.rounding import roundings
from runner.step import State, Tensors, lacks_optimizer_state

WITHOUT_GRADIENTS = "only the outputs were compared, since the device cannot read back its optimizer's state"


class TimedOutputs:
    """Of steps on the sample. It keeps those of the first, and of the one that lies farthest from it."""

    def __init__(self) -> None:
        self.kept: dict[int, Tensors] = {}  # by the step's number
        self._count, self._farthest = 0, 0.0

    def add(self, outputs: Tensors) -> None:
        self._count += 1
        first = self.kept.setdefault(1, outputs)
        if not (distance := _distance(outputs, first)) <= self._farthest:
            self.kept = {1: first, self._count: outputs}
            self._farthest = distance if distance >= 0 else float("inf")


def late_step(given: Given, read_saved: Callable[[], State] | None = None) -> Finding:
    """One more step from the device's own state, which is then put back. Nothing is written before that step.

    It takes the second input, because on a batch that the model has learned the gradients are mostly noise.
    `read_saved` maps that state from a file, if there is one. That spares all copies of it.
    """
    step, program, executable = given.step, given.program, given.executable
    assert executable
    live = executable.live_state()
    if unread := step.weights().keys() - live.weights.keys():
        return Finding.not_due(f"the device cannot read back {listing(unread)}, so no other step can start from them")
    if program is not executable:
        program.write_state(live)
    is_hidden = lacks_optimizer_state(live, step)
    del live
    state = read_saved() if read_saved else program.live_state().copy(like=step)
    before = ReferenceState(state.weights, state.slots, state.step, is_spare=bool(read_saved))
    batch = given.second.batch if given.second else step.sample
    found, _ = compare_step(given, before, batch, 0 if is_hidden else _late_rate(given))
    program.write_state(read_saved() if read_saved else state)
    if any(each.measured.expects_nan for each in found):
        return Finding.not_due("from the last weights, eager PyTorch itself gives a NaN on the second input")
    return conclude(found, given.rules).noting([WITHOUT_GRADIENTS] if is_hidden else [])


def _late_rate(given: Given) -> float:
    """A compiled update has one program for its own rate and one for all others. This chooses that of the run."""
    spec = given.step.optimizer
    if not (spec and given.program.update_site == "compiled"):
        return rate_for(given.step)
    return spec.lr / 2 if spec.is_scheduled else spec.lr


def timed_steps(given: Given, timed: TimedOutputs) -> Finding:
    """In inference. Steps that draw random numbers or change a buffer have no known outputs, so it takes one more."""
    reference, sample, traits = given.reference, given.step.sample, given.reference.traits
    if traits.is_random or traits.changes_buffers:
        for number, outputs in timed.kept.items():
            if with_nan := [key for key, x in outputs.items() if x.isnan().any()]:
                return Finding(Check(False, reason=f"NaN in {listing(with_nan)} in timed step {number}"))
        return late_step(given)

    def observe(outputs: Tensors) -> Observed:
        return {Subject("output", key): x.to(reference.place).detach for key, x in outputs.items()}

    comparisons = []
    for number, outputs in timed.kept.items():
        reruns = (reference.run(ReferenceState({}), sample, rounding=each) for each in roundings(given.rules.format))
        sides = observe(with_missing(outputs, traits.outputs)), observe(traits.outputs)
        noisy = (observe(each.outputs) for each in reruns)
        comparisons += compare(*sides, noisy, given.rules, when=f" in timed step {number}")
    return conclude(comparisons, given.rules)


def timed_generation(decode: Given, prefill: Given, compared: Run, timed: Run) -> Finding:
    """`compared` is the run on the same prompts that parity has passed."""
    if prefill.program is not prefill.executable or decode.program is not decode.executable:
        return Finding.not_due("the timed steps draw random numbers")
    if all(one.equal(other) for one, other in zip(compared.logits, timed.logits)):
        return Finding(Check(True, 0.0, reason="the same as in parity, bit for bit", largest_error=0.0))
    return dataclasses.replace(generation.check(decode, prefill, [(timed, " (timed run)")]), failed_step=None)


def first_outputs(given: Given) -> Tensors | None:
    """Those of the first step of the job's own program, with its randomness on. None if they do not repeat."""
    one, other = _from_the_start(given), _from_the_start(given)
    return one if _distance(other, one) == 0 else None


def first_step_again(given: Given, first: Tensors) -> Finding:
    """For a program that the reference cannot follow. After the run it must still give its `first_outputs`."""
    sides = with_missing(_from_the_start(given), first), first
    actual, expected = ({Subject("output", key): x.detach for key, x in side.items()} for side in sides)
    return conclude(compare(actual, expected, (), given.rules, when=" in step 1, repeated after the run,"), given.rules)


def _from_the_start(given: Given) -> Tensors:
    step, executable = given.step, given.executable
    assert executable
    with executable.restoring_state(like=step):
        executable.write_state(start := step.initial_state())
        return take_step(executable, step, start, randomness=True).outputs


def _distance(outputs: Tensors, first: Tensors) -> float:
    """NaN if either holds one."""
    pairs = [(with_missing(outputs, first)[key], x) for key, x in first.items()]
    return sum(measure(one, other).error for one, other in pairs if not one.equal(other))
