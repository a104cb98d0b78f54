"""Running a job's mode on a device, and locating the fault if it fails."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import Iterator

from runner.checks.log import CheckLog
from runner.devices import features
from runner.devices.base import Device
from runner.devices.parallel import Parallel
from runner.devices.pytorch import float32
from runner.devices.pytorch.places import HOST
from runner.executables.provider import Programs
from runner.host.imports import resolve
from runner.host.machine import peak_rss_mb
from runner.modes.compile_only import compile_only
from runner.modes.culprit import name_culprit
from runner.modes.generate import generate
from runner.modes.infer import infer
from runner.modes.locating import locate_if_failed
from runner.modes.requirement import check_requirement
from runner.modes.train import train
from runner.modes.trial import Trial
from runner.protocol.events import Reporter, Update
from runner.protocol.job import Job, Plugin
from runner.protocol.result import Provenance
from runner.step import signature
from runner.workload.base import Workload
from runner.workload.shapes import with_shapes
from runner.workload.transform import tried_on

MODES = {"infer": infer, "train": train, "generate": generate, "compile": compile_only}


@float32.declared()
def run_job(job: Job, work: Workload, plugin: Plugin, device: Device, report: Reporter, checks: CheckLog) -> None:
    """What both the command line and `runner.check` call. `plugin` is the job's device, or its stand-in."""
    work = with_shapes(work, job.mode.shapes, device)
    if job.graph_file:
        features.require(device, job.device.name, ["file"])
        report.stage("setup", "Reading the file")
        work = resolve("runner.workload.from_file.with_file")(work, job.graph_file)  # which needs ONNX
    if work.place != HOST:
        report.provenance(Provenance(reference_device=job.reference_device))
    report.provenance(Provenance(inputs=signature(work.step.sample)))
    _ = work.randomness  # which runs the model now, so that a fault of its own shows before the device is opened
    programs = Programs(job, plugin, device, report, work.file)
    run_mode = compile_only if device.only_lowers else MODES[job.mode.name]
    try:
        with opened(device, report):
            trial = Trial(job, _divided(tried_on(work, device), device), device, report, programs, checks)
            try:
                run_mode(trial)
                name_culprit(trial, run_mode)
            finally:
                if job.locate and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                    locate_if_failed(trial, sys.exc_info()[1])
    finally:
        report.send(Update(metrics={"peak_rss_mb": peak_rss_mb()}))
    check_requirement(job, checks, on_stand_in=plugin is job.stand_in)


def _divided(work: Workload, device: Device) -> Workload:
    """As the ranks divide its rows."""
    if isinstance(device, Parallel) and device.as_one_process(work.step).replicas != work.step.replicas:
        return work.changed(lambda side: device.as_one_process(side.step))
    return work


@contextmanager
def opened(device: Device, report: Reporter) -> Iterator[Device]:
    report.stage("setup", "Opening the device")
    device.open()
    try:
        yield device
    finally:
        device.close()
