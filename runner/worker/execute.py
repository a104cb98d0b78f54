"""The course of one job: find the device, prepare the work, run the mode."""

from __future__ import annotations

import logging

from runner.checks.reference import Reference
from runner.devices.base import Device
from runner.dispatch import instantiate
from runner.errors import DeviceAbsent, DeviceUnavailable
from runner.events import Reporter
from runner.job import DeviceSettings, Job
from runner.modes.infer import infer
from runner.modes.train import train
from runner.modes.trial import Trial, Workload
from runner.result import Placement
from runner.worker import machine
from runner.worker.prepare import prepare

log = logging.getLogger(__name__)

MODES = {"infer": infer, "train": train}


def execute(job: Job, report: Reporter) -> None:
    device = _describe_device(job, report)
    if job.replicas > 1:
        _execute_as_replica(job, device, report)
        return
    work = prepare(job, report)
    report.record(versions=machine.library_versions())
    _run_mode(job, work, device, report)


def _execute_as_replica(job: Job, device: Device, report: Reporter) -> None:
    from runner.devices.replicas import Replica  # a vendor's torch may lack torch.distributed
    from runner.worker.replication import Team

    team = Team(job, device)
    work = prepare(job, report)
    report.record(versions=machine.library_versions())
    report.stage("setup", "Waiting for the other replicas")
    team.device.open()
    team.join()
    if team.rank == 0:
        _run_mode(job, work, team.device, report)
    else:
        report.stage("run", "Training for the first node, which has the checks")
        Replica(work.step.copy(), team.device).follow()
        report.record(evidence="ran")
    team.leave()


def _run_mode(job: Job, work: Workload, device: Device, report: Reporter) -> None:
    reference = Reference(work.step)
    report.stage("setup", "Opening the device")
    device.open()
    try:
        MODES[job.mode.name](Trial(job, work, device, report, reference))
    finally:
        report.record(metrics={"peak_rss_mb": machine.peak_rss_mb()})
        device.close()


def survey(job: Job, report: Reporter) -> None:
    """All that a job would report of its surroundings, without its model."""
    machine.load_libraries()
    device = _describe_device(job, report)
    device.open()
    device.close()


def _describe_device(job: Job, report: Reporter) -> Device:
    report.record(versions=machine.library_versions(), provenance=machine.hardware())
    device = _find_device(job, report)
    report.record(versions=device.versions(), provenance={"arithmetic": device.arithmetic, **device.details()})
    return device


def _find_device(job: Job, report: Reporter) -> Device:
    requested = job.device.name
    try:
        device = instantiate(job.device, Device, job.settings, missing_package=DeviceUnavailable)
    except DeviceAbsent as absence:
        if job.stand_in is None:
            raise
        settings = DeviceSettings(exporter=job.settings.exporter)
        device = instantiate(job.stand_in, Device, settings, missing_package=DeviceUnavailable)
        report.placement(Placement(requested, job.stand_in.name, stand_in=True))
        log.warning(
            f"STAND-IN: {absence}. {job.stand_in.name} runs this job instead, which rehearses the config, model and "
            f"data and says nothing about {requested}. Options left unused: {_unused_options(job) or 'none set'}."
        )
    else:
        report.placement(Placement(requested, requested))
    return device


def _unused_options(job: Job) -> str:
    options = {"index": job.settings.index, "precision": job.settings.precision, **job.device.options}
    options.update({f"options.{key}": value for key, value in job.settings.options.items()})
    return ", ".join(f"device.{key}={value}" for key, value in options.items() if value is not None)
