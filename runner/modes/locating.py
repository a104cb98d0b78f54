"""After a job has failed: where, and reproducers. Nothing that goes wrong here changes the job's verdict."""

from __future__ import annotations

import dataclasses
import logging
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from runner.errors import JobError, Verdict, describe
from runner.executables.manifest import DeviceFacts
from runner.host.machine import library_versions
from runner.locate import operators, parts, reproducer
from runner.locate.examiner import Examiner
from runner.locate.search import ModuleSearch
from runner.modes.checking import NO_REFERENCE
from runner.modes.trial import Trial
from runner.protocol.events import Locating, Reporter, Update
from runner.protocol.job import Job, Symptom
from runner.protocol.result import LOCATABLE
from runner.step import Tensors
from runner.workload.base import Workload

log = logging.getLogger(__name__)


def locate_if_failed(trial: Trial, raised: BaseException | None) -> None:
    """`raised` is the error that has ended the job, if one has."""
    report, error = trial.report, trial.programs.compile_error
    failed = [name for name in LOCATABLE if name in report.checks and report.checks[name].passed is False]
    if not (error or failed):
        return
    verdict: Verdict = raised.verdict if isinstance(raised, JobError) else "error" if raised else "failed"
    report.send(Locating(verdict, describe(raised) if raised else report.failure()))
    symptom = Symptom("error", message=describe(error)) if error else Symptom("check", failed)
    examiner, checks = Examiner(trial.job, trial.device, symptom), trial.checks
    step = (trial.programs.main_step if error else checks.failed_step) or trial.work.step
    work = dataclasses.replace(trial.work, step=step)
    locate_fault(trial.job, work, trial.programs.facts, examiner, report, checks.failed_batch, checks.wrong_modules())


def locate_fault(
    job: Job,
    work: Workload,
    facts: DeviceFacts,
    examiner: Examiner,
    report: Reporter,
    batch: Tensors | None = None,
    named: Sequence[str] = (),
) -> None:
    """`batch` is the one that failed, and `named` are the modules that the checks have named."""
    if not work.step.has_code:
        log.warning(f"Nothing is located: {NO_REFERENCE}.")
        return
    folder = Path(job.folder, "repro")
    facts = dataclasses.replace(facts, versions={**library_versions(job.libraries), **facts.versions})
    with _only_warning("Nothing is located"):
        search = ModuleSearch(parts.whole(work.step, batch or work.step.sample), examiner, report.progress)
        located, smallest = search.run(named)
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
