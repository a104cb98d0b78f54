"""All that a mode works with."""

from __future__ import annotations

import dataclasses
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from runner.checks.randomness import without_randomness
from runner.checks.reference import Reference
from runner.data import Feed
from runner.devices.base import Device, Executable, Feature
from runner.errors import InvalidInput, listing
from runner.events import Reporter
from runner.job import Job
from runner.model import Model
from runner.result import Check
from runner.step import Step

log = logging.getLogger(__name__)

IS_REFERENCE = "this device is the reference, and a comparison with itself cannot fail"
STAYS_RANDOM = "the model draws random numbers that cannot be switched off"


@dataclass(frozen=True)
class Classes:
    """The outputs of a classifier's head."""

    ids: Sequence[str]  # as class folders are named
    labels: Sequence[str]  # as people read them

    @classmethod
    def named(cls, names: Sequence[str]) -> Classes:
        return cls(names, names)


@dataclass(frozen=True)
class Workload:
    step: Step
    feed: Feed
    steps: int
    repeat_batch: bool
    model: Model
    classes: Classes | None  # what the columns of its `logits` stand for, if it returns such
    evaluation: Feed | None = None  # on which to measure accuracy after training


@dataclass
class Trial:
    job: Job
    work: Workload
    device: Device
    report: Reporter
    reference: Reference

    @property
    def folder(self) -> Path:
        return Path(self.job.folder)

    @property
    def why_no_parity(self) -> str | None:
        if self.device.is_reference:
            return IS_REFERENCE
        return STAYS_RANDOM if self.reference.stays_random else None

    def compile_step(self) -> Executable:
        self._refuse_missing_features()
        started = time.perf_counter()
        executable = self.compile(self.work.step, self.job.mode.name)
        self.report.record(evidence="compiled", metrics={"compile_s": time.perf_counter() - started})
        self._report_fallbacks(executable.fallbacks)
        return executable

    def compile(self, step: Step, name: str) -> Executable:
        self.report.stage("compile", f"Compiling the {name} step")
        folder = self.folder / "compile" / name
        folder.mkdir(parents=True)
        return self.device.compile(step.copy(), folder)

    def program_for_checks(self, executable: Executable) -> tuple[Executable, list[str]]:
        """The executable itself if it can run without randomness and be put back as it was, else a twin and a note."""
        step = self.work.step
        if self.reference.is_random and "randomness_switch" not in self.device.features:
            note = "checked on a second program, compiled with the model's randomness off"
            return self.compile(without_randomness(step), "probe"), [note]
        if step.optimizer and step.optimizer.slots and not executable.read_state().slots:
            note = "checked on a second program, because the device cannot reset its optimizer"
            return self.compile(step, "probe"), [note]
        return executable, []

    def check(self, name: str, check: Check, notes: Sequence[str] = ()) -> None:
        self.report.check(name, dataclasses.replace(check, notes=[*check.notes, *notes]))
        if name == "parity" and check.passed:
            self.report.record(evidence="matched")

    def _refuse_missing_features(self) -> None:
        step, optimizer = self.work.step, self.work.step.optimizer
        wanted: list[tuple[Feature, str, object]] = [
            ("warmup", "optimizer.warmup", optimizer and optimizer.warmup is not None),
            ("max_grad_norm", "optimizer.max_grad_norm", optimizer and optimizer.max_grad_norm),
            ("accumulation", "mode.global_batch_size", step.micro_batches > step.replicas),
            ("device_iterations", "mode.device_iterations", step.device_iterations > 1),
            ("recompute", "model.recompute", optimizer and self.work.model.recomputes),
            ("fp8", "model.fp8", self.job.fp8),
        ]
        for feature, key, is_wanted in wanted:
            if is_wanted and feature not in self.device.features:
                raise InvalidInput(f"device={self.job.device.name} does not support {key} here")

    def _report_fallbacks(self, fallbacks: Sequence[str]) -> None:
        reason = f"part of the step does not run on the device: {listing(fallbacks)}" if fallbacks else None
        if reason:
            log.warning(reason)
            self.report.record(provenance={"fallbacks": list(fallbacks)})
        if not self.job.allow_fallback:
            self.check("no_fallback", Check(not fallbacks, len(fallbacks), 0, reason))
