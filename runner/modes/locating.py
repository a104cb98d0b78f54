"""After a job has failed: where, and reproducers. Nothing that goes wrong here changes the job's verdict."""

from __future__ import annotations

import dataclasses
import logging
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from runner.checks.blame import OUTSIDE
from runner.checks.judging import worst_first
from runner.checks.shapes import after_shapes, described
from runner.devices.parallel import Parallel
from runner.errors import JobError, describe
from runner.executables.manifest import DeviceFacts
from runner.host.machine import library_versions
from runner.locate import operators, parts, reproducer
from runner.locate.examiner import Examiner
from runner.locate.search import ModuleSearch
from runner.modes.checking import NO_REFERENCE
from runner.modes.trial import Trial
from runner.protocol.events import Locating, Reporter, Update
from runner.protocol.job import Job, Symptom
from runner.protocol.result import LOCATABLE, Located
from runner.step import Step
from runner.workload.base import Workload

log = logging.getLogger(__name__)


def locate_if_failed(trial: Trial, raised: BaseException | None) -> None:
    """`raised` is the error that has ended the job, if one has."""
    checks, error = trial.checks, trial.programs.compile_error
    failed = [name for name in LOCATABLE if name in checks.checks and checks.checks[name].passed is False]
    if not (error or failed):
        return
    if raised:
        trial.report.send(Locating(raised.verdict if isinstance(raised, JobError) else "error", describe(raised)))
    else:
        trial.report.send(Locating("failed", checks.failure()))
    if checks.culprit == "replacement":
        trial.report.send(Update(located=_from_layers(trial, "the replacement", "the original")))
        return
    symptom = Symptom("error", message=describe(error)) if error else Symptom("check", failed)
    step = (trial.programs.main_step if error else checks.failed_step) or trial.work.step
    device = trial.device
    examiner = Examiner(trial.job, device.alone if isinstance(device, Parallel) else device, symptom)
    if isinstance(device, Parallel) and not examiner.examine(parts.whole(step).step).wrong:
        trial.report.send(Update(located=_from_layers(trial, "the sharded step", "the same step in one process")))
        return
    where = f"at {described(step.sample)}, " if trial.work.other_samples else ""
    locate_fault(trial.job, step, trial.programs.facts, examiner, trial.report, checks.wrong_modules(), where)


def _from_layers(trial: Trial, wrong: str, right: str) -> Located:
    """For a fault that no module shows when it is compiled alone, as the search would compile it."""
    layers = trial.checks.findings.get("layers")
    failures = worst_first([each for each in layers.comparisons if not each.passed]) if layers else []
    model = trial.work.step.model
    if not (layers and failures):
        message = f"{wrong} as a whole differs from {right}, and the check layers names no module"
        return Located("", type(model).__name__, None, None, False, message)
    worst = failures[0]
    name = "" if worst.subject.module == OUTSIDE else worst.subject.module
    message = f"{wrong} differs from {right} in {layers.check.reason}"
    others = [each for each in trial.checks.wrong_modules() if each != name]
    kind = type(model.get_submodule(name)).__name__
    return Located(name, kind, worst.subject.phase, worst.errors.l2, True, message, others=others)


def locate_death(job: Job, work: Workload, facts: DeviceFacts, examiner: Examiner, report: Reporter) -> None:
    """The worker has died without saying at which shape. So each is tried, in the order of the check `shapes`."""
    step, where = work.step, ""
    if work.other_samples:
        samples = [step.sample, *work.other_samples.values()]
        steps = (after_shapes(work.step, samples[: number + 1]) for number in range(len(samples)))
        step = next((each for each in steps if examiner.examine(each).wrong), step)
        where = f"at {described(step.sample)}, "
    locate_fault(job, step, facts, examiner, report, where=where)


def locate_fault(
    job: Job,
    step: Step,
    facts: DeviceFacts,
    examiner: Examiner,
    report: Reporter,
    named: Sequence[str] = (),
    where: str = "",
) -> None:
    """`step` has the batch that failed as its sample, and `named` are the modules that the checks have named.

    `where` begins the message.
    """
    if not step.has_code:
        log.warning(f"Nothing is located: {NO_REFERENCE}.")
        return
    if job.graph_file:
        return  # the search compiles the model's modules, which say nothing about the file
    folder = Path(job.folder, "repro")
    facts = dataclasses.replace(facts, versions={**library_versions(job.libraries), **facts.versions})
    # Both sides run the replacement here, since the search is for a fault of the device.
    with step.patches.applied(), _only_warning("Nothing is located"):
        search = ModuleSearch(parts.whole(step), examiner, report.progress)
        located, smallest = search.run(named)
        located = dataclasses.replace(located, message=where + located.message)
        report.send(Update(located=located, metrics={"locate_compiles": examiner.compiles}))
        case = None
        if smallest:
            with _only_warning("The operator is not located"):
                located, case = operators.narrow(located, smallest, examiner, report.progress)
                report.send(Update(located=located))
        report.progress("Writing a reproducer")
        if smallest and smallest.harness:
            with _only_warning("There is no reproducer"):
                reproducer.write(folder, smallest, located, examiner, facts, job)
        if case:
            with _only_warning("There is no standalone reproducer"):
                reproducer.write_standalone(folder / "standalone", case, located, examiner, facts, job)


@contextmanager
def _only_warning(outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.info(outcome, exc_info=True)
        log.warning(f"{outcome}: {describe(error)}")
