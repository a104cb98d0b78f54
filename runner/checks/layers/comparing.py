"""Comparing the nodes of a cut at one point, in as many programs as that takes."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Mapping

from torch import Tensor

from runner.checks.given import Given, ProgramFails
from runner.checks.judging import Kind
from runner.checks.layers.counterparts import counterparts
from runner.checks.layers.naming import subjects
from runner.checks.layers.parts import Part, Size, first_part, in_order
from runner.checks.layers.program import Tapped, TappedProgram
from runner.checks.layers.replay import Replay
from runner.checks.layers.taps import Key, Nodes, find_taps
from runner.checks.layers.verdicts import Compared, PartJudge
from runner.checks.points import LEAST_GAIN, Point
from runner.checks.readings import read_steps, with_plain_sgd
from runner.checks.zero_init import varied_constants, zero_init_replacements
from runner.devices.deterministic import without_randomness
from runner.formats import HALF_TYPES
from runner.host.limits import total_bytes
from runner.reference import Reference
from runner.step import Step, Tensors

BYTES_PER_ELEMENT = 64  # each tapped element needs about eight copies of four bytes, and may use half of the memory
SHRINKING = 4  # what a part's size is divided by if the device refuses it


class Comparer:
    """Each program is compiled for the job's own sample and weights, as the real one is, and then run at the point.

    Any other point than that first one has the step number at which the run ends.
    """

    def __init__(self, given: Given, point: Point) -> None:
        self._given, self._point = given, point
        weights = taking_part(given)
        self.step = _prepared(given.step, weights, given)
        self._reference = Reference(
            self._at_the_point(_prepared(given.reference.step, weights, given)), given.reference.for_modes.place
        )
        shared = None
        if given.replacement:
            replacement = dataclasses.replace(given.replacement, step=self._at_the_point(self.step))
            shared = counterparts(self._reference, replacement, agrees=given.agrees)
        self.nodes = find_taps(self._reference, shared)
        self.most_parts = 1
        self.first_outputs: Tensors = {}  # of its first program, on the job's own sample
        self._limit = Size(total_bytes() // BYTES_PER_ELEMENT)

    def compare(self, nodes: Nodes, keys: Iterable[Key], when: str = "") -> list[Compared]:
        """`nodes` are its own, or a cut of them, which `when` then labels."""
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
        device, rules = self._run_on_device(part), self._given.rules
        # In float32 the reruns round far more coarsely than the device, so they flip every ReLU that it may flip.
        of_gradients: Kind = "block" if when and rules.format.is_narrow else "layer"
        judge = PartJudge(self._reference.step, subjects(self.step, nodes, part.judged, of_gradients), rules)
        in_float32 = rules.format.is_narrow and not any(node.dtype in HALF_TYPES for node in self.nodes.values())
        return judge.compare(Replay(self._reference, device, part.ids), device, when, in_float32=in_float32)

    def _run_on_device(self, part: Part) -> Tapped:
        given, step = self._given, self.step.shared()
        program = TappedProgram(step, part, loss_only=given.loss_only and step.training)
        with given.compile(step, "layers", repr(part.ids)) as executable:
            if self._point.batch is given.step.sample and not self._point.weights:
                reading = next(read_steps(executable, step))
                self.first_outputs = self.first_outputs or program.own_outputs(reading)
                return program.decode(reading)
            readings = read_steps(executable, step, then=self._at_the_point(step), number=given.step.schedule.steps)
            next(readings)  # in which the device may keep what it should not
            return program.decode(next(readings))


def taking_part(given: Given) -> Mapping[str, Tensor]:
    """Weights with which none is hidden. A replacement could ignore one that is all ones."""
    weights = zero_init_replacements(given.step, LEAST_GAIN) if given.step.training else {}
    return given.reference.step.own_part({**weights, **varied_constants(given.step)}) if given.replacement else weights


def _prepared(step: Step, weights: Mapping[str, Tensor], given: Given) -> Step:
    """One micro-batch of the given sample, without randomness."""
    step = with_plain_sgd(step.one_pass(given.step.split(given.step.sample)[0]), given.rules.format)
    return without_randomness(step, weights) if given.reference.is_random else step.shared(weights)
