"""The checks that take one part of the step by itself: `layers`, `update` and `randomness`.

Each compiles a program of its own. One that does not compile or run is no fault of the job's step, so that check is
reported as not run, and the job goes on.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import shutil
from contextlib import closing, contextmanager
from typing import Callable, Iterator

from runner.checks.dropout.check import check_randomness
from runner.checks.gradients import Compile
from runner.checks.judging import Finding
from runner.checks.layers.check import check_layers
from runner.checks.update import check_update
from runner.devices.base import Executable
from runner.errors import DeviceUnavailable, VersionMismatch, describe, listing
from runner.modes.trial import IS_REFERENCE, Trial
from runner.step import Step

log = logging.getLogger(__name__)

FROM_A_FILE = "it needs a program of its own, which would say nothing about the one in the executable"


def layers(trial: Trial, executable: Executable) -> None:
    step = dataclasses.replace(trial.work.step, sample=trial.failed_batch or trial.work.step.sample)
    why_not = "mode.layers=false" if trial.job.mode.layers is False else trial.why_no_parity
    is_random, loss_alone = trial.randomness[0], trial.device.trains_with_loss_alone
    check = functools.partial(check_layers, step, rules=trial.rules, is_random=is_random, loss_alone=loss_alone)
    _attempt(trial, executable, "layers", "Checking each layer", check, why_not)


def update(trial: Trial, executable: Executable) -> None:
    check = functools.partial(check_update, trial.work.step, rules=trial.rules, resumes=trial.can_reset(executable))
    _attempt(trial, executable, "update", "Checking the optimizer", check)


def randomness(trial: Trial, executable: Executable) -> None:
    step, is_random = trial.work.step, trial.randomness[0]
    can_be_put_back = is_random and step.device_iterations == 1 and trial.can_reset(executable)
    check = functools.partial(
        check_randomness,
        step,
        executable if can_be_put_back else None,
        rules=trial.rules,
        loss_alone=trial.device.trains_with_loss_alone,
        right_so_far=trial.report.checks["parity"].passed is True and not trial.differs,
    )
    why_not = None if is_random else "the model draws no random numbers"
    _attempt(trial, executable, "randomness", "Checking dropout", check, why_not)


def _attempt(
    trial: Trial,
    executable: Executable,
    name: str,
    activity: str,
    check: Callable[[Compile], Finding],
    why_not: str | None = None,
) -> None:
    why_not = IS_REFERENCE if trial.device.is_reference else FROM_A_FILE if trial.work.shipped else why_not
    if why_not:
        trial.record(name, Finding.not_run(why_not))
        return
    fallbacks: set[str] = set()

    @contextmanager
    def compiled(step: Step, program: str, recipe: str) -> Iterator[Executable]:
        try:
            with closing(trial.compile(step, program, recipe)) as own:
                fallbacks.update(set(own.fallbacks) - set(executable.fallbacks))
                trial.report.stage("check", activity)
                yield own
        finally:
            shutil.rmtree(trial.folder / "compile" / program, ignore_errors=True)

    trial.report.stage("check", activity)
    try:
        finding = check(compiled)
    except (DeviceUnavailable, VersionMismatch):
        raise
    except Exception as error:
        log.info("The check %s stopped", name, exc_info=True)
        finding = Finding.not_run(f"its program does not compile or run: {describe(error)}")
        log.warning(f"The check {name} was not run, because {finding.check.reason}")
    notes = [f"part of its program does not run on the device: {listing(fallbacks)}"] if fallbacks else []
    trial.record(name, finding.noting(notes))
