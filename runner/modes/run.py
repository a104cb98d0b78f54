"""Running a job's mode on a device, and locating the fault if it fails."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from runner.checks.log import CheckLog
from runner.devices.base import Device
from runner.devices.pytorch import float32
from runner.executables.provider import Programs
from runner.host import memory
from runner.modes.compile_only import compile_only
from runner.modes.generate import generate
from runner.modes.infer import infer
from runner.modes.locating import locate_if_failed
from runner.modes.train import train
from runner.modes.trial import Trial
from runner.protocol.events import Reporter, Update
from runner.protocol.job import Job, Plugin
from runner.workload.base import Workload

MODES = {"infer": infer, "train": train, "generate": generate, "compile": compile_only}


@float32.declared()
def run_mode(job: Job, work: Workload, plugin: Plugin, device: Device, report: Reporter) -> None:
    _ = work.reference  # now, so that a fault of the model shows before the device is opened
    programs = Programs(job, plugin, device, report, work.file)
    trial = Trial(job, work, device, report, programs, CheckLog(report, Path(job.folder), job.mode.name))
    try:
        with opened(device, report):
            try:
                (compile_only if device.only_lowers else MODES[job.mode.name])(trial)
            finally:
                if job.locate and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                    locate_if_failed(trial, sys.exc_info()[1])
    finally:
        report.send(Update(metrics={"peak_rss_mb": memory.peak_rss_mb()}))


@contextmanager
def opened(device: Device, report: Reporter) -> Iterator[Device]:
    report.stage("setup", "Opening the device")
    device.open()
    try:
        yield device
    finally:
        device.close()
