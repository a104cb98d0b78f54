"""Runs one job: find the device, prepare the work, run the mode."""

from __future__ import annotations

import dataclasses
import logging
from contextlib import closing
from pathlib import Path
from typing import Callable

from runner.checks.conformance import conformance
from runner.checks.log import CheckLog
from runner.devices import features
from runner.devices.base import Device
from runner.devices.parallel import needs_ranks, on_ranks
from runner.devices.parallel.ranks import LocalRanks
from runner.errors import DeviceAbsent, DeviceUnavailable
from runner.executables.model_exec import device_facts
from runner.host import machine
from runner.host.imports import instantiate, resolve
from runner.host.seeding import seed_everything
from runner.locate import isolation
from runner.locate.examiner import Examiner
from runner.modes.compile_only import install_check
from runner.modes.locating import locate_death
from runner.modes.requirement import check_requirement
from runner.modes.run import opened, run_job
from runner.modes.saving import check_reloaded
from runner.modes.training_loop import deferred_interruption
from runner.protocol.events import Names, Reporter, Update
from runner.protocol.job import Job, Plugin
from runner.protocol.result import Placement, Provenance
from runner.worker import rank
from runner.workload import prepare
from runner.workload.base import Workload
from runner.workload.shapes import with_shapes

log = logging.getLogger(__name__)

MODES_OF_THE_DEVICE = {"check": install_check, "conformance": conformance}


def execute(job: Job, report: Reporter) -> str | None:
    plugin, device = _describe_device(job, report)
    checks = CheckLog(report, Path(job.folder), job.mode.name)
    if job.mode.name in MODES_OF_THE_DEVICE:
        features.require(device, job.device.name)
        seed_everything(job.seed)
        with opened(device, report):
            MODES_OF_THE_DEVICE[job.mode.name](device, Path(job.folder, "compile"), report, checks)
        check_requirement(job, checks, on_stand_in=plugin is job.stand_in)
    elif needs_ranks(job, device) and job.follows_another_node:
        _follow(job, report, checks)
    elif needs_ranks(job, device):
        with on_ranks(job, device) as parallel:
            run_job(job, _prepare(job, report, device), plugin, parallel, report, checks)
    else:
        run_job(job, _prepare(job, report, device), plugin, device, report, checks)
    return checks.failure()


def probe_environment(job: Job, report: Reporter) -> None:
    """Report the versions and the device that a job would find, without loading its model."""
    machine.load_libraries(job.libraries)
    probe_device(job, report)


def probe_device(job: Job, report: Reporter) -> None:
    """Report whether the device opens, and its features. If it is absent, they are those that its class declares."""
    report.send(Names(sorted(getattr(resolve(job.device.target, DeviceUnavailable), "features", ()))))
    _, device = _describe_device(job, report)
    report.send(Names(sorted(device.features)))
    device.open()
    device.close()


def reload(job: Job, report: Reporter) -> str | None:
    checks = CheckLog(report, Path(job.folder), job.mode.name)
    with opened(_find_device(job)[1], report) as device:
        report.stage("check", "Loading the executable in a new process")
        checks.record("reload", check_reloaded(device, Path(job.folder)))
    return checks.failure()


def locate(job: Job, report: Reporter) -> None:
    """After the job's own worker has died. This one never opens the device."""
    assert job.symptom
    plugin, device, _ = _find_device(job)
    facts, work = device_facts(plugin, device), prepare(job, report, device.lacks_dtypes)
    locate_death(job, with_shapes(work, job.mode.shapes, device), facts, Examiner(job, device, job.symptom), report)


def try_candidate(job: Job, report: Reporter) -> None:
    device = _find_device(job)[1]
    device.open()
    isolation.serve(Path(job.folder), device)
    device.close()


def _prepare(job: Job, report: Reporter, device: Device) -> Workload:
    work = prepare(job, report, device.lacks_dtypes)
    report.send(Update(versions=machine.library_versions(job.libraries)))
    return work


def _follow(job: Job, report: Reporter, checks: CheckLog) -> None:
    report.stage("run", "Training for the first node, which runs the checks")
    # A scheduler signals every node, and the first needs these ranks for its checkpoint.
    with closing(LocalRanks(job)) as ranks, deferred_interruption(report) as interrupted:
        ranks.wait()
    if interrupted.is_set():
        raise KeyboardInterrupt
    checks.reach("ran")


def _describe_device(job: Job, report: Reporter) -> tuple[Plugin, Device]:
    report.send(Update(versions=machine.library_versions(job.libraries)))
    report.provenance(machine.hardware(job.settings.threads))
    plugin, device, absence = _find_device(job)
    report.send(Update(device=Placement(job.device.name, plugin.name, stand_in=absence is not None)))
    if absence:
        log.warning(
            f"STAND-IN: {absence}. {plugin.name} runs this job instead, which tests the config, model and data "
            f"and says nothing about {job.device.name}. Options left unused: {_unused_options(job) or 'none set'}."
        )
    report.provenance(Provenance(arithmetic=device.arithmetic))
    report.send(Update(versions=device.versions(), provenance=device.details()))
    return plugin, device


def _find_device(job: Job) -> tuple[Plugin, Device, DeviceAbsent | None]:
    try:
        return job.device, instantiate(job.device, Device, job.settings, missing_package=DeviceUnavailable), None
    except DeviceAbsent as absence:
        if job.stand_in is None:
            raise
        settings = dataclasses.replace(job.settings, index=None, precision=None, options={})
        return job.stand_in, instantiate(job.stand_in, Device, settings, missing_package=DeviceUnavailable), absence


def _unused_options(job: Job) -> str:
    options = {"index": job.settings.index, "precision": job.settings.precision, **job.device.options}
    options.update({f"options.{key}": value for key, value in job.settings.options.items()})
    return ", ".join(f"device.{key}={value}" for key, value in options.items() if value is not None)


# A command that runs checks returns why they failed.
COMMANDS: dict[str, Callable[[Job, Reporter], str | None]] = {
    "run": execute,
    "reload": reload,
    "rank": rank.serve,
    "locate": locate,
    "candidate": try_candidate,
    "probe_environment": probe_environment,
    "probe_device": probe_device,
}
