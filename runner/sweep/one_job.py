"""One job of a sweep, in whichever process the launcher gives it."""

import dataclasses
import functools
import os
import threading
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.protocol.result import Provenance, Result, settings_of
from runner.reports import wording
from runner.reports.progress import Progress
from runner.storage.results import NOT_RUN, PENDING, RESULT, read_entry, write_result
from runner.supervisor.backlog import Backlog
from runner.supervisor.folder import remove_leftovers, scrub_hydras_files
from runner.supervisor.locks import hold_lock
from runner.supervisor.signals import Interruption
from runner.supervisor.supervise import ComposedJob, JobContext, supervise
from runner.sweep import objective, resume
from runner.sweep.journal import FAIL_FAST, Journal, Note, State
from runner.sweep.known_failures import KnownFailure
from runner.sweep.sharing import Sharing
from runner.tracking.sweep_run import ParentRun

JOB_LOCK = ".lock"


@dataclass(frozen=True)
class Sweep:
    """What each job is told. Launchers pickle it."""

    journal: Journal
    parent_run: ParentRun
    sharing: Sharing
    known: list[KnownFailure]
    varied: list[str]  # the swept keys that a job's title does not show
    objective: str | None

    def explain(self, result: Result) -> str | None:
        return next((known.reason for known in self.known if known.applies_to(result)), None)


def run_sweep_job(sweep: Sweep, config: DictConfig, progress: Progress, backlog: Backlog | None = None) -> float | None:
    """Returns the job's objective."""
    if sweep.sharing.kind in ("joblib", "submitit_local"):
        _exit_with_sweep(sweep.journal)
    job, number = ComposedJob.of(config), HydraConfig.get().job.num
    scrub_hydras_files(job.folder.parent)  # now, in case the sweep is killed
    if backlog:
        backlog.release(job.folder)
    # The folder's lock waits for a duplicate of this job, or for one that is left from a killed sweep.
    found = None
    with (
        Interruption(sweep.journal.signal) as interruption,
        hold_lock([job.folder / JOB_LOCK], interruption),
        hold_lock(sweep.sharing.seats, interruption),
    ):
        if not (interruption.signal or sweep.journal.stopped_by()):
            threads = sweep.sharing.threads
            context = JobContext(interruption, progress, threads, sweep.parent_run, sweep.explain, backlog)
            sweep.journal.write(number, Note(job.folder, _run_or_reuse(sweep, job, number, context)))
            found = objective.value(read_entry(job.folder).result, sweep.objective) if sweep.objective else None
        # On a cluster, one job may be cancelled alone.
        if interruption.signal and sweep.sharing.kind in ("in_process", "joblib"):
            sweep.journal.stop(interruption.signal)
    return found


def _run_or_reuse(sweep: Sweep, job: ComposedJob, number: int, context: JobContext) -> State:
    remove_leftovers(job.folder)
    if (job.folder / RESULT).exists():
        (job.folder / PENDING).unlink(missing_ok=True)
    if skip := next((known for known in sweep.known if known.skip and known.selects_job(job.result)), None):
        skipped = dataclasses.replace(job.result, verdict="skipped", stage=None, known_failure=skip.reason)
        write_result(skipped, job.folder / NOT_RUN)
        return "not_run"
    decision, result = resume.decide(job, context)
    if decision == "hold":
        write_result(dataclasses.replace(result, known_failure=sweep.explain(result)), job.folder / NOT_RUN)
        return "not_run"
    (job.folder / NOT_RUN).unlink(missing_ok=True)
    if decision == "reuse":
        if result.known_failure != sweep.explain(result):
            write_result(dataclasses.replace(result, known_failure=sweep.explain(result)), job.folder / RESULT)
        return "reused"

    if decision == "continue" and job.plan:
        mode = dataclasses.replace(job.plan.job.mode, resume=str(job.folder))
        plan = dataclasses.replace(job.plan, job=dataclasses.replace(job.plan.job, mode=mode))
        job = dataclasses.replace(job, plan=plan)
    varied = wording.variant(settings_of(result.config), sweep.varied)
    result.provenance |= Provenance(beside_other_jobs=sweep.sharing.beside_others, varied=varied or None).entries()
    pending = dataclasses.replace(result, verdict="interrupted", message="it has not finished")
    write_result(pending, job.folder / PENDING)
    sweep.journal.write(number, Note(job.folder, "started"))
    supervise(job, context)
    (job.folder / PENDING).unlink()
    if result.exit_code and not result.known_failure and job.policy.fail_fast:
        sweep.journal.stop(context.interruption.signal or FAIL_FAST)
    return "ran"


@functools.cache
def _exit_with_sweep(journal: Journal) -> None:
    """A launcher's processes would outlive a sweep that is killed, and go on with their jobs."""

    def watch() -> None:
        journal.wait_for_sweep_to_exit()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
