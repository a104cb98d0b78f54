"""Trying a part on the device, to see whether it fails as the job did."""

from __future__ import annotations

import itertools
import logging
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from runner.checks.inference_parity import InferenceParity
from runner.checks.randomness import without_randomness
from runner.checks.reference import Reference
from runner.checks.training_parity import probe_training
from runner.data import BatchSource
from runner.devices.base import Device, Executable
from runner.errors import DeviceUnavailable, VersionMismatch, describe, gist
from runner.locate.parts import Part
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
    def __init__(self, device: Device, folder: Path, tolerance: float | None, compile_error: Exception | None) -> None:
        """Given the error of a compile, it looks for that. Otherwise it looks for a failure of parity."""
        self.compiles = 0
        self.compile_error = compile_error
        self._device, self._folder, self._tolerance = device, folder, tolerance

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
        reference, arithmetic = Reference(step), self._device.arithmetic
        with self.compiled(step, calm=reference.is_random) as executable:
            if step.training:
                check, differences = probe_training(executable, reference, arithmetic, self._tolerance)
                failures = [difference for difference in differences if not difference.passed]
                # What goes wrong in the second step may follow from the first.
                first = itertools.takewhile(lambda difference: difference.when == failures[0].when, failures)
                in_forward = any(difference.subject.kind in ("output", "buffer") for difference in first)
            else:
                parity = InferenceParity(reference, arithmetic, self._tolerance, classifier=False)
                [outcome] = executable.run(BatchSource.repeating(step.sample), 1, randomness=False)
                parity.add(step.sample, outcome.outputs, {})
                check, in_forward = parity.parity([]), True
        wrong = None if check.passed is None else not check.passed
        return Finding(wrong, check.reason or "", check.value, check.limit, in_forward)
