"""Judging a candidate on one input, and on all the hard ones."""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Collection, Iterable

import torch
from torch import Tensor

from runner.checks.changes import MISSING
from runner.checks.judging import (
    NOISE_MULTIPLES,
    Comparison,
    Finding,
    Judge,
    Observed,
    Resolution,
    Rules,
    Slack,
    Subject,
    conclude,
)
from runner.checks.pair.original import Original
from runner.checks.pair.sides import Case, Incoming, Results, Run
from runner.errors import InvalidInput, describe, listing, raising
from runner.measuring import Measurement, is_finite, measure, norm
from runner.protocol.result import Check
from runner.reference.unspecified import OtherChoices

log = logging.getLogger(__name__)

LEFT_OPEN = "PyTorch leaves open"
ILL_CONDITIONED = 0.25  # a limit
SAME = 0.05  # the most by which another order of its sums moves the reference, even in 16 bits
CANCELLED = 2.0**-19  # of a tensor on the sample. A kernel may find a small result as the difference of such terms


class _Skipped(Exception):
    """Why an input shows nothing."""


class _CandidateRaises(Exception):
    """Any other error is not the candidate's."""


@dataclass
class PairJudge:
    original: Original
    candidate: Run
    keys: Collection[str]  # of the outputs to compare
    rules: Rules
    drawn: Incoming

    def on_sample(self, sample: Case) -> Finding:
        with raising(InvalidInput, "the reference fails on the sample"):
            self._ordinary = self.original.exact.results(sample, self.keys, self.drawn)
        real = {subject: x for subject, x in self._ordinary.items() if x.is_floating_point() and x.numel()}
        self._cancelled = {subject: _cancelled(x) for subject, x in real.items()}
        try:
            actual = self.candidate(sample, self.keys, self.drawn)
        except Exception as error:
            log.info("The candidate fails", exc_info=True)
            return Finding(Check(False, reason=f"the candidate raises {describe(error)}"))
        found = self._compare(sample, actual, self._ordinary)
        if any(map(_is_ill_conditioned, found)):
            as_given = self.original.as_given.results(sample, self.keys, self.drawn)
            found = [_capped(each, measure(as_given[each.subject], self._ordinary[each.subject])) for each in found]
        finding = self._concluded(found)
        if cause := self._left_open(sample, found, self._ordinary):
            reason = f"{finding.check.reason}. That may be no fault, since {cause}. Use a sample without that"
            return Finding(dataclasses.replace(finding.check, reason=reason), found)
        return finding

    def on_hard_inputs(self, cases: Iterable[Case]) -> Finding:
        """After `on_sample`."""
        comparisons: list[Comparison] = []
        notes, failed, raised = [], [], None
        for case in cases:
            try:
                found = self._on_hard_input(case)
            except _Skipped as reason:
                notes.append(f"skipped {case.title}: {reason}")
                continue
            except _CandidateRaises as error:
                log.info("The candidate fails", exc_info=True)
                raised = raised or f"the candidate raises{case.when}: {error}"
                failed.append(case.title)
                continue
            if noisy := [each.subject for each in found if _is_ill_conditioned(each)]:
                what = case.title if len(noisy) == len(found) else f"{listing(noisy, shown=3)}{case.when}"
                notes.append(f"skipped {what}: the reference is ill-conditioned there")
            comparisons += (found := [each for each in found if each.subject not in noisy])
            failed += [] if all(each.passed for each in found) else [case.title]
        finding = self._concluded(comparisons)
        if raised and finding.check.passed is not False:
            finding = Finding(Check(False, reason=raised), comparisons)
        if len(failed) > 1:
            notes.insert(0, f"it fails on {'; '.join(failed)}")
        if finding.check.passed is None:
            finding = Finding.not_due("no hard input could be judged")
        return finding.noting(notes)

    def _on_hard_input(self, case: Case) -> list[Comparison]:
        try:
            expected = self.original.exact.results(case, self.keys, self.drawn)
        except Exception as error:
            raise _Skipped(f"the reference raises {describe(error)}") from error
        self._require_finite(expected)
        try:
            actual = self.candidate(case, self.keys, self.drawn)
        except Exception as error:
            if case.layout:  # to refuse it is no wrong result
                raise _Skipped(f"the candidate refuses them with {describe(error)}") from error
            raise _CandidateRaises(describe(error)) from error
        found = self._compare(case, actual, expected)
        if not all(each.passed for each in found):
            self._require_finite(self.original.as_given.results(case, self.keys, self.drawn))
            if case.layout and any(measure(expected[each], x).error > SAME for each, x in self._ordinary.items()):
                raise _Skipped("the reference's own results depend on the strides")
            if cause := self._left_open(case, found, expected):
                raise _Skipped(cause)
        return found

    def _left_open(self, case: Case, found: list[Comparison], expected: Results) -> str | None:
        """Says why, if another correct reference would fail on each tensor on which the candidate does."""
        if not (failures := [each for each in found if not each.passed]):
            return None
        try:
            other = self.original.choosing(choices := OtherChoices()).results(case, self.keys, self.drawn)
        except Exception:
            log.info("The reference fails with other choices", exc_info=True)
            return None
        moved = (measure(other[each.subject], expected[each.subject]).distance > each.allowed for each in failures)
        return f"{LEFT_OPEN} {' and '.join(sorted(choices.made))}" if choices.made and all(moved) else None

    def _require_finite(self, results: Results) -> None:
        if not all(_is_as_finite(results.get(subject, x), x) for subject, x in self._ordinary.items()):
            raise _Skipped("the reference is not finite there")

    def _compare(self, case: Case, actual: Results, expected: Results) -> list[Comparison]:
        def slack(subject: Subject) -> Slack:
            return self._cancelled.get(subject, Slack()) if case.title else Slack()

        sides = _observed({**dict.fromkeys(expected, MISSING), **actual}), _observed(expected)
        reruns = (
            _observed(each.results(case, self.keys, self.drawn)) for each in self.original.reruns(self.rules.format)
        )
        always_rerun = self.rules.format.is_narrow and not case.title
        found = Judge(*sides, self.rules, slack=slack, when=case.when).settle(reruns, always_rerun=always_rerun)
        return [self._of_integers(each, case, actual, expected) for each in found]

    def _of_integers(self, comparison: Comparison, case: Case, actual: Results, expected: Results) -> Comparison:
        """An index or a code may differ only where rounding changes it too. How far it moves then says nothing."""
        subject, measured = comparison.subject, comparison.measured
        if not (measured.of_integers and measured.distance > 0):
            return comparison
        exact, reruns = expected[subject], list(self.original.reruns(self.rules.format))
        flips = torch.stack([each.results(case, self.keys, self.drawn)[subject] != exact for each in reruns]).sum(0)
        unexplained = (actual[subject].to(exact.device) != exact) & (flips == 0)
        # As many as one rerun flips alone, a further one would flip anew.
        by_chance = NOISE_MULTIPLES.l2 * float((flips == 1).sum()) / len(reruns)
        is_right = int(unexplained.sum()) <= by_chance + 3 * math.sqrt(by_chance)
        shown = measure(actual[subject].to(exact.device).where(unexplained, exact), exact)
        return Comparison(subject, shown, shown.distance if is_right else 0.0, when=case.when)

    def _concluded(self, comparisons: list[Comparison]) -> Finding:
        """A wrong output explains wrong gradients, so it is named first."""
        finding = conclude(comparisons, self.rules)
        failures = [each for each in comparisons if not each.passed]
        if first := [each for each in failures if each.when == failures[0].when]:
            named = [each for each in first if each.subject.phase == "forward"] or first
            check = conclude(named[:1], self.rules).check
            others = [each.subject for each in first if each is not named[0]]
            reason = f"{check.reason}; also wrong: {listing(others, shown=3)}" if others else check.reason
            check = dataclasses.replace(finding.check, value=check.value, limit=check.limit, reason=reason)
            return Finding(check, comparisons)
        return finding


def _observed(results: Results) -> Observed:
    return {subject: x.detach for subject, x in results.items()}


def _cancelled(ordinary: Tensor) -> Slack:
    size = CANCELLED * norm(ordinary)
    return Slack(Resolution(size, 4 * size / math.sqrt(ordinary.numel())))


def _capped(comparison: Comparison, of_original: Measurement) -> Comparison:
    """If the original is accurate as it is, the reruns have rounded something that no kernel may round."""
    if not (_is_ill_conditioned(comparison) and NOISE_MULTIPLES.l2 * of_original.error < ILL_CONDITIONED):
        return comparison
    return Comparison(comparison.subject, comparison.measured, ILL_CONDITIONED * comparison.measured.size)


def _is_as_finite(x: Tensor, ordinary: Tensor) -> bool:
    """An infinity that the sample gives too is a mask."""
    if not x.is_floating_point() or is_finite(x):
        return True
    return not x.isnan().any() and x.isinf().equal(ordinary.isinf().to(x.device))


def _is_ill_conditioned(comparison: Comparison) -> bool:
    """A NaN is wrong all the same, and a tensor of zeros on both sides is right."""
    if comparison.measured.of_integers or math.isnan(comparison.measured.distance) or not comparison.measured.distance:
        return False
    return not comparison.judged or comparison.limits.l2 > ILL_CONDITIONED
