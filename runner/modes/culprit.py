"""After a comparison has failed: is the device at fault, the exporter that made its graph, or a replacement?

The job runs again on each of the device's plain twins, and a replacement in eager PyTorch, as far as the check that
failed. So a twin gets the same check on the same data, in every mode. Nothing here changes the job's verdict.
"""

from __future__ import annotations

import dataclasses
import logging
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator, NamedTuple

from runner.checks.judging import Comparison, Finding, Rules
from runner.checks.log import CheckLog
from runner.devices.base import Device
from runner.devices.pytorch import Torch
from runner.errors import JobError, describe, normalized_message
from runner.executables.provider import Programs
from runner.modes.trial import Trial
from runner.protocol.events import Event, Locating, Reporter, Update
from runner.protocol.job import DeviceSettings, Job
from runner.protocol.result import COMPARISONS, LOCATABLE, Culprit, Provenance
from runner.quantization.layers import quantized_layers
from runner.reference.rounding import format_of
from runner.storage.files import scratch_folder

log = logging.getLogger(__name__)

LONGEST_RERUN_S = 300
ALIKE_WITHIN = 2  # the factor between two errors of one fault. They differ by the device's rounding
# The first three run no program, and no twin has ranks.
ABOUT_THE_DEVICE = {*COMPARISONS, *LOCATABLE} - {"replacement", "gradients", "quantizer", "sharding"}

RunMode = Callable[[Trial], None]


class _Answer(NamedTuple):
    culprit: Culprit
    accusation: str
    reason: str


class _Stop(BaseException):
    """Ends a twin's job. It is no Exception, since the checks turn those into findings."""


def name_culprit(trial: Trial, run_mode: RunMode) -> None:
    checks = trial.checks
    failed = [name for name, check in checks.checks.items() if check.passed is False]
    name = next((name for name in failed if name in ABOUT_THE_DEVICE), None)
    if name is None or not ((twins := trial.device.plain_twins()) or trial.work.original):
        return
    if any(each.measured.expects_nan for each in _failures(checks.findings[name])):
        return  # the model is at fault, as the check says
    trial.report.send(Locating("failed", checks.failure()))
    answer = _ask_eager(trial, run_mode, name) if trial.work.original else None
    if answer is None or (answer.culprit == "device" and twins):
        culprit, reason = _ask(trial, run_mode, name, twins)
        answer = _Answer(culprit, _accusation(trial.job, culprit), reason)
    if answer.culprit == "device" and _multiplies_integers(trial) and (caveat := trial.device.int8_caveat()):
        log.warning(caveat)
    checks.culprit, checks.cause = answer.culprit, answer.accusation
    trial.report.provenance(Provenance(at_fault=answer.culprit, at_fault_reason=f"{checks.cause}: {answer.reason}"))


def _multiplies_integers(trial: Trial) -> bool:
    layers = quantized_layers(trial.work.step.module)
    return any(layer.input_format and not layer.weight_codes.is_floating_point() for _, layer in layers)


def _ask_eager(trial: Trial, run_mode: RunMode, name: str) -> _Answer:
    """Is the replacement wrong without a compiler too?"""
    device, accusation = trial.device, "The replacement is at fault"
    if isinstance(device, Torch) and device.is_eager:
        return _Answer("replacement", accusation, "this device is eager PyTorch")
    trial.report.progress("Running the replacement in eager PyTorch")
    twin = Torch(DeviceSettings(index=device.eager_place.index), type=device.eager_place.type)
    twin.arithmetic, twin.features = device.arithmetic, twin.features | {"replicas"}
    found = _try_twin(trial, run_mode, name, twin).check
    if found.passed is None:
        unknown = "It is not known whether the device or the replacement is at fault"
        return _Answer("unknown", unknown, f"eager PyTorch gives no answer ({found.reason})")
    if found.passed:
        return _Answer("device", "The device is at fault, not the replacement", f"that passes {name} in eager PyTorch")
    return _Answer("replacement", accusation, f"it fails {name} in eager PyTorch too")


def _try_twin(trial: Trial, run_mode: RunMode, name: str, twin: Device) -> Finding:
    try:
        return _rerun(trial, run_mode, name, twin)
    except Exception as error:
        log.info("A twin stopped", exc_info=True)
        return Finding.not_run(describe(error))


def _ask(trial: Trial, run_mode: RunMode, name: str, twins: dict[str, Device]) -> tuple[Culprit, str]:
    """One twin that passes clears the graph. To blame it, all must fail as the device does."""
    own, answers, all_alike = trial.checks.findings[name], [], True
    for title, twin in twins.items():
        trial.report.progress(f"Running the same graph on {title}")
        found = _try_twin(trial, run_mode, name, twin)
        if found.check.passed:
            return "device", f"the same graph passes {name} on {title}"
        difference = _difference(trial, own, found)
        answers.append(f"{title} {difference or 'fails in the same way'}")
        all_alike = all_alike and not difference
    job = trial.job
    other = "legacy" if job.settings.exporter == "fx2onnx" else "fx2onnx"
    advice = "Compile it again from this model" if job.executable else f"Try mode.exporter={other}"
    advice = "See that it was made from this model, with these weights" if job.graph_file else advice
    if not all_alike:
        return "unknown", f"on the same graph, {', and '.join(answers)}. {advice}"
    advice += "" if job.executable or job.graph_file else ", and report this as a bug of runner"
    return "exporter", f"the graph fails in the same way on {' and on '.join(twins)}. {advice}"


def _accusation(job: Job, culprit: Culprit) -> str:
    # An executable may be of another release, or of other code.
    ours = "the executable's graph" if job.executable else f"runner's exporter {job.settings.exporter}"
    ours = "the file" if job.graph_file else ours
    if culprit == "device":
        return f"The device is at fault, not {ours}"
    if culprit == "exporter":
        return f"The fault is in {ours}, not in the device"
    return f"It is not known whether the device or {ours} is at fault"


def _difference(trial: Trial, own: Finding, twin: Finding) -> str | None:
    """Why the twin's finding does not explain the device's. None if it does."""
    if twin.check.passed is None:
        return f"gives no answer ({twin.check.reason})"
    if failures := _failures(own):
        counterparts = {(each.subject, each.when): each for each in twin.comparisons}
        is_alike = all(_alike(each, counterparts.get((each.subject, each.when))) for each in failures)
    else:
        is_alike = normalized_message(str(own.check.reason)) == normalized_message(str(twin.check.reason))
    if not is_alike:
        return "fails in another way"
    usual = Rules(format_of(trial.work.step, trial.device.arithmetic))
    is_small = failures and all(each.errors.l2 < usual.floors(each.subject.kind).l2 for each in failures)
    if is_small and trial.job.mode.tolerance is not None:
        return "misses mode.tolerance too, which may be too small for rounding"
    return None


def _failures(finding: Finding) -> list[Comparison]:
    return [each for each in finding.comparisons if not each.passed]


def _alike(own: Comparison, twin: Comparison | None) -> bool:
    if twin is None:
        return False
    smaller, larger = sorted([max(own.severities), max(twin.severities)])
    return larger <= ALIKE_WITHIN * smaller


def _rerun(trial: Trial, run_mode: RunMode, name: str, twin: Device) -> Finding:
    deadline = time.monotonic() + LONGEST_RERUN_S

    def listen(event: Event) -> None:
        found = event.checks.get(name) if isinstance(event, Update) else None
        if found and not (name == "evaluation" and found.passed):  # which is made again at each evaluation
            raise _Stop
        if time.monotonic() > deadline:
            raise JobError(f"it takes more than {LONGEST_RERUN_S} s")

    with scratch_folder(trial.folder) as folder, _no_warnings():
        file = trial.work.file if "executables" in twin.features else None
        job, report = _for_twin(trial.job, name, str(folder), str(file.path) if file else None), Reporter(listen)
        programs = Programs(job, job.device, twin, report, file)
        checks = CheckLog(report, folder, job.mode.name)
        with suppress(_Stop):
            run_mode(dataclasses.replace(trial, job=job, device=twin, report=report, programs=programs, checks=checks))
    return checks.findings[name]


def _for_twin(job: Job, name: str, folder: str, executable: str | None) -> Job:
    """It does no more than the check needs, and writes neither into the job's folder nor into the cache."""
    mode = dataclasses.replace(
        job.mode,
        layers=name == "layers",
        gradients=False,
        compare_steps=job.mode.compare_steps if name == "loss_curve" else None,
        save_executable=False,
        reload=False,
        checkpoint_every=0,
        resume=None,  # by now the job may have replaced that checkpoint
    )
    settings = dataclasses.replace(job.settings, profile=False)
    return dataclasses.replace(job, mode=mode, settings=settings, folder=folder, cache_dir=None, executable=executable)


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The user would take a twin's for the job's."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)
