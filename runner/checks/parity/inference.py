"""`parity` and `top5` for inference, one batch at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from runner.checks.changes import with_missing
from runner.checks.given import Given
from runner.checks.greedy import run_once
from runner.checks.judging import Comparison, Finding, Observed, Subject, compare, conclude
from runner.checks.parity.training import compare_steps
from runner.checks.points import Point
from runner.checks.zero_init import zero_init_replacements
from runner.errors import listing
from runner.protocol.result import Check
from runner.reference import ReferenceState
from runner.reference.rounding import roundings
from runner.step import State, Tensors, snapshot
from runner.tasks.base import ScoredRow

TOP = 5
ON_ANOTHER_INPUT = " on another input"
ONLY_AT_THE_SECOND = "The job's own input was right, so the program may have kept a value from it"
LOGITS, CONTRAST = Subject("output", "logits"), Subject("contrast", "logits")


class Predicted(NamedTuple):
    """A batch that the program has run on."""

    batch: Tensors
    outputs: Tensors
    rows: Sequence[ScoredRow] | None = None  # of a classifier's `logits`, without those that are padding


@dataclass(frozen=True)
class Ranked(Finding):
    misranked: Sequence[str] = ()  # the inputs whose top-5 differs from the reference's

    @property
    def top5(self) -> Check:
        if self.misranked:
            reason = f"the top-5 differs from the reference's for {len(self.misranked)}, first {self.misranked[0]}"
            return Check(False, len(self.misranked), 0, reason)
        if self.check.passed is None:
            return dataclasses.replace(self.check, notes=[])
        return Check(True, 0, 0, "inputs whose top-5 differs from the reference's")


def check(
    given: Given,
    predicted: Iterable[Predicted] | None = None,
    show: Callable[[Predicted, Tensors], None] | None = None,
) -> Ranked:
    """Compares the batches of `predicted` or else the sample, and then the second point.

    `show` gets each of those batches with the reference's outputs.
    """
    if predicted is None:
        predicted = [_predict(given, given.step.sample)]
    comparisons: list[Comparison] = []
    misranked: list[str] = []
    state, failed_step = ReferenceState({}), None
    second = given.second  # None once a batch of the data has served as it
    for number, each in enumerate(predicted, start=1):
        found, expected, state = compare_batch(given, state, each, f" in batch {number}", is_first=number == 1)
        comparisons += found
        if second and all(x.equal(each.batch[key]) for key, x in second.batch.items()):
            second = None
        if not (failed_step or all(comparison.passed for comparison in found)):
            failed_step = dataclasses.replace(given.step, sample=each.batch)
        if each.rows is not None:
            limit = next(comparison.limits.l2 for comparison in found if comparison.subject == LOGITS)
            agreed = _ranked_alike(each.outputs["logits"], expected["logits"], limit)
            misranked += [name for row, name, _ in each.rows if not agreed[row]]
        if show:
            show(each, expected)
    if second and not failed_step:
        found, _, state = compare_batch(given, state, _predict(given, second.batch), ON_ANOTHER_INPUT)
        comparisons += found
    comparisons += _compare_buffers(given, state)
    finding = Ranked(_conclusion(comparisons, given), comparisons, failed_step, misranked)
    if any(not each.passed and each.when == ON_ANOTHER_INPUT for each in comparisons):
        finding = finding.adding(ONLY_AT_THE_SECOND)
    finding = finding.noting(given.second.notes if given.second else ())
    if near_zero := [name for name in zero_init_replacements(given.step) if not name.endswith("bias")]:
        return finding.noting([f"weights that are next to zero hide what feeds them: {listing(near_zero)}"])
    return finding


def _predict(given: Given, batch: Tensors) -> Predicted:
    return Predicted(batch, run_once(given.program, batch)[0])


def compare_batch(
    given: Given, before: ReferenceState, predicted: Predicted, when: str, *, is_first: bool = False
) -> tuple[list[Comparison], Tensors, ReferenceState]:
    """Also returns the reference's outputs, on the host, and its new state."""
    reference, batch = given.reference, predicted.batch
    expected, after = reference.run(before, batch)
    # Logits that hardly depend on the input would match with two samples swapped.
    contrasted = predicted.rows is not None and any((x != x[0]).any() for x in batch.values())

    def observe(outputs: Tensors) -> Observed:
        observed: Observed = {Subject("output", key): x.detach for key, x in outputs.items()}
        if contrasted and "logits" in outputs:
            observed[CONTRAST] = functools.partial(_contrast, outputs["logits"].to(reference.place))
        return observed

    comparisons = compare(
        observe(with_missing(predicted.outputs, expected)),
        observe(expected),
        (observe(reference.run(before, batch, rounding=each).outputs) for each in roundings(given.rules.format)),
        given.rules,
        always_rerun=given.rules.format.is_narrow and is_first,
        when=when,
    )
    return comparisons, snapshot(expected), after


def _contrast(logits: Tensor) -> Tensor:
    logits = logits.double().nan_to_num(neginf=0.0)
    return logits - logits.mean(0)


def _compare_buffers(given: Given, reached: ReferenceState) -> list[Comparison]:
    """After the last batch. If either side has changed a buffer, both restart and two steps are compared."""
    initial, program = given.step.buffers(), given.program
    if not initial:
        return []
    read = program.live_state().weights
    sides = (read, reached.weights)
    if all(torch.equal(side[name].cpu(), x) for side in sides for name, x in initial.items() if name in side):
        return []
    with program.restoring_state(like=given.step):
        program.write_state(State(snapshot({name: x for name, x in initial.items() if name in read})))
        found = compare_steps(given, ReferenceState(initial, module=reached.module), [Point(given.step.sample)] * 2)
    return [each for each in found if each.subject.kind == "buffer"]


def _conclusion(comparisons: Sequence[Comparison], given: Given) -> Check:
    check = conclude(comparisons, given.rules).check
    contrasts = [each.measured.size for each in comparisons if each.subject == CONTRAST]
    if check.passed and contrasts and not any(contrasts):
        return Check.not_run("the reference's logits do not depend on the input, so a match would show nothing")
    return check


def _ranked_alike(actual: Tensor, expected: Tensor, limit: float) -> list[bool]:
    """For each row, whether every rank holds the reference's class, or one that the reference puts as high."""
    count = min(TOP, expected.shape[1])
    near_tie = (limit if math.isfinite(limit) else 0.0) * expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    chosen, best = expected.gather(1, actual.topk(count).indices), expected.topk(count).values
    return (((chosen == best) | ((chosen - best).abs() <= near_tie)).all(1) & ~actual.isnan().any(1)).tolist()
