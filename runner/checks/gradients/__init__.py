"""`gradients`: each backward pass that was written by hand, against the slope of its own forward pass.

The reference runs that same code, so no comparison with a device could show it wrong. `calls` finds the calls of such
functions in a step, and `slopes` tests each by itself.
"""

from __future__ import annotations

from collections import Counter

from runner.checks.blame import name_wrong_layers
from runner.checks.given import Given
from runner.checks.gradients.calls import Call, find_calls
from runner.checks.gradients.slopes import compare_with_slopes
from runner.checks.judging import Comparison, Finding, conclude
from runner.checks.points import second_point
from runner.errors import describe, listing
from runner.protocol.result import Check
from runner.reference.arithmetic import computing

NONE_BY_HAND = "the model has no backward pass that was written by hand"
CALLS_OF_A_KIND = 2  # that are tested, unless one fails
ON_PURPOSE = (
    "If that is on purpose, as in a straight-through estimator, add mode.surrogates=[{}], "
    "or give an autograd.Function the attribute is_surrogate = True"
)


class _CannotRunAlone(Exception):
    """The function of this name needs more than its arguments, as a checkpoint may."""


def check(given: Given) -> Finding:
    reference = given.replacement or given.reference
    if given.replacement and not reference.is_random:  # the comparisons would not see it forget a mask
        return Finding.not_needed("the gradients are compared with those of the original")
    if not reference.traits.has_own_backward:
        return Finding.not_needed(NONE_BY_HAND)
    # Weights that are all ones, as those of a norm start, would hide a backward pass that forgets them.
    point = given.second or second_point(given.reference)
    step = point.applied_to(reference.copy())
    calls, unseen = find_calls(reference, step)
    surrogates = {*given.surrogates, *(call.name for call in calls if call.is_surrogate)}
    left_out = surrogates & {*unseen, *(call.name for call in calls)}
    if unseen - surrogates:
        return _not_judged(unseen - surrogates, "is defined anew in each call")
    if not (tested := [call for call in calls if call.name not in surrogates]):
        return (
            Finding.not_due(f"only surrogates: {listing(left_out)}") if left_out else Finding.not_needed(NONE_BY_HAND)
        )
    try:
        with computing(step, reference.place):
            found = _compare(tested, step.seed)
    except _CannotRunAlone as error:
        return _not_judged({str(error)}, f"does not run by itself ({describe(error.__cause__ or error)})")
    finding = name_wrong_layers(step, conclude([each for own in found.values() for each in own], given.rules))
    finding = finding.noting([f"left out as surrogates: {listing(left_out)}"] if left_out else [])
    if wrong := sorted(name for name, own in found.items() if not all(each.passed for each in own)):
        advice = ON_PURPOSE.format(_as_list(wrong))
        return finding.adding(f"The backward pass of {listing(wrong)} is not the slope of its forward pass. {advice}")
    if rough := {name for name, own in found.items() if not _is_judged(own)}:
        return _not_judged(rough, "has a forward pass that is too rough to show a slope")
    return finding if finding.check.passed else Finding(Check(True, reason="its slopes and gradients are all zero"))


def _compare(calls: list[Call], seed: int) -> dict[str, list[Comparison]]:
    """By the function's name."""
    found: dict[str, list[Comparison]] = {}
    counts: Counter[str] = Counter()
    for call in calls:
        own = found.setdefault(call.name, [])
        counts[call.kind] += 1
        if counts[call.kind] <= CALLS_OF_A_KIND or not all(each.passed for each in own):
            try:
                own += compare_with_slopes(call, seed)
            except Exception as error:
                raise _CannotRunAlone(call.name) from error
    return found


def _is_judged(comparisons: list[Comparison]) -> bool:
    return any(each.judged for each in comparisons) or not any(each.measured.distance for each in comparisons)


def _not_judged(names: set[str], why: str) -> Finding:
    return Finding.not_run(f"{listing(names)} {why}. {ON_PURPOSE.format(_as_list(sorted(names)))}")


def _as_list(names: list[str]) -> str:
    return ",".join(names)
