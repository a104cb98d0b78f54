"""Trying a candidate on the device, to see whether it fails as the job did."""

from __future__ import annotations

import logging
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

from runner.checks import parity
from runner.checks.given import Given
from runner.checks.judging import Rules
from runner.checks.points import second_point
from runner.data import BatchSource
from runner.devices.base import Device, Executable
from runner.devices.deterministic import without_randomness
from runner.devices.host_update import compile_for
from runner.errors import DeviceUnavailable, VersionMismatch, describe, normalized_message
from runner.host.imports import resolve
from runner.locate import isolation
from runner.protocol.job import Job, Symptom
from runner.protocol.result import ISOLATED_CHECKS
from runner.reference import Reference, find_place
from runner.reference.rounding import format_of
from runner.step import Step
from runner.storage.files import scratch_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    wrong: bool | None  # None: it could not be judged, or fails in another way
    text: str = ""
    error: float | None = None
    limit: float | None = None
    in_forward: bool | None = None  # None: the finding does not say
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)  # of a graph's worst output: L2, and element


@dataclass(frozen=True)
class Question:
    """What a candidate is tried for. It may go to another process."""

    symptom: Symptom
    tolerance: float | None
    job_folder: Path
    reference_device: str

    @contextmanager
    def compiled(self, device: Device, step: Step, *, deterministic: bool = False) -> Iterator[Executable]:
        lacks_switch = "randomness_switch" not in device.features
        own = without_randomness(step) if deterministic and lacks_switch else step.shared()
        with scratch_folder(self.job_folder) as folder:
            executable = compile_for(device, own, lambda on_device: device.compile(on_device, folder))
            with closing(executable):
                yield executable


class Examiner:
    def __init__(self, job: Job, device: Device, symptom: Symptom) -> None:
        """After a crash or a timeout `device` is not open, and each candidate runs in a process of its own."""
        self.device, self.symptom, self._job = device, symptom, job
        self.question = Question(symptom, job.mode.tolerance, Path(job.folder), job.reference_device)
        self.compiles = 0

    def examine(self, step: Step) -> Finding:
        return self.attempt(try_step, step)

    def attempt(self, function: Callable[[Device, Question, Any], Finding], candidate: Any) -> Finding:
        """`function` tries the candidate. An error or a death counts as wrong if it is like the job's."""
        self.compiles += 1
        symptom = self.symptom
        try:
            if not symptom.is_fatal:
                return function(self.device, self.question, candidate)
            return isolation.call(self._job, symptom.seconds, function, self.question, candidate)
        except (DeviceUnavailable, VersionMismatch):
            raise
        except isolation.Died as death:
            hangs = str(death) == "timeout"
            alike = hangs if symptom.kind == "timeout" else str(death) == symptom.message
            return Finding(alike or None, "it hangs" if hangs else f"it ends the process with {death}")
        except Exception as error:
            log.info("A candidate fails", exc_info=True)
            messages = {normalized_message(describe(error)), normalized_message(symptom.message)}
            alike = symptom.kind == "error" and len(messages) == 1
            return Finding(alike or None, describe(error))


def try_step(device: Device, question: Question, step: Step) -> Finding:
    if question.symptom.kind == "check":
        return _compare(device, question, step)
    with question.compiled(device, step) as executable:
        if question.symptom.is_fatal and not (device.settings.compile_only or device.only_lowers):
            list(executable.run(BatchSource.repeating(step.sample), 1))
    return Finding(False)


def _compare(device: Device, question: Question, step: Step) -> Finding:
    reference = Reference(step, find_place(question.reference_device))
    rules = Rules(format_of(step, device.arithmetic), question.tolerance, step.training and reference.has_kinks)

    def compiled(program: Step, *_names: str) -> ContextManager[Executable]:
        return question.compiled(device, program)

    with question.compiled(device, step, deterministic=reference.is_random) as program:
        loss_only, can_reset = (
            device.trains_with_loss_alone,
            "resume" in device.features or program.update_site == "host",
        )
        given = Given(step, reference, program, compiled, rules, loss_only, can_reset, second=second_point(reference))
        found, failed = parity.check(given), question.symptom.checks
        may_be_too_small = found.check.passed is not False and "parity" not in failed
        if may_be_too_small and (sharper := _compare_in_isolation(replace(given, agrees=True), failed)):
            return sharper
    failures = [each for each in found.comparisons if not each.passed]
    in_forward = not step.training or any(each.subject.kind in ("output", "buffer") for each in failures)
    check = found.check
    wrong = None if check.passed is None else not check.passed
    return Finding(wrong, check.reason or "", check.value, check.limit, in_forward)


def _compare_in_isolation(given: Given, failed: list[str]) -> Finding | None:
    """Look for a fault that is too small for parity, using the sharper check that found it in the job."""
    for name in reversed(failed):  # `update` first, since a wrong update disturbs `layers` too
        if ("train" if given.step.training else "infer") not in ISOLATED_CHECKS.get(name, ()):
            continue
        found = resolve(f"runner.checks.{name}.check")(given)
        if found.check.passed is False:
            in_forward = any(each.subject.phase == "forward" for each in found.comparisons if not each.passed)
            return Finding(True, found.check.reason or "", found.check.value, found.check.limit, in_forward)
    return None
