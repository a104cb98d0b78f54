"""After a job has failed: where, and a reproducer. Nothing that goes wrong here changes the job's verdict."""

from __future__ import annotations

import dataclasses
import logging

from runner.errors import describe
from runner.locate import parts, reproducer
from runner.locate.search import Examiner, search
from runner.modes.checking import NO_REFERENCE
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import LOCATABLE

log = logging.getLogger(__name__)


def locate_if_failed(trial: Trial, versions: dict[str, str]) -> None:
    checks, step, tolerance = trial.report.checks, trial.work.step, trial.job.mode.tolerance
    failed = [name for name in LOCATABLE if name in checks and checks[name].passed is False]
    if not (trial.programs.compile_error or failed):
        return
    if not trial.work.reference:
        log.warning(f"Nothing is located: {NO_REFERENCE}.")
        return
    examiner = Examiner(trial.device, trial.folder / "compile/locate", tolerance, trial.programs.compile_error, failed)
    outcome = "Nothing is located"
    try:
        whole = parts.whole(step, trial.checks.failed_batch or step.sample)
        located, smallest = search(whole, examiner, trial.report.progress)
        trial.report.send(Update(located=located, metrics={"locate_compiles": examiner.compiles}))
        if smallest:
            outcome = "There is no reproducer"
            trial.report.progress("Writing a reproducer")
            facts = dataclasses.replace(trial.programs.facts, versions={**versions, **trial.programs.facts.versions})
            reproducer.write(trial.folder / "repro", smallest, located, examiner, facts, trial.job)
    except Exception as error:
        log.info(outcome, exc_info=True)
        log.warning(f"{outcome}: {describe(error)}")
