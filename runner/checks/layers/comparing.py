"""Comparing the nodes of a cut at one point, in as many programs as that takes."""

from __future__ import annotations

import dataclasses
from contextlib import nullcontext
from typing import Iterable, NamedTuple

from torch import Tensor

from runner.checks.given import Given, ProgramFails
from runner.checks.gradients import read_steps, with_plain_sgd
from runner.checks.judging import Comparison, Judge, Observed, Resolution, Slack, Subject
from runner.checks.layers.naming import Source, subjects
from runner.checks.layers.parts import Part, Size, first_part, in_order
from runner.checks.layers.program import Tapped, TappedProgram
from runner.checks.layers.replay import Replay
from runner.checks.layers.taps import Key, Nodes, find_taps
from runner.checks.points import Point
from runner.checks.zero_init import zero_init_replacements
from runner.devices.deterministic import without_randomness
from runner.formats import HALF_TYPES
from runner.host.limits import total_bytes
from runner.reference import Reference
from runner.reference.rounding import Float64, roundings
from runner.step import Step

# A layer's own sums are long, so their rounding is imitated more coarsely than float32's. The floor is wider still.
FINEST_BITS = 15
BYTES_PER_ELEMENT = 64  # each tapped element needs about eight copies of four bytes, and may use half of the memory
SHRINKING = 4  # what a part's size is divided by if the device refuses it


class Compared(NamedTuple):
    source: Source
    comparison: Comparison


class Comparer:
    """Each program is compiled for the job's own sample and weights, as the real one is, and then run at the point."""

    def __init__(self, given: Given, point: Point) -> None:
        self._given, self._point = given, point
        self.step = _prepared(given.step, given)
        self._reference = Reference(self._at_the_point(_prepared(given.reference.step, given)), given.reference.place)
        self.nodes = find_taps(self._reference)
        self.most_parts = 1
        self._limit = Size(total_bytes() // BYTES_PER_ELEMENT)

    def compare(self, nodes: Nodes, keys: Iterable[Key], when: str = "") -> list[Compared]:
        """`nodes` are its own, or a cut of them."""
        pending, found, parts = in_order(nodes, keys), [], 0
        while pending:
            part = first_part(nodes, pending, self._limit)
            try:
                found += self._compare_part(nodes, part, when)
            except Exception as error:
                self._limit = Size(*(each / SHRINKING for each in Size.of(part.taps.values())))
                is_refused = isinstance(error, (ProgramFails, MemoryError)) or "memory" in str(error).lower()
                if not is_refused or first_part(nodes, pending, self._limit).taps == part.taps:
                    raise
            else:
                pending, parts = pending[len(part.judged) :], parts + 1
        self.most_parts = max(self.most_parts, parts)
        return found

    def _at_the_point(self, step: Step) -> Step:
        moved = step.shared(self._point.weights) if self._point.weights else step
        return dataclasses.replace(moved, sample=self._given.step.split(self._point.batch)[0])

    def _compare_part(self, nodes: Nodes, part: Part, when: str) -> list[Compared]:
        device, rules, reference = self._run_on_device(part), self._given.rules, self._reference
        sources = {each.subject: each for each in subjects(self.step, nodes, part.judged)}

        weights = reference.step.weights()

        def observe(side: Tapped) -> Observed:
            observed: Observed = {}
            for subject, source in sources.items():
                x = (side.gradients if source.is_gradient else side.values).get(source.key)
                if x is not None and isinstance(source.key, str) and not source.is_gradient:
                    x = _change(weights[source.key], x)
                if x is not None:
                    observed[subject] = x.detach
            return observed

        replay = Replay(reference, device, part.ids)
        # For a 16-bit device, float32 is precise enough as the reference.
        in_float32 = rules.format.is_narrow and not any(node.dtype in HALF_TYPES for node in self.nodes.values())
        expected = observe(replay.run(nullcontext() if in_float32 else Float64()))
        device = Tapped({**device.values, **replay.chosen_scores}, device.gradients)
        imitated = dataclasses.replace(rules.format, bits=min(rules.format.bits, FINEST_BITS))

        def slack(subject: Subject) -> Slack:
            source = sources[subject]
            if not isinstance(source.key, str):
                return Slack()
            # A weight's gradient is read from its update.
            return Slack(Resolution.of(weights[source.key], self.step.schedule.peak if source.is_gradient else 1.0))

        # Rerun 0 is skipped: the device's tensors are already rounded to its grid, so it would measure no noise.
        reruns = (observe(replay.run(rounding)) for rounding in roundings(imitated, first=1))
        comparisons = Judge(observe(device), expected, rules, slack=slack, when=when).settle(reruns, always_rerun=True)
        # Only the layer that first makes a NaN is at fault. The others are given one.
        counted = [each for each in comparisons if each.passed or not expected[each.subject]().isnan().any()]
        return [Compared(sources[each.subject], each) for each in counted]

    def _run_on_device(self, part: Part) -> Tapped:
        given, step = self._given, self.step.shared()
        program = TappedProgram(step, part, loss_only=given.loss_only and step.training)
        with given.compile(step, "layers", repr(part.ids)) as executable:
            if self._point.batch is given.step.sample and not self._point.weights:
                return program.decode(next(read_steps(executable, step)))
            readings = read_steps(executable, step, then=self._at_the_point(step))
            next(readings)  # in which the device may keep what it should not
            return program.decode(next(readings))


def _change(before: Tensor, after: Tensor) -> Tensor:
    """Of a buffer. A running mean itself would be mostly its old value."""
    return after - before.to(after) if after.is_floating_point() and after.shape == before.shape else after


def _prepared(step: Step, given: Given) -> Step:
    """One micro-batch of the given sample, without randomness, and with every weight taking part."""
    step = with_plain_sgd(step.one_pass(given.step.split(given.step.sample)[0]), given.rules.format)
    weights = zero_init_replacements(step) if step.training else {}
    return without_randomness(step, weights) if given.reference.is_random else step.shared(weights)
