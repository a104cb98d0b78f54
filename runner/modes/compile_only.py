"""The modes that compile and run nothing: `compile`, which writes a file, and `check`, which tries the SDK."""

from __future__ import annotations

import logging
import time
from pathlib import Path

import torch
from torch import nn

from runner.checks.log import CheckLog
from runner.devices.base import Device
from runner.devices.profiling import Profile
from runner.modes.saving import record_profile, save_executable
from runner.modes.trial import Trial
from runner.protocol.events import Reporter, Update
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import Step
from runner.tasks.classification import Classifier

log = logging.getLogger(__name__)
RATE = 1e-3


def compile_only(trial: Trial) -> None:
    executable = trial.compile_step()
    if "executables" in trial.device.features:
        save_executable(trial, executable)
    elif not trial.device.only_lowers:
        log.warning("The program stays with the cluster, so there is no model.exec.")
    if trial.job.settings.profile:
        record_profile(trial, Profile(executable.operators()))


def install_check(device: Device, folder: Path, report: Reporter, checks: CheckLog) -> None:
    """Compile one small training step. It never uses the cache, since the compiler is what is checked."""
    sample = {"input": torch.randn(1, 10), "label": torch.zeros(1, dtype=torch.int64)}
    step = Step(Classifier(nn.Linear(10, 2)), sample, Optimizer("sgd", RATE), Schedule(RATE), root="network")
    report.stage("compile", "Compiling one step of a linear model")
    (folder / "train").mkdir(parents=True)
    started = time.perf_counter()
    device.compile(step.copy(), folder / "train")
    checks.reach("lowered" if device.only_lowers else "compiled")
    report.send(Update(metrics={"compile_s": time.perf_counter() - started}))
