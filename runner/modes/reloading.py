"""The check `reload`: a second worker loads the file that the first saved, and must take the same next step."""

from __future__ import annotations

from pathlib import Path

import safetensors.torch

from runner.checkpoint import flat_tensors, state_from, under_prefix
from runner.checks.repetition import Taken, agreement, take_step
from runner.checks.rounding import format_of
from runner.devices.base import Device, Executable
from runner.executables.manifest import FILE
from runner.executables.shipping import Shipped
from runner.modes.trial import STAYS_RANDOM, Trial
from runner.result import Check
from runner.step import snapshot

NEXT_STEP = Path("compile", "next_step.safetensors")


def leave_next_step(trial: Trial, executable: Executable) -> None:
    step = trial.work.step
    taken = take_step(executable, step, executable.read_state(), randomness=True)
    tensors = {f"output/{key}": x for key, x in taken.outputs.items()}
    tensors.update({f"batch/{key}": x for key, x in step.sample.items()})
    safetensors.torch.save_file({**snapshot(tensors), **flat_tensors(taken.after)}, str(trial.folder / NEXT_STEP))


def check_reloaded(device: Device, job_folder: Path) -> Check:
    """From the file alone, without the model's code."""
    left = safetensors.torch.load_file(str(job_folder / NEXT_STEP))
    (job_folder / NEXT_STEP).unlink()
    folder = job_folder / "compile" / "reloaded"
    shipped = Shipped.unpack(job_folder / FILE, folder / "unpacked")
    if shipped.manifest.is_random and "randomness_switch" not in device.features:
        return Check.not_run(STAYS_RANDOM)
    step = shipped.step(under_prefix(left, "batch/"))
    executable = shipped.load(device, step.copy(), folder)
    shipped.carry_on(executable)
    before, live = executable.read_state(), Taken(under_prefix(left, "output/"), state_from(left, 0))
    loaded = take_step(executable, step, before, randomness=True)
    return agreement(step, before, live, loaded, format_of(step, device.arithmetic)).check
