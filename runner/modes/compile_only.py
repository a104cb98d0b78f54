"""Compile the step and write it to a file, without running it."""

from __future__ import annotations

import logging

from runner.modes.by_products import record_profile, save_executable
from runner.modes.trial import Trial
from runner.profiling import Profile

log = logging.getLogger(__name__)


def compile_only(trial: Trial) -> None:
    executable = trial.compile_step()
    if "executables" in trial.device.features:
        save_executable(trial, executable)
    elif not trial.device.only_lowers:
        log.warning("The program stays with the cluster, so there is no model.exec.")
    if trial.job.settings.profile:
        record_profile(trial, Profile(executable.operators()))
