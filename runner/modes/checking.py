"""Which checks apply to a job, and on which program they run."""

from __future__ import annotations

import dataclasses
import logging
from contextlib import contextmanager
from typing import Iterator

from runner.checks.isolated import CheckInput, ProgramFails
from runner.checks.judging import Finding, Rules
from runner.checks.repetition import repeatable
from runner.checks.rounding import format_of
from runner.devices.base import Executable
from runner.devices.deterministic import without_randomness
from runner.errors import JobError, describe, listing
from runner.host.imports import resolve
from runner.host.memory import release_free_memory
from runner.modes.auxiliary import Auxiliary, on_the_device
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import ISOLATED_CHECKS
from runner.step import Step, Tensors, lacks_optimizer_state

log = logging.getLogger(__name__)

IS_REFERENCE = "this device is the reference, and a comparison with itself cannot fail"
STAYS_RANDOM = "the model draws random numbers that cannot be switched off"
DRIFTS = "the model keeps state in Python: a second call with the same tensors gives other outputs. Use a buffer"
NO_REFERENCE = "there is no reference without the model's code; name it with model="
FROM_A_FILE = "it needs a program of its own, which would say nothing about the one in the executable"


class Checker:
    """Checks compare single steps without randomness, and then restore the state. If the job's own program cannot
    do that, `program` is a second one, and `notes` says so."""

    def __init__(self, trial: Trial, executable: Executable, probe: str = "probe") -> None:
        self._trial, self._executable = trial, executable
        work, device = trial.work, trial.device
        self.rules = Rules(format_of(work.step, device.arithmetic), trial.job.mode.tolerance)
        self._step, self._reasons = work.step, []
        lacks_switch = work.randomness.is_random and "randomness_switch" not in device.features
        if work.reference and lacks_switch:
            self._step = without_randomness(self._step)
            self._reasons.append("compiled with the model's randomness off")
        if work.reference and work.step.device_iterations > 1:
            self._step = dataclasses.replace(self._step, device_iterations=1)
            self._reasons.append("compiled for one device iteration")
        self.iterations = self._step.device_iterations  # the fewest steps that `program` can take
        self.stays_random = work.randomness.stays_random or (lacks_switch and not work.reference)
        drifts = work.reference and work.reference.drifts
        self._why_not_repeatable = STAYS_RANDOM if self.stays_random else DRIFTS if drifts else None
        why_not = IS_REFERENCE if device.is_reference else self._why_not_repeatable
        self.why_no_parity = why_not if work.reference else NO_REFERENCE
        self.reference = None if self.why_no_parity else work.reference  # if a comparison with it can show anything

        # A device may declare `resume` and yet leave its optimizer's state out.
        is_hidden = work.step.training and lacks_optimizer_state(executable.read_state(), work.step)
        self.can_reset = "resume" in device.features and not is_hidden
        if is_hidden and not self._reasons:
            self._reasons.append("because the device cannot reset its optimizer")
        self.notes = [f"checked on a second program, {' and '.join(self._reasons)}"] if self._reasons else []
        self.program = self.new_program(probe)
        self._step = self._step if trial.job.mode.compare_steps else work.step  # frees a copy of the weights

    def new_program(self, name: str) -> Executable:
        return self._trial.programs.further(self._step, name) if self._reasons else self._executable

    def record(self, name: str, finding: Finding | None) -> None:
        """Record a comparison between `program` and `reference`. `finding` is None if there is no reference."""
        if finding:
            finding = finding.noting(self.notes)
        elif self.why_no_parity in (IS_REFERENCE, NO_REFERENCE):
            finding = Finding.not_due(self.why_no_parity)
        else:
            finding = Finding.not_run(str(self.why_no_parity))
        self._trial.checks.record(name, finding)

    def check_repeatable(self) -> Tensors | None:
        """Returns the outputs of the first step on the sample, if the check has computed them."""
        self._trial.report.progress("Taking the same step twice")
        release_free_memory()
        if self._why_not_repeatable:
            self.record("repeatable", Finding.not_run(self._why_not_repeatable))
            return None
        step = dataclasses.replace(self._trial.work.step, device_iterations=self.iterations)
        finding, outputs = repeatable(self.program, step, self._trial.work.reference, self.rules)
        self.record("repeatable", finding)
        return outputs if self.iterations == 1 else None

    def check_isolated(self) -> None:
        """Run the mode's checks that compile a program of their own."""
        for name, finding in self.isolated_findings():
            self._trial.checks.record(name, finding)

    def isolated_findings(self) -> Iterator[tuple[str, Finding]]:
        trial = self._trial
        why_not = IS_REFERENCE if trial.device.is_reference else FROM_A_FILE if trial.job.executable else None
        for name in (name for name, modes in ISOLATED_CHECKS.items() if trial.job.mode.name in modes):
            reason = why_not or (f"mode.{name}=false" if getattr(trial.job.mode, name, None) is False else None)
            yield name, Finding.not_due(reason) if reason else self._attempt(name)

    def _attempt(self, name: str) -> Finding:
        """If the device fails on the check's program, the check is not run. Any other error ends the job."""
        trial, work, fallbacks = self._trial, self._trial.work, set()
        compile_step = on_the_device()(trial.device.compile)

        @contextmanager
        def compiled(step: Step, program: str, recipe: str) -> Iterator[Executable]:
            with trial.programs.temporary(step, program, recipe, work.step, compile_step) as own:
                fallbacks.update(set(own.fallbacks) - set(self._executable.fallbacks))
                trial.report.stage("check", f"Running the check {name}")
                yield Auxiliary(own)

        given = CheckInput(
            dataclasses.replace(work.step, sample=trial.checks.failed_batch or work.step.sample),
            compiled,
            self.rules,
            is_random=work.randomness.is_random,
            loss_only=trial.device.trains_with_loss_alone,
            can_reset=self.can_reset,
            executable=self._executable,
            agrees=trial.checks.agrees,
            why_no_reference=self.why_no_parity,
        )
        trial.report.send(Update(stage="check"))
        release_free_memory()
        try:
            finding = resolve(f"runner.checks.{name}.check")(given)
        except ProgramFails as error:
            log.info("The check %s stopped", name, exc_info=True)
            finding = Finding.not_run(f"its program does not compile or run: {describe(error)}")
            log.warning(f"The check {name} was not run, because {finding.check.reason}")
        except JobError:
            raise
        except Exception as error:
            raise JobError(f"the check {name} stopped: {describe(error)}") from error
        note = f"part of its program does not run on the device: {listing(fallbacks)}"
        return finding.noting([note] if fallbacks else [])
