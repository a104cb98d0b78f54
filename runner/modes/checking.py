"""Which checks apply to a job, and what each is given."""

from __future__ import annotations

import dataclasses
import functools
import logging
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from runner.checks import arguments, end_of_run, repeatable, replacement, shapes
from runner.checks.given import Given, ProgramFails
from runner.checks.judging import Finding, Rules
from runner.checks.points import second_point
from runner.devices.base import Executable
from runner.devices.deterministic import without_randomness
from runner.devices.parallel.executable import ShardedExecutable
from runner.errors import EveryRankFails, JobError, describe, listing
from runner.host.imports import resolve
from runner.modes.auxiliary import Auxiliary, on_the_device
from runner.modes.shapes import check_shapes
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import ISOLATED_CHECKS, ON_A_SECOND_PROGRAM
from runner.reference.rounding import format_of
from runner.step import Step, Tensors, lacks_optimizer_state

log = logging.getLogger(__name__)

IS_REFERENCE = "this device is the reference, and a comparison with itself cannot fail"
SAME_OPTIMIZER = "both sides would be torch's own optimizer, so it could not fail"
STAYS_RANDOM = "the model draws random numbers that cannot be switched off"
DRIFTS = "the model keeps state in Python: a second call with the same tensors gives other outputs. Use a buffer"
NO_REFERENCE = "there is no reference without the model's code; name it with model="
FAILS_ALREADY = "parity fails at the sample's own shape"
NO_MATCH_SO_FAR = "the program did not match before the run"
FROM_A_FILE = "it needs a program of its own, which would say nothing about the one in the executable"
WITHOUT_MODULES = "the nodes of device.file do not say which of the model's modules they compute"


def check_replacement(*trials: Trial) -> None:
    """Of a job with one trial for each of its programs."""
    work = trials[0].work
    if work.original:
        sides = [(each.work.reference, each.work.replacement) for each in trials if each.work.replacement]
        trials[0].checks.record("replacement", replacement.check(sides, work.original.left_out))


class Checker:
    """Checks compare single steps without randomness, and then restore the state. If the job's own program cannot
    do that, `given.program` is a second one, and the findings say so."""

    def __init__(self, trial: Trial, executable: Executable, probe: str = "probe") -> None:
        work, device, step = trial.work, trial.device, trial.work.step
        self._trial, self._step, self._reasons = trial, step, []
        self._first_outputs: Tensors | None = None  # of the job's own program, if a second one is compared
        self._fallbacks: set[str] = set()  # of the running check's own programs
        lacks_switch = work.randomness.is_random and "randomness_switch" not in device.features
        if step.has_code and lacks_switch:
            self._step = without_randomness(self._step)
            self._reasons.append("compiled with the model's randomness off")
        if step.has_code and step.device_iterations > 1:
            self._step = dataclasses.replace(self._step, device_iterations=1)
            self._reasons.append("compiled for one device iteration")
        self._takes_single_steps = not self._reasons  # without randomness, in the job's own program
        # A device may declare `resume` and yet leave its optimizer's state out.
        is_hidden = step.training and lacks_optimizer_state(executable.live_state(), step)
        if is_hidden and not self._reasons:
            self._reasons.append("because the device cannot reset its optimizer")
        self.iterations = self._step.device_iterations  # the fewest steps that the program can take
        self.stays_random = work.randomness.stays_random or (lacks_switch and not step.has_code)
        self.given = Given(
            step,
            work.reference,
            trial.programs.compile_auxiliary(self._step, probe) if self._reasons else executable,
            self._compiled,
            Rules(
                format_of(step, device.arithmetic), trial.job.mode.tolerance, shares_kernels=device.runs_torch_kernels
            ),
            loss_only=device.trains_with_loss_alone,
            can_reset=("resume" in device.features or executable.update_site == "host") and not is_hidden,
            executable=executable,
            output_types=device.output_types,
            replacement=work.replacement,
            surrogates=trial.job.mode.surrogates or (),
        )
        if step.has_code and not trial.is_own_reference:
            arguments.require_overlap_kept(work.reference, executable)

    def prepare(self) -> None:
        """Before any comparison: finds the second point and the model's kinks, and notes how the program starts."""
        if self.uncompared():
            return
        given, feed = self.given, self._trial.work.feed
        next_batch = feed.batch(1) if len(feed.dataset) > feed.batch_size else None
        has_kinks = given.step.training and given.reference.has_kinks
        rules = dataclasses.replace(given.rules, has_kinks=has_kinks, has_jumps=lambda: given.reference.has_jumps)
        self.given = dataclasses.replace(given, second=second_point(given.reference, next_batch), rules=rules)
        if self._reasons and given.can_reset:
            self._first_outputs = end_of_run.first_outputs(given)

    def uncompared(self) -> Finding | None:
        """The finding of each comparison with the reference, if none can show anything."""
        if not self._step.has_code:
            return Finding.not_due(NO_REFERENCE)
        return Finding.not_needed(IS_REFERENCE) if self._trial.is_own_reference else self._unrepeatable()

    def record(self, name: str, finding: Finding) -> None:
        """Of a check on `given.program`."""
        notes = [f"{ON_A_SECOND_PROGRAM}, {' and '.join(self._reasons)}"] if self._reasons else []
        self._trial.checks.record(name, finding.noting(notes))

    def with_fresh_optimizer(self) -> Given:
        """The earlier checks have changed the optimizer's state, if it cannot be reset."""
        if self.given.can_reset or not self._reasons:
            return self.given
        return dataclasses.replace(self.given, program=self._trial.programs.compile_auxiliary(self._step, "curve"))

    def check_sharding(self, check: Callable[[Given, ShardedExecutable], Finding]) -> None:
        """Only for a program on several ranks. A failure stays."""
        program, earlier = self.given.executable, self._trial.checks.checks.get("sharding")
        if isinstance(program, ShardedExecutable) and not (earlier and earlier.passed is False):
            self._trial.checks.record("sharding", check(self.given, program))

    def check_repeatable(self) -> Tensors | None:
        """Returns the outputs of the first step on the sample, if the check has computed them."""
        self._trial.report.progress("Taking the same step twice")
        if unrepeatable := self._unrepeatable():
            self.record("repeatable", unrepeatable)
            return None
        step = dataclasses.replace(self.given.step, device_iterations=self.iterations)
        finding = repeatable.check(dataclasses.replace(self.given, step=step))
        self.record("repeatable", finding)
        return finding.outputs if self.iterations == 1 else None

    def check_end_of_run(self, check: Callable[[Given], Finding]) -> None:
        checks, given = self._trial.checks, self.given
        if not checks.agrees:
            checks.record("end_of_run", self.uncompared() or Finding.not_due(NO_MATCH_SO_FAR))
            return
        self._trial.report.stage("check", "Comparing the end of the run with eager PyTorch")
        repeated = end_of_run.first_step_again(given, self._first_outputs) if self._first_outputs else None
        if repeated and repeated.check.passed is False:
            checks.record("end_of_run", repeated)
        elif self._takes_single_steps and given.executable:
            checks.record("end_of_run", check(dataclasses.replace(given, program=given.executable)))
        else:
            self.record("end_of_run", check(given))

    def check_shapes(self) -> None:
        """After parity, and before `layers`, which follows it."""
        checks = self._trial.checks
        if not self._trial.work.other_samples:
            return
        if uncompared := self.uncompared():
            checks.record("shapes", uncompared)
        elif checks.checks["parity"].passed is False:
            checks.record("shapes", Finding.not_due(FAILS_ALREADY))
        else:
            self.record("shapes", check_shapes(self._trial, self.given, self._step))
            if self._first_outputs:  # the job's program may now be another one, with other masks
                self._first_outputs = end_of_run.first_outputs(self.given)

    def check_isolated(self) -> None:
        """Run the mode's checks that compile a program of their own."""
        for name, finding in self.isolated_findings():
            self._trial.checks.record(name, finding)

    def isolated_findings(self) -> Iterator[tuple[str, Finding]]:
        for name, modes in ISOLATED_CHECKS.items():
            if self._trial.job.mode.name in modes:
                yield name, self._left_out(name) or self._attempt(name)

    def _unrepeatable(self) -> Finding | None:
        if self.stays_random:
            return Finding.not_run(STAYS_RANDOM)
        return Finding.not_run(DRIFTS) if self._step.has_code and self.given.reference.traits.drifts else None

    def _left_out(self, name: str) -> Finding | None:
        job = self._trial.job
        if name == "gradients":  # which is about the model's own code, on any device
            if not job.mode.gradients:
                return Finding.not_due("mode.gradients=false")
            return None if self._step.has_code else Finding.not_due(NO_REFERENCE)
        if self._trial.is_own_reference:
            return Finding.not_needed(IS_REFERENCE)
        if name == "arguments":  # which is about the job's own program
            return self.uncompared()
        if job.executable:
            return Finding.not_due(FROM_A_FILE)
        if job.graph_file and not self._trial.work.unquantized:
            return Finding.not_due(WITHOUT_MODULES)
        is_compiled = self.given.program.update_site == "compiled"
        if name == "update" and self._trial.device.updates_on == self._trial.work.place.type and not is_compiled:
            return Finding.not_needed(SAME_OPTIMIZER)
        if getattr(job.mode, name, None) is False:
            return Finding.not_due(f"mode.{name}=false")
        return self._unrepeatable() if name == "layers" else None

    def _attempt(self, name: str) -> Finding:
        """If the device fails on the check's program, the check is not run. Any other error ends the job."""
        checks, step = self._trial.checks, self.given.step
        if checks.failed_step and checks.failed_step.module is step.module:
            step = checks.failed_step  # whose sample shows the fault
        rules = dataclasses.replace(self.given.rules, has_failed=checks.failure() is not None)
        given = dataclasses.replace(
            self.given, rules=rules, failed_batch=step.sample, agrees=checks.agrees, in_doubt=checks.in_doubt
        )
        self._trial.report.send(Update(stage="check"))
        self._fallbacks.clear()
        try:
            check: Any = resolve(f"runner.checks.{self._module_of(name)}.check")
            if name == "layers" and isinstance(at_shapes := checks.findings.get("shapes"), shapes.AtShapes):
                check = functools.partial(shapes.follow, check, at_shapes)
            finding: Finding = check(given)
        except (ProgramFails, EveryRankFails) as error:
            log.info("The check %s stopped", name, exc_info=True)
            finding = Finding.not_run(f"its program does not compile or run: {describe(error)}")
            log.warning(f"The check {name} was not run, because {finding.check.reason}")
        except JobError:
            raise
        except Exception as error:
            raise JobError(f"the check {name} stopped: {describe(error)}") from error
        if finding.check.passed is False:
            finding = dataclasses.replace(finding, failed_step=finding.failed_step or step)
        assert self.given.executable
        if name == "randomness" and finding.comparisons and isinstance(self.given.executable, ShardedExecutable):
            finding = finding.noting(["the keep rates and scales are those of the random operators in one process"])
        if fallbacks := self._fallbacks - set(self.given.executable.fallbacks):
            return finding.noting([f"part of its program does not run on the device: {listing(fallbacks)}"])
        return finding

    def _module_of(self, name: str) -> str:
        if name in ("layers", "update") and isinstance(self.given.executable, ShardedExecutable):
            return f"sharding.{name}"
        return "nodes" if name == "layers" and self.given.step.graph else name

    @contextmanager
    def _compiled(self, step: Step, name: str, recipe: str) -> Iterator[Executable]:
        trial, compile_step = self._trial, on_the_device()(self._trial.device.compile)
        with trial.programs.temporary(step, name, recipe, self.given.step, compile_step) as own:
            self._fallbacks.update(own.fallbacks)
            trial.report.stage("check", f"Running the check {name}")
            yield Auxiliary(own)
