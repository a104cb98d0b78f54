"""`mode=check`: the SDK imports, the device answers, and one small training step compiles. Nothing runs."""

from __future__ import annotations

import time
from pathlib import Path

import torch
from torch import nn

from runner.devices.base import Device
from runner.events import Reporter
from runner.model import Classifier
from runner.optimizer import Optimizer, Schedule
from runner.step import Step

RATE = 1e-3


def install_check(device: Device, folder: Path, report: Reporter) -> None:
    """Never from the cache, since the compiler is what is checked."""
    sample = {"input": torch.randn(1, 10), "label": torch.zeros(1, dtype=torch.int64)}
    step = Step(Classifier(nn.Linear(10, 2)), sample, Optimizer("sgd", RATE), Schedule(RATE), root="network")
    report.stage("compile", "Compiling one step of a linear model")
    (folder / "train").mkdir(parents=True)
    started = time.perf_counter()
    device.compile(step.copy(), folder / "train")
    evidence = "lowered" if device.only_lowers else "compiled"
    report.record(evidence=evidence, metrics={"compile_s": time.perf_counter() - started})
