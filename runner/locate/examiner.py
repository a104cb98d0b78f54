"""Trying a part on the device, to see whether it fails as the job did."""

from __future__ import annotations

import logging
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ContextManager, Iterator, Sequence

from runner.checks.inference_parity import InferenceParity
from runner.checks.isolated import CheckInput
from runner.checks.judging import Rules
from runner.checks.reference import Reference
from runner.checks.rounding import format_of
from runner.checks.step_parity import training_parity
from runner.data import BatchSource
from runner.devices.base import Device, Executable
from runner.devices.deterministic import without_randomness
from runner.errors import DeviceUnavailable, VersionMismatch, describe, gist
from runner.host.imports import resolve
from runner.locate.parts import Part
from runner.protocol.result import ISOLATED_CHECKS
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
        self,
        device: Device,
        folder: Path,
        tolerance: float | None,
        compile_error: Exception | None,
        failed: Sequence[str],
    ) -> None:
        """Given the error of a compile, it looks for that. Otherwise it looks for a failure of the checks `failed`."""
        self.compiles = 0
        self.compile_error = compile_error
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
            alike = self.compile_error and gist(describe(error)) == gist(describe(self.compile_error))
            return Finding(True if alike else None, describe(error))

    @contextmanager
    def compiled(self, step: Step, *, calm: bool = False) -> Iterator[Executable]:
        self.compiles += 1
        (folder := self._folder / str(self.compiles)).mkdir(parents=True)
        calm = calm and "randomness_switch" not in self._device.features
        try:
            with closing(self._device.compile(without_randomness(step) if calm else step.copy(), folder)) as executable:
                yield executable
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _compare(self, step: Step) -> Finding:
        reference, rules = Reference(step), Rules(format_of(step, self._device.arithmetic), self._tolerance)
        with self.compiled(step, calm=reference.is_random) as executable:
            if step.training:
                found = training_parity(executable, reference, rules, loss_alone=self._device.trains_with_loss_alone)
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
        """A fault that is too small for parity, with the sharper check that found it in the job."""
        step, device = reference.step, self._device

        def compiled(program: Step, *_names: str) -> ContextManager[Executable]:
            return self.compiled(program)

        loss_alone, can_reset = device.trains_with_loss_alone, "resume" in device.features
        given = CheckInput(step, compiled, rules, reference.is_random, loss_alone, can_reset)
        for name in reversed(self._failed):  # `update` first, since a wrong update disturbs `layers` too
            if ("train" if step.training else "infer") not in ISOLATED_CHECKS.get(name, ()):
                continue
            found = resolve(f"runner.checks.{name}.check")(given)
            if found.check.passed is False:
                in_forward = any(each.subject.phase == "forward" for each in found.comparisons if not each.passed)
                return Finding(True, found.check.reason or "", found.check.value, found.check.limit, in_forward)
        return None
