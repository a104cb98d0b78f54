"""Judging the tensors that one program with taps has returned, against the reference's replay of it."""

from __future__ import annotations

import dataclasses
import itertools
from contextlib import nullcontext
from typing import Any, Collection, ContextManager, Iterable, NamedTuple, Protocol

from torch import Tensor

from runner.checks.changes import magnitude
from runner.checks.judging import Comparison, Judge, Observed, Resolution, Rules, Slack, Subject, aligned_share
from runner.checks.layers.branches import Branches, GrownBranches, branch_of
from runner.checks.layers.hooks import TapId
from runner.checks.layers.naming import Source
from runner.checks.layers.program import Tapped
from runner.checks.layers.taps import Key
from runner.reference.rounding import RERUNS, Float64, roundings
from runner.step import Step

# A layer's own sums are long, so their rounding is imitated more coarsely than float32's. The floor is wider still.
FINEST_BITS = 15


class Compared(NamedTuple):
    source: Source
    comparison: Comparison


class Replayed(Protocol):
    """A Replay, or those of several ranks."""

    @property
    def chosen_scores(self) -> dict[Key, Tensor]: ...

    def run(self, arithmetic: ContextManager[Any], until: Collection[TapId] = ()) -> Tapped: ...


class PartJudge:
    def __init__(self, step: Step, sources: Iterable[Source], rules: Rules) -> None:
        """`step` is the reference's, with the weights that both sides started from."""
        self._step, self._rules, self._weights = step, rules, step.weights()
        self._tapped = list(sources)
        self._sources = {name: each for each in self._tapped for name in (each.subject, branch_of(each.subject))}

    def compare(self, replay: Replayed, device: Tapped, when: str, *, in_float32: bool) -> list[Compared]:
        """`when` labels a program that may fuse. `in_float32`: the device is so coarse that it needs no float64."""
        rules = self._rules
        if not (rules.format.is_narrow or rules.shares_kernels or rules.has_failed):
            # float64 takes four times as long. It is needed to accuse a device, and to see a fault that torch has too.
            found = self._compare(replay, device, when, nullcontext(), reruns=1)
            if all(each.comparison.passed for each in found):
                return found
        return self._compare(replay, device, when, nullcontext() if in_float32 else Float64(), in_float32=in_float32)

    def _compare(
        self,
        replay: Replayed,
        device: Tapped,
        when: str,
        arithmetic: ContextManager[Any],
        *,
        reruns: int = RERUNS,
        in_float32: bool = False,
    ) -> list[Compared]:
        expected = self._replayed(replay, arithmetic, (source.subject for source in self._tapped))
        actual = self._observe(Tapped({**device.values, **replay.chosen_scores}, device.gradients))
        branches = Branches(expected, self._rules.floors("layer").l2)
        if when and in_float32:
            branches.find(self._observe(replay.run(GrownBranches("forward"))), "forward")
            if self._step.training:
                branches.find(self._observe(replay.run(GrownBranches("backward"))), "backward")
        judge = Judge(branches.added_to(actual), branches.added_to(expected), self._rules, slack=self._slack, when=when)
        imitated = dataclasses.replace(self._rules.format, bits=min(self._rules.format.bits, FINEST_BITS))
        # Rerun 0 is skipped: the device's tensors are already rounded to its grid, so it would measure no noise.
        chosen = itertools.islice(roundings(imitated, first=1), reruns)
        noisy = (branches.added_to(self._replayed(replay, each, judge.pending)) for each in chosen)
        comparisons = judge.settle(noisy, always_rerun=self._rules.format.is_narrow, locating=True)
        return [Compared(self._sources[each.subject], each) for each in comparisons if _counts(each, expected)]

    def _replayed(self, replay: Replayed, arithmetic: ContextManager[Any], wanted: Iterable[Subject]) -> Observed:
        """Only as far as the last of those tensors, unless one is a gradient or a buffer."""
        sources = [self._sources[subject] for subject in wanted]
        taps = [each.key for each in sources if isinstance(each.key, TapId) and not each.is_gradient]
        return self._observe(replay.run(arithmetic, until=taps if len(taps) == len(sources) else ()))

    def _observe(self, side: Tapped) -> Observed:
        observed: Observed = {}
        for source in self._tapped:
            if (x := (side.gradients if source.is_gradient else side.values).get(source.key)) is None:
                continue
            if isinstance(source.key, str) and not source.is_gradient:
                x = _change(self._weights[source.key], x)
            observed[source.subject] = x.detach
        return observed

    def _slack(self, subject: Subject) -> Slack:
        """A buffer is compared by its change, and a weight's gradient is read from its update."""
        source = self._sources[subject]
        if not isinstance(source.key, str):
            return Slack()
        divisor = self._step.schedule.peak if source.is_gradient else 1.0
        return Slack(Resolution.of(magnitude(source.key, self._weights), divisor))


def _change(before: Tensor, after: Tensor) -> Tensor:
    """Of a buffer. A running mean itself would be mostly its old value."""
    return after - before.to(after) if after.is_floating_point() and after.shape == before.shape else after


def _counts(comparison: Comparison, expected: Observed) -> bool:
    if comparison.subject.kind == "branch":  # which repeats a tensor, and so is listed only if it shows a fault
        errors = comparison.errors
        is_chance = errors.scale <= aligned_share(comparison.measured.shape) * errors.l2
        return comparison.judged and comparison.severities.scale > 1 and not is_chance
    # Only the layer that first makes a NaN is at fault. The others are given one.
    return comparison.passed or not expected[comparison.subject]().isnan().any()
