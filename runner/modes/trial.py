"""All that a mode works with."""

from __future__ import annotations

import dataclasses
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence

from runner import features
from runner.checks.judging import Comparison, Finding, Rules
from runner.checks.randomness import without_randomness
from runner.checks.reference import Reference
from runner.checks.repetition import repeatable
from runner.checks.rounding import format_of
from runner.checks.table import write_table
from runner.data import Feed
from runner.devices.base import Device, Executable, Feature
from runner.errors import listing
from runner.events import Reporter
from runner.executables.cache import Cache
from runner.executables.key import cache_key
from runner.executables.manifest import ModelFacts
from runner.executables.shipping import Shipped, device_facts
from runner.job import Job, Plugin
from runner.model import Model
from runner.result import COMPARISONS, TENSORS, Check
from runner.step import Step, Tensors

log = logging.getLogger(__name__)

IS_REFERENCE = "this device is the reference, and a comparison with itself cannot fail"
STAYS_RANDOM = "the model draws random numbers that cannot be switched off"
DRIFTS = "the model keeps state in Python: a second call with the same tensors gives other outputs. Use a buffer"
NO_REFERENCE = "there is no reference without the model's code; name it with model="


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
    facts: ModelFacts
    classes: Classes | None  # what the columns of its `logits` stand for, if it returns such
    evaluation: Feed | None = None  # on which to measure accuracy after training
    shipped: Shipped | None = None  # the file that has the step's program
    first_step: int = 0  # above zero where that file's training goes on


@dataclass
class Trial:
    job: Job
    work: Workload
    plugin: Plugin  # of the device that runs the job, which may be a stand-in
    device: Device
    report: Reporter
    reference: Reference | None
    failed_batch: Tensors | None = None  # the first on which inference differed from the reference
    compile_error: Exception | None = None  # of the job's own step
    comparisons: dict[str, Sequence[Comparison]] = field(default_factory=dict)  # by check
    _step_key: str | None = None  # of the job's own step, in the cache

    @property
    def folder(self) -> Path:
        return Path(self.job.folder)

    @property
    def randomness(self) -> tuple[bool, bool]:
        """Whether the model draws random numbers, and whether it still does once they are switched off."""
        known = self.reference or (self.work.shipped and self.work.shipped.manifest)
        assert known
        return known.is_random, known.stays_random

    @property
    def stays_random(self) -> bool:
        """In the program that the checks use."""
        return self.randomness[1] or (self._needs_calm_twin and not self.work.step.has_code)

    @property
    def why_no_parity(self) -> str | None:
        if self.reference is None:
            return NO_REFERENCE
        if self.device.is_reference:
            return IS_REFERENCE
        return self._why_not_repeatable

    @property
    def rules(self) -> Rules:
        return Rules(format_of(self.work.step, self.device.arithmetic), self.job.mode.tolerance)

    @property
    def differs(self) -> bool:
        """Whether a comparison with the reference has failed."""
        return any(check.passed is False for name, check in self.report.checks.items() if name in COMPARISONS)

    @property
    def judge(self) -> Reference | None:
        """The reference, if a comparison with it can show anything."""
        return None if self.why_no_parity else self.reference

    def compile_step(self) -> Executable:
        features.require(self.device, self.job.device.name, self._features())
        started = time.perf_counter()
        try:
            executable, cache_hit = self._obtain(self.work.step, "train" if self.work.step.training else "infer")
        except Exception as error:
            self.compile_error = error if getattr(error, "verdict", "error") == "error" else None
            raise
        self.report.record(
            evidence="lowered" if self.device.only_lowers else "compiled",
            cache_hit=cache_hit,
            metrics={"compile_s": time.perf_counter() - started},
        )
        self._report_fallbacks(executable.fallbacks)
        return executable

    def compile(self, step: Step, name: str, recipe: str | None = None) -> Executable:
        """`recipe` says all that sets this program's operators apart from those of the job's own step."""
        derivation = None if recipe is None or not self._step_key else f"{self._step_key} {name} {recipe}"
        return self._obtain(step, name, derivation)[0]

    def program_for_checks(self, executable: Executable, name: str = "probe") -> tuple[Executable, list[str]]:
        """The executable itself if it can take one step without randomness and be put back, else a twin and a note."""
        step, reasons = self.work.step, []
        if step.has_code and self._needs_calm_twin:
            step = without_randomness(step)
            reasons.append("compiled with the model's randomness off")
        if step.has_code and step.device_iterations > 1:
            step = dataclasses.replace(step, device_iterations=1)
            reasons.append("compiled for one device iteration")
        if not reasons and step.optimizer and step.optimizer.slots and not executable.read_state().slots:
            reasons.append("because the device cannot reset its optimizer")
        if not reasons:
            return executable, []
        return self.compile(step, name), [f"checked on a second program, {' and '.join(reasons)}"]

    def can_reset(self, executable: Executable) -> bool:
        """Whether its optimizer's state can be set. A device may declare `resume` and yet leave that out."""
        optimizer = self.work.step.optimizer
        assert optimizer
        return "resume" in self.device.features and bool(not optimizer.slots or executable.read_state().slots)

    def check(self, name: str, check: Check) -> None:
        self.record(name, Finding(check))

    def record(self, name: str, finding: Finding) -> None:
        self.report.check(name, finding.check)
        if name in COMPARISONS:
            matched = self.report.checks["parity"].passed and not self.differs
            self.report.record(evidence="matched" if matched else "ran")
        if finding.comparisons:
            self.comparisons[name] = finding.comparisons
            write_table(self.folder / TENSORS, self.comparisons)

    def check_repeatable(self, executable: Executable, notes: Sequence[str]) -> Tensors | None:
        """Returns the outputs of the first step on the sample, if it comes by them."""
        self.report.progress("Taking the same step twice")
        step = dataclasses.replace(self.work.step, device_iterations=self.steps_in_a_check)
        why_not = self._why_not_repeatable
        finding, outputs = (
            (Finding.not_run(why_not), None) if why_not else repeatable(executable, step, self.reference, self.rules)
        )
        self.record("repeatable", finding.noting(notes))
        return outputs if step.device_iterations == 1 else None

    @property
    def steps_in_a_check(self) -> int:
        """The fewest that the program for checks can take."""
        return 1 if self.work.step.has_code else self.work.step.device_iterations

    @property
    def _why_not_repeatable(self) -> str | None:
        if self.stays_random:
            return STAYS_RANDOM
        return DRIFTS if self.reference and self.reference.drifts else None

    @property
    def _needs_calm_twin(self) -> bool:
        return self.randomness[0] and "randomness_switch" not in self.device.features

    def _obtain(self, step: Step, name: str, derivation: str | None = None) -> tuple[Executable, bool]:
        """From the job's file, the cache or the compiler. Also says whether it was the cache."""
        folder, shipped = self.folder / "compile" / name, self.work.shipped
        folder.mkdir(parents=True)
        if shipped and step is self.work.step:
            self.report.stage("compile", f"Loading {shipped.path.name}")
            return shipped.load(self.device, step.copy(), folder), False
        self.report.stage("compile", f"Compiling the {name} step")
        if shipped or not self.job.cache_dir or "executables" not in self.device.features:
            return self.device.compile(step.copy(), folder), False
        cache = Cache(Path(self.job.cache_dir), self.job.cache_limit_gb)
        key = cache_key(step, self.device, device_facts(self.plugin, self.device), self.job.model, derivation)
        self._step_key = key if step is self.work.step else self._step_key
        if executable := cache.load(key, self.device, step, folder):
            return executable, True
        executable = self.device.compile(step.copy(), folder)
        cache.store(key, executable)
        return executable, False

    def _features(self) -> list[Feature]:
        job, step, shipped = self.job, self.work.step, self.work.shipped
        compiles_a_file = job.mode.name == "compile" and not self.device.compiles_elsewhere
        needs: dict[Feature, object] = {
            "resume": step.optimizer and job.mode.name == "train" and job.mode.resume and step.optimizer.slots,
            "recompute": step.training and self.work.model.recomputes,
            "fp8": job.fp8,
            "executables": shipped or compiles_a_file or job.mode.save_executable or job.mode.reload,
        }
        return [*features.needed_by(step), *(feature for feature, needed in needs.items() if needed)]

    def _report_fallbacks(self, fallbacks: Sequence[str]) -> None:
        reason = f"part of the step does not run on the device: {listing(fallbacks)}" if fallbacks else None
        if reason:
            log.warning(reason)
            self.report.record(provenance={"fallbacks": list(fallbacks)})
        if not self.job.allow_fallback:
            self.check("no_fallback", Check(not fallbacks, len(fallbacks), 0, reason))
