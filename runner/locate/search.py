"""Descends the tree of modules, at each level into the first child that fails by itself as the job did."""

from __future__ import annotations

import logging
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, ContextManager, Iterator, Sequence

from runner.checks.inference_parity import InferenceParity
from runner.checks.isolated import CheckInput
from runner.checks.judging import Rules
from runner.checks.reference import Reference
from runner.checks.rounding import format_of
from runner.checks.step_parity import training_parity
from runner.data import BatchSource
from runner.devices.base import Device, Executable
from runner.devices.deterministic import without_randomness
from runner.errors import DeviceUnavailable, Phase, VersionMismatch, describe, listing, normalized_message
from runner.host.imports import resolve
from runner.locate import parts
from runner.locate.parts import Part
from runner.protocol.result import ISOLATED_CHECKS, Located, Suspect
from runner.step import Step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    wrong: bool | None  # None: it could not be judged, or fails in another way
    text: str = ""
    error: float | None = None
    limit: float | None = None
    in_forward: bool | None = None  # None: the finding does not say


class Examiner:
    def __init__(
        self, device: Device, folder: Path, tolerance: float | None, error: Exception | None, failed: Sequence[str]
    ) -> None:
        """Given the error of a compile, it looks for that. Otherwise it looks for a failure of the checks `failed`."""
        self.compiles = 0
        self.compile_error = error
        self._device, self._folder, self._tolerance, self._failed = device, folder, tolerance, failed

    def examine(self, part: Part) -> Finding:
        try:
            if not self.compile_error:
                return self._compare(part.step)
            with self.compiled(part.step):
                return Finding(False)
        except (DeviceUnavailable, VersionMismatch):
            raise
        except Exception as error:
            log.info("%s alone fails", part.name, exc_info=True)
            wanted = self.compile_error and normalized_message(describe(self.compile_error))
            alike = normalized_message(describe(error)) == wanted
            return Finding(True if alike else None, describe(error))

    @contextmanager
    def compiled(self, step: Step, *, deterministic: bool = False) -> Iterator[Executable]:
        self.compiles += 1
        (folder := self._folder / str(self.compiles)).mkdir(parents=True)
        deterministic = deterministic and "randomness_switch" not in self._device.features
        try:
            own = without_randomness(step) if deterministic else step.copy()
            with closing(self._device.compile(own, folder)) as executable:
                yield executable
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _compare(self, step: Step) -> Finding:
        reference, rules = Reference(step), Rules(format_of(step, self._device.arithmetic), self._tolerance)
        with self.compiled(step, deterministic=reference.is_random) as executable:
            if step.training:
                found = training_parity(executable, reference, rules, loss_only=self._device.trains_with_loss_alone)
                check, failures = found.check, [each for each in found.comparisons if not each.passed]
                in_forward = any(each.subject.kind in ("output", "buffer") for each in failures)
            else:
                parity = InferenceParity(reference, rules, classifier=False)
                [outcome] = executable.run(BatchSource.repeating(step.sample), 1, randomness=False)
                parity.add(step.sample, outcome.outputs, {})
                parity.add_buffers(executable)
                check, in_forward = parity.parity().check, True
        if check.passed is not False and "parity" not in self._failed and (sharper := self._isolate(reference, rules)):
            return sharper
        wrong = None if check.passed is None else not check.passed
        return Finding(wrong, check.reason or "", check.value, check.limit, in_forward)

    def _isolate(self, reference: Reference, rules: Rules) -> Finding | None:
        """Look for a fault that is too small for parity, using the sharper check that found it in the job."""
        step, device = reference.step, self._device

        def compiled(program: Step, *_names: str) -> ContextManager[Executable]:
            return self.compiled(program)

        loss_only, can_reset = device.trains_with_loss_alone, "resume" in device.features
        given = CheckInput(step, compiled, rules, reference.is_random, loss_only, can_reset)
        for name in reversed(self._failed):  # `update` first, since a wrong update disturbs `layers` too
            if ("train" if step.training else "infer") not in ISOLATED_CHECKS.get(name, ()):
                continue
            found = resolve(f"runner.checks.{name}.check")(given)
            if found.check.passed is False:
                in_forward = any(each.subject.phase == "forward" for each in found.comparisons if not each.passed)
                return Finding(True, found.check.reason or "", found.check.value, found.check.limit, in_forward)
        return None


Progress = Callable[[str], None]


def search(whole: Part, examiner: Examiner, progress: Progress) -> tuple[Located, Part | None]:
    """Also returns the smallest step that fails, unless that is the whole model's."""
    # A fault of the optimizer itself would make every module look wrong.
    if whole.step.training:
        progress("Locating: the optimizer alone")
        if (finding := examiner.examine(bare := parts.dummy_parameters(whole.step))).wrong:
            message = f"the update is wrong by itself, on dummy parameters: {finding.text}"
            return Located("", "optimizer", "update", finding.error, True, message), bare

    part, found, tried = whole, None, []
    while True:
        children, unjudged = parts.children(part), []
        for number, child in enumerate(children, start=1):
            place = f"{number} of {len(children)} in {part.name or 'the model'}"
            progress(f"Locating: {child.name} ({child.type}), {place}")
            finding = examiner.examine(child)
            tried.append(Suspect(child.name, child.type, finding.wrong, finding.error, finding.limit))
            if finding.wrong:
                part, found = child, finding
                break
            unjudged += [child.name] * (finding.wrong is None)
        else:
            break

    progress(f"Locating: the phase in {part.name or 'the model'}")
    found = found or examiner.examine(whole)
    phase, smallest = _phase(part, found, examiner) if found.wrong else (None, part)
    alone = bool(found.wrong) and not children and part is not whole
    message = _message(part, found, phase, alone=alone)
    if unjudged:
        message += f". These could not be judged alone: {listing(unjudged)}"
    located = Located(part.name, part.type, phase, found.error if found.wrong else None, alone, message, tried)
    return located, None if part is whole else smallest


def _phase(part: Part, found: Finding, examiner: Examiner) -> tuple[Phase | None, Part]:
    """Tries the forward pass and the update separately. If both are right, the backward pass is wrong."""
    if found.in_forward or not part.step.training:
        return "forward", part
    if found.in_forward is None:
        finding = examiner.examine(forward := parts.forward_only(part))
        if finding.wrong is not False:
            return ("forward", forward) if finding.wrong else (None, part)
    if update := parts.update_only(part):
        finding = examiner.examine(update)
        if finding.wrong is not False:
            return ("update", update) if finding.wrong else (None, part)
    return "backward", part


def _message(part: Part, found: Finding, phase: Phase | None, *, alone: bool) -> str:
    if not found.wrong:
        return (
            "no module is wrong alone, and on one micro-batch two steps of the whole model show no fault either. "
            "It may be slow drift, a race, or in how micro-batches or iterations are put together"
        )
    place = f"{part.name} ({part.type})" if part.name else "the whole model"
    when = "" if phase is None else " in the update" if phase == "update" else f" in the {phase} pass"
    if alone:
        return f"{place} is wrong by itself{when}: {found.text}"
    return (
        f"no module is wrong alone. The smallest around the fault is {place}{when}, so it lies in that one's "
        f"own code or in how its parts are combined: {found.text}"
    )
