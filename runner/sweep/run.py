"""A sweep from start to end. Hydra's launcher runs the jobs; the verdicts come back through their files."""

import functools
import logging
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

from filelock import FileLock, Timeout
from hydra.errors import HydraException
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig

from runner.errors import InvalidInput, describe
from runner.protocol.result import EXIT_CODES
from runner.reports import terminal
from runner.reports.progress import Progress, SweepProgress
from runner.reports.sweep import commands, files
from runner.reports.sweep.overview import Overview
from runner.storage import results
from runner.storage.files import remove_partial_files
from runner.storage.results import PENDING, RESULT, Entry, read_entry, read_result, read_sweep, write_result
from runner.storage.secrets import SECRETS, library_logs_to
from runner.supervisor.backlog import Backlog
from runner.supervisor.folder import scrub_hydras_files
from runner.supervisor.locks import hold_lock
from runner.supervisor.signals import Interruption
from runner.sweep.journal import FAIL_FAST, Journal, JournalReader, Note
from runner.sweep.known_failures import read_known
from runner.sweep.one_job import JOB_LOCK, Sweep, run_sweep_job
from runner.sweep.resume import retire_superseded
from runner.sweep.sharing import Sharing
from runner.sweep.spec import SweepSpec
from runner.tracking.job_run import sync_advice
from runner.tracking.sweep_run import ParentRun

log = logging.getLogger(__name__)

IN_THE_TITLE = ("device", "mode", "model", "model.name", "model.factory")

RunHydra = Callable[[Callable[[DictConfig], float | None]], None]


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


def run_sweep(spec: SweepSpec, run_hydra: RunHydra) -> int:
    known = read_known(spec.known_failures) if spec.known_failures else []
    if spec.folder.is_file():
        raise InvalidInput(f"hydra.sweep.dir: {spec.folder} is a file")
    spec.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(spec.folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InvalidInput(f"another sweep is running in {spec.folder}") from None
    with lock, library_logs_to(spec.folder / "sweep.log"):
        remove_partial_files(spec.folder)
        parent_run = ParentRun(spec.folder, spec.swept, enabled=spec.tracking)
        sharing = Sharing.under(spec.launcher, spec.jobs)
        varied = [key for key in spec.swept if key not in IN_THE_TITLE]
        sweep = Sweep(Journal.create(spec.folder), parent_run, sharing, known, varied, spec.objective)
        with SweepProgress(spec.jobs) as progress:
            reader = JournalReader(sweep.journal, progress, varied, spec.objective)
            try:
                launcher_error = _launch(sweep, run_hydra, reader, progress)
            finally:
                scrub_hydras_files(spec.folder)
            _record_lost_jobs(sweep.journal, reader, launcher_error)
            entries = [read_entry(folder) for folder in dict.fromkeys(note.folder for note in reader.ended.values())]
            unstarted = max(spec.jobs - len(reader.ended), 0) if spec.is_grid or sweep.journal.stopped_by() else 0
            for listed in known:
                if not unstarted and not any(listed.selects_job(entry.result) for entry in entries):
                    progress.warn(f"{listed.place} matches no job of this sweep")
            exit_code = _exit_code(entries, sweep.journal.stopped_by(), incomplete=bool(launcher_error or unstarted))
            progress.show("Writing the report")
            retire_superseded(read_sweep(spec.folder)[0], entries)
            _report(spec.folder, parent_run, exit_code, progress)
        if launcher_error:
            terminal.print_error(f"the launcher failed: {launcher_error}")
        commands.show_summary(Overview(spec.folder, entries), unstarted, sweep.journal.stopped_by())
        if not unstarted:  # else jobs may still be queued, and need to see that they are to stop
            shutil.rmtree(sweep.journal.folder)
    return exit_code


def _launch(sweep: Sweep, run_hydra: RunHydra, reader: JournalReader, progress: Progress) -> str | None:
    """Returns what went wrong with the launcher itself, if anything did."""
    backlog = Backlog()

    def run_here(config: DictConfig) -> float | None:
        objective = run_sweep_job(sweep, config, progress, backlog)
        reader.catch_up()
        if sweep.journal.stopped_by():
            raise _Stop
        return objective

    def run_elsewhere(config: DictConfig) -> float | None:
        return run_sweep_job(sweep, config, Progress(quiet=True))

    try:
        with _RelayedInterruption(sweep.journal), _validating_each_choice_once():
            if sweep.sharing.kind == "in_process":
                try:
                    run_hydra(run_here)
                finally:
                    backlog.wait()
            else:
                sweep.parent_run()  # before the jobs, which would race to create the store and the run
                with reader.in_background():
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


def _validating_each_choice_once() -> AbstractContextManager[object]:
    """Hydra composes every job's config before it starts the first, which takes minutes for thousands.

    Whether a config composes depends on the options of its groups and on which keys are set, not on their values.
    """
    validate = Sweeper.validate_batch_is_legal

    def validate_distinct(sweeper: Any, batch: Sequence[Sequence[str]]) -> None:
        loader = sweeper.hydra_context.config_loader
        is_group = functools.cache(lambda key: loader.repository.group_exists(key.lstrip("+~").partition("@")[0]))
        distinct = {tuple(each for each in job if is_group(each.partition("=")[0])): job for job in batch}
        validate(sweeper, list(distinct.values()))

    return mock.patch.object(Sweeper, "validate_batch_is_legal", validate_distinct)


def _record_lost_jobs(journal: Journal, reader: JournalReader, launcher_error: str | None) -> None:
    """Wait for jobs that the launcher has given up on, and write the result of any whose supervisor was killed."""
    reader.catch_up()
    for number, note in journal.read("started", besides=set(reader.ended)).items():
        with hold_lock([note.folder / JOB_LOCK], Interruption(journal.signal)) as has_ended:
            if not has_ended:
                continue
            if not (note.folder / RESULT).exists():
                result = read_result(note.folder / PENDING)
                result.verdict = "interrupted" if journal.signal() else "crashed"
                result.message = f"the launcher lost this job: {launcher_error or journal.signal()}"
                write_result(result, note.folder / RESULT)
            (note.folder / PENDING).unlink(missing_ok=True)
            journal.write(number, Note(note.folder, "ran"))
    reader.catch_up()


def _exit_code(entries: list[Entry], stopped_by: str | None, *, incomplete: bool) -> int:
    if stopped_by and stopped_by != FAIL_FAST:
        return EXIT_CODES["interrupted"]
    least = EXIT_CODES["error"] if incomplete and not stopped_by else 0
    return max(results.highest_exit_code(entries), least)


def _report(folder: Path, parent_run: ParentRun, exit_code: int, progress: Progress) -> None:
    """Write the report of the whole folder, as `runner report` would."""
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
        progress.warn(SECRETS.scrub(f"MLflow did not record all of this sweep: {failure}. {sync_advice(folder)}"))
