"""What a job writes on request: its executable file, with the check `reload` of that file, and a profile."""

from __future__ import annotations

import logging
from pathlib import Path

import safetensors.torch

from runner.checks.judging import Rules
from runner.checks.repeatable import StepResult, agreement, take_step
from runner.devices import profiling
from runner.devices.base import Device, Executable
from runner.devices.profiling import Profile
from runner.executables import model_exec
from runner.executables.manifest import FILE
from runner.executables.model_exec import ExecutableFile
from runner.modes.checking import STAYS_RANDOM
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Check
from runner.reference.rounding import format_of
from runner.step import snapshot
from runner.storage.checkpoint import flat_tensors, state_from, under_prefix

log = logging.getLogger(__name__)

ROWS_IN_RESULT = 1000
NEXT_STEP = Path("compile", "next_step.safetensors")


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
    step = trial.work.step
    manifest = model_exec.manifest_of(step, trial.programs.facts, trial.work.facts, trial.work.randomness)
    model_exec.save(trial.folder / FILE, executable, step, manifest, weights=trial.job.mode.export_weights)
    trial.report.send(Update(executable=str(trial.folder / FILE)))


def record_profile(trial: Trial, profile: Profile) -> None:
    if profile.spans:
        profile.save(trial.folder / "profile")
        trial.report.send(Update(profile=profile.rows[:ROWS_IN_RESULT]))
    else:
        log.warning(f"device={trial.programs.facts.name} names no operators. Any profile of its own is in profile/.")


def leave_next_step(trial: Trial, executable: Executable) -> None:
    step = trial.work.step
    with executable.restoring_state(like=step) as before:
        taken = take_step(executable, step, before, randomness=True)
        tensors = {f"output/{key}": x for key, x in taken.outputs.items()}
        tensors.update({f"batch/{key}": x for key, x in step.sample.items()})
        safetensors.torch.save_file(snapshot({**tensors, **flat_tensors(taken.after)}), str(trial.folder / NEXT_STEP))


def check_reloaded(device: Device, job_folder: Path) -> Check:
    """In a second worker, without the model's code: the loaded file must take the step that the first worker took."""
    left = safetensors.torch.load_file(str(job_folder / NEXT_STEP))
    (job_folder / NEXT_STEP).unlink()
    folder = job_folder / "compile" / "reloaded"
    file = ExecutableFile.unpack(job_folder / FILE, folder / "unpacked")
    if file.manifest.is_random and "randomness_switch" not in device.features:
        return Check.not_run(STAYS_RANDOM)
    step = file.step(under_prefix(left, "batch/"))
    executable = file.load(device, step.copy(), folder)
    executable.write_state(file.optimizer_state)
    before, left_step = executable.read_state(), StepResult(under_prefix(left, "output/"), state_from(left, 0))
    loaded = take_step(executable, step, before, randomness=True)
    return agreement(step, before, left_step, loaded, Rules(format_of(step, device.arithmetic))).check
