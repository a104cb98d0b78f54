"""One job of a sweep, in whichever process the launcher gives it."""

import dataclasses
import functools
import os
import socket
import threading
import time
from dataclasses import dataclass, field

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.reports.progress import Progress
from runner.reports.stored import PENDING, RESULT, SKIPPED
from runner.result import Result
from runner.supervisor.interruption import Interruption
from runner.supervisor.supervise import Assignment, Conditions, supervise
from runner.supervisor.turns import turn
from runner.sweep.journal import FAIL_FAST, Journal, Note
from runner.sweep.known import Known
from runner.sweep.parent_run import ParentRun
from runner.sweep.resume import standing_result
from runner.sweep.sharing import Sharing

JOB_LOCK = ".lock"


@dataclass(frozen=True)
class Sweep:
    """What each job is told. Launchers pickle it."""

    journal: Journal
    parent_run: ParentRun
    sharing: Sharing
    known: list[Known]
    process: tuple[str, int] = field(default_factory=lambda: (socket.gethostname(), os.getpid()))


def run_member(sweep: Sweep, config: DictConfig, progress: Progress) -> None:
    if sweep.process == (socket.gethostname(), os.getppid()):
        _die_with_parent()
    job, number = Assignment.of(config), HydraConfig.get().job.num
    # The folder's lock keeps out a twin of this job, or this job itself from a sweep that was killed.
    with (
        Interruption(sweep.journal.signal) as interruption,
        turn([job.folder / JOB_LOCK], interruption),
        turn(sweep.sharing.seats, interruption),
    ):
        if not (interruption.signal or sweep.journal.stopped_by()):
            conditions = Conditions(interruption, progress, sweep.sharing.threads, sweep.parent_run)
            result = _settle(sweep, job, number, conditions)
            if result.exit_code and not result.known_failure and job.result.config["fail_fast"] is True:
                sweep.journal.stop(interruption.signal or FAIL_FAST)
        # On a cluster, one job may be cancelled alone.
        if interruption.signal and sweep.sharing.kind in ("in_process", "joblib"):
            sweep.journal.stop(interruption.signal)


def _settle(sweep: Sweep, job: Assignment, number: int, conditions: Conditions) -> Result:
    result, journal = job.result, sweep.journal
    (job.folder / SKIPPED).unlink(missing_ok=True)
    if skip := next((known for known in sweep.known if known.skip and known.selects_job(result)), None):
        result.verdict, result.stage, result.known_failure = "skipped", None, skip.reason
        result.save(job.folder / SKIPPED)
        journal.write(number, Note(job.folder, "reused"))
        return result

    def explain(found: Result) -> str | None:
        return next((known.reason for known in sweep.known if known.applies_to(found)), None)

    if earlier := standing_result(job, conditions):
        if earlier.known_failure != explain(earlier):
            earlier.known_failure = explain(earlier)
            earlier.save(job.folder / RESULT)
        journal.write(number, Note(job.folder, "reused"))
        return earlier

    result.provenance["beside_other_jobs"] = sweep.sharing.beside_others
    dataclasses.replace(result, verdict="interrupted", message="it has not finished").save(job.folder / PENDING)
    journal.write(number, Note(job.folder, "started"))
    supervise(job, dataclasses.replace(conditions, explain=explain))
    (job.folder / PENDING).unlink()
    journal.write(number, Note(job.folder, "ran"))
    return result


@functools.cache
def _die_with_parent() -> None:
    """joblib's processes would outlive a sweep that is killed, and go on with their jobs."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
