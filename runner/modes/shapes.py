"""Running the check `shapes`: which program each shape goes through, and what was compiled for it."""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager
from typing import Iterator, Mapping

from runner.checks import arguments, shapes
from runner.checks.given import Given, ProgramFails
from runner.checks.judging import Finding
from runner.checks.points import second_point
from runner.checks.shapes import OWN, AtShapes, Shape, Visit, naming
from runner.devices.pytorch.backends import never_giving_up
from runner.errors import CompileError
from runner.host.imports import resolve
from runner.modes.auxiliary import Auxiliary
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Check, Provenance
from runner.step import Step, Tensors, lacks_optimizer_state, signature

CANNOT_RESET = "the device cannot reset its optimizer between two shapes"


def check_shapes(trial: Trial, given: Given, compared: Step) -> Finding:
    """`compared` is the step of `given.program`: the job's, perhaps without its randomness."""
    samples, program = trial.work.other_samples, given.program
    trial.report.provenance(Provenance(shapes={title: signature(sample) for title, sample in samples.items()}))
    if given.step.takes_any_shape and lacks_optimizer_state(program.live_state(), given.step):
        return Finding.not_run(CANNOT_RESET)
    found = {OWN: Shape(OWN, given), **{title: _shape(trial, given, title, x) for title, x in samples.items()}}
    for title, there in found.values():
        traits = there.reference.traits
        if traits.stays_random or traits.drifts or traits.is_random > given.reference.is_random:
            return Finding.not_run(f"at {title}, two calls of the model give other outputs")
    visitor = _Visitor(trial, found)
    with never_giving_up():
        visits = visitor.in_one_program() if given.step.takes_any_shape else visitor.in_a_program_each(compared)
        finding = shapes.concluded(visits, given.rules)
    trial.report.send(Update(metrics={"recompiles": len(visitor.compiled_at)}))
    trial.add_fallbacks(visitor.fallbacks)
    suspects = shapes.suspects_among(found, visitor.visits)
    failed_step = suspects[0].given.step if finding.check.passed is False else None
    note = shapes.compiled_note(visitor.compiled_at if given.step.takes_any_shape else None)
    return AtShapes(finding.check, finding.comparisons, failed_step, suspects).noting([note])


def _shape(trial: Trial, given: Given, title: str, sample: Tensors) -> Shape:
    work = trial.work.at(sample)
    with naming(title):
        if file := trial.job.graph_file:  # whose graph is bound to the sample's shapes
            of_model = dataclasses.replace(work, step=work.unquantized or work.step)
            work = resolve("runner.workload.from_file.with_file")(of_model, file)
        arguments.require_overlap_kept(work.reference, given.program)
        sides = dataclasses.replace(given, step=work.step, reference=work.reference, replacement=work.replacement)
        return Shape(title, dataclasses.replace(sides, second=second_point(work.reference)))


class _Visitor:
    """Yields the visits as they are asked for, and keeps them."""

    def __init__(self, trial: Trial, by_title: Mapping[str, Shape]) -> None:
        self._trial, self._shapes = trial, by_title
        self._own, *self._further = by_title.values()
        self.visits: list[Visit] = []
        self.compiled_at: list[str] = []
        self.fallbacks: list[str] = []

    def in_one_program(self) -> Iterator[Visit]:
        program = self._own.given.program
        shipped = self._own.given.executable or program
        for shape, is_repeated in shapes.in_two_orders(self._own, self._further):
            before = shipped.recompiles
            with self._at(shape):
                given = dataclasses.replace(shape.given, program=Auxiliary(program))
                visit = shapes.visit(Shape(shape.title, given), is_repeated=is_repeated)
                if shipped is not program and visit.finding.check.passed:
                    visit = shapes.fault_with_randomness(shape, Auxiliary(shipped)) or visit
            self.visits.append(visit)
            self.compiled_at += [shape.title] * (shipped.recompiles - before)
            self.fallbacks += shipped.fallbacks
            yield self.visits[-1]

    def in_a_program_each(self, compared: Step) -> Iterator[Visit]:
        for shape in self._further:
            given = shape.given
            step = given.step if given.step.graph else dataclasses.replace(compared, sample=given.step.sample)
            with self._at(shape), given.compile(step, "shapes", "") as program:
                self.visits.append(shapes.visit_alone(Shape(shape.title, dataclasses.replace(given, program=program))))
                self.fallbacks += program.fallbacks
            self.compiled_at.append(shape.title)
            yield self.visits[-1]

    @contextmanager
    def _at(self, shape: Shape) -> Iterator[None]:
        """The user has asked for this shape. So if the device stops there, the job's own step has stopped."""
        trial = self._trial
        trial.report.stage("check", f"Comparing at {shape.title}")
        try:
            yield
        except ProgramFails as error:
            stopped = Visit(shape.title, shape.given.step.sample, Finding(Check(False)))
            [suspect] = shapes.suspects_among(self._shapes, [*self.visits, stopped])
            trial.programs.main_step, trial.programs.compile_error = suspect.given.step, error
            trial.report.send(Update(stage="compile"))
            raise CompileError(f"at {shape.title}: {error}") from error
