"""What a job leaves on request: its executable as a file, and a profile."""

from __future__ import annotations

import logging

from runner import profiling
from runner.devices.base import Executable
from runner.executables import shipping
from runner.executables.manifest import FILE
from runner.modes.reloading import leave_next_step
from runner.modes.trial import Trial
from runner.profiling import Profile

log = logging.getLogger(__name__)

ROWS_IN_RESULT = 1000


def after_run(trial: Trial, executable: Executable) -> None:
    mode, step = trial.job.mode, trial.work.step
    if mode.save_executable or mode.reload:
        save_executable(trial, executable)
        if mode.export_weights and step.optimizer and step.optimizer.slots and "resume" not in trial.device.features:
            log.warning(f"{FILE} lacks the optimizer's state, which this device cannot read back.")
    if mode.reload:
        leave_next_step(trial, executable)
    if trial.job.settings.profile:
        trial.report.stage("run", "Profiling")
        steps = profiling.STEPS * step.device_iterations
        record_profile(trial, Profile.measure(executable, step.sample, steps, trial.folder / "profile"))


def save_executable(trial: Trial, executable: Executable) -> None:
    trial.report.progress(f"Writing {FILE}")
    step, (is_random, stays_random) = trial.work.step, trial.randomness
    device = shipping.device_facts(trial.plugin, trial.device)
    manifest = shipping.manifest_of(step, device, trial.work.facts, is_random=is_random, stays_random=stays_random)
    shipping.save(trial.folder / FILE, executable, step, manifest, weights=trial.job.mode.export_weights)
    trial.report.record(executable=str(trial.folder / FILE))


def record_profile(trial: Trial, profile: Profile) -> None:
    if profile.spans:
        profile.save(trial.folder / "profile")
        trial.report.record(profile=profile.rows[:ROWS_IN_RESULT])
    else:
        log.warning(f"device={trial.plugin.name} names no operators. Its own profile, if it wrote one, is in profile/.")
