"""A sweep from start to end. Hydra's launcher runs the jobs; the verdicts come back through their files."""

import logging
import shlex
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from filelock import FileLock, Timeout
from hydra.errors import HydraException
from omegaconf import DictConfig

from runner.errors import InvalidInput, describe
from runner.protocol.result import EXIT_CODES
from runner.reports import terminal
from runner.reports.progress import Progress, SweepProgress
from runner.reports.sweep import files, summary
from runner.reports.sweep.overview import Overview
from runner.storage.files import remove_partial_files
from runner.storage.results import (
    PENDING,
    RESULT,
    Entry,
    highest_exit_code,
    read_entry,
    read_result,
    read_sweep,
    write_result,
)
from runner.storage.secrets import SECRETS, library_logs_to
from runner.supervisor.folder import scrub_hydras_files
from runner.supervisor.locks import turn
from runner.supervisor.signals import Interruption
from runner.sweep.journal import FAIL_FAST, Follower, Journal, Note
from runner.sweep.known_failures import read_known
from runner.sweep.one_job import JOB_LOCK, Sweep, run_member
from runner.sweep.resume import retire_superseded
from runner.sweep.sharing import Sharing
from runner.tracking.sweep_run import ParentRun

log = logging.getLogger(__name__)

RunHydra = Callable[[Callable[[DictConfig], None]], None]


@dataclass(frozen=True)
class Order:
    """A sweep as the command line asks for it."""

    folder: Path
    jobs: int
    swept: dict[str, str]  # each key that varies, with its values
    launcher: Any  # the config's `hydra.launcher`
    known_failures: Path | None
    tracking: bool = True


class _Stop(BaseException):
    """Hydra carries on after a job's Exception."""


class _RelayedInterruption(Interruption):
    """Passes a signal on to the jobs, wherever they run. A second one stops the wait for them."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal

    def note(self, number: int, frame: FrameType | None) -> None:
        if self.signal:
            raise _Stop
        super().note(number, frame)
        self._journal.stop(signal.Signals(number).name)


def run_sweep(order: Order, run_hydra: RunHydra) -> int:
    known = read_known(order.known_failures) if order.known_failures else []
    if order.folder.is_file():
        raise InvalidInput(f"hydra.sweep.dir: {order.folder} is a file")
    order.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(order.folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InvalidInput(f"another sweep is running in {order.folder}") from None
    with lock, library_logs_to(order.folder / "sweep.log"):
        remove_partial_files(order.folder)
        parent_run = ParentRun(order.folder, order.swept, enabled=order.tracking)
        sharing = Sharing.under(order.launcher, order.jobs)
        sweep = Sweep(Journal.create(order.folder), parent_run, sharing, known)
        with SweepProgress(order.jobs) as progress:
            follower = Follower(sweep.journal, progress, list(order.swept))
            try:
                trouble = _launch(sweep, run_hydra, follower, progress)
            finally:
                scrub_hydras_files(order.folder)
            _bury_lost_jobs(sweep.journal, follower, trouble)
            entries = [read_entry(folder) for folder in dict.fromkeys(note.folder for note in follower.ended.values())]
            unstarted = order.jobs - len(follower.ended)
            for unused in (k for k in known if not unstarted and not any(k.selects_job(e.result) for e in entries)):
                progress.warn(f"{unused.place} matches no job of this sweep")
            exit_code = _exit_code(entries, sweep.journal.stopped_by(), incomplete=bool(trouble or unstarted))
            progress.show("Writing the report")
            retire_superseded(read_sweep(order.folder)[0], entries)
            _report(order.folder, parent_run, exit_code, progress)
        if trouble:
            terminal.mistake(f"the launcher failed: {trouble}")
        summary.show(Overview(order.folder, entries), unstarted, sweep.journal.stopped_by())
        if not unstarted:  # else jobs may still be queued, and need to see that they are to stop
            shutil.rmtree(sweep.journal.folder)
    return exit_code


def _launch(sweep: Sweep, run_hydra: RunHydra, follower: Follower, progress: Progress) -> str | None:
    """Returns what went wrong with the launcher itself, if anything did."""

    def run_here(config: DictConfig) -> None:
        run_member(sweep, config, progress)
        follower.catch_up()
        if sweep.journal.stopped_by():
            raise _Stop

    def run_elsewhere(config: DictConfig) -> None:
        run_member(sweep, config, Progress(quiet=True))

    try:
        with _RelayedInterruption(sweep.journal):
            if sweep.sharing.kind == "in_process":
                run_hydra(run_here)
            else:
                sweep.parent_run()  # before the jobs, which would race to create the store and the run
                with follower.in_background():
                    run_hydra(run_elsewhere)
    except (_Stop, KeyboardInterrupt):
        pass
    except HydraException:  # a job's config does not compose, so none has started
        shutil.rmtree(sweep.journal.folder)
        if sweep.sharing.kind != "in_process":
            sweep.parent_run.close(EXIT_CODES["invalid"], {}, "Its config does not compose.", [])
        raise
    except Exception as error:
        log.exception("The launcher failed")
        return None if sweep.journal.signal() else SECRETS.scrub(describe(error))
    return None


def _bury_lost_jobs(journal: Journal, follower: Follower, trouble: str | None) -> None:
    """Wait for jobs that the launcher has given up on, and write the result of any whose supervisor was killed."""
    follower.catch_up()
    for number, note in journal.read("started", besides=set(follower.ended)).items():
        with turn([note.folder / JOB_LOCK], Interruption(journal.signal)) as has_ended:
            if not has_ended:
                continue
            if not (note.folder / RESULT).exists():
                result = read_result(note.folder / PENDING)
                result.verdict = "interrupted" if journal.signal() else "crashed"
                result.message = f"the launcher lost this job: {trouble or journal.signal()}"
                write_result(result, note.folder / RESULT)
            (note.folder / PENDING).unlink(missing_ok=True)
            journal.write(number, Note(note.folder, "ran"))
    follower.catch_up()


def _exit_code(entries: list[Entry], stopped_by: str | None, *, incomplete: bool) -> int:
    if stopped_by and stopped_by != FAIL_FAST:
        return EXIT_CODES["interrupted"]
    return max(highest_exit_code(entries), EXIT_CODES["error"] if incomplete and not stopped_by else 0)


def _report(folder: Path, parent_run: ParentRun, exit_code: int, progress: Progress) -> None:
    """Of the whole folder, as `runner report` would make it."""
    entries, unreadable = read_sweep(folder)
    overview = Overview(folder, entries, unreadable)
    written = files.write(overview)
    try:
        parent_run.complete_children(entries)
        failure = parent_run.close(exit_code, overview.counts, overview.headline, written)
    except Exception as error:
        log.exception("MLflow failed")
        failure = describe(error)
    if failure:
        later = f"python -m runner sync {shlex.quote(str(folder))}"
        progress.warn(SECRETS.scrub(f"MLflow did not record all of this sweep: {failure}. Later, run: {later}"))
