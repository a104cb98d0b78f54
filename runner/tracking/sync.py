"""`python -m runner sync DIR`: record in MLflow the results that it lacks."""

import argparse
import itertools
import os
from pathlib import Path

from runner.errors import InvalidInput, JobError, describe
from runner.protocol.result import EXIT_CODES
from runner.reports import terminal, wording
from runner.reports.progress import Progress
from runner.reports.sweep.overview import Overview
from runner.storage.results import RESULT, Entry, highest_exit_code, read_sweep
from runner.storage.secrets import library_logs_to
from runner.tracking import sweep_run
from runner.tracking.job_run import is_recorded, record_late
from runner.tracking.store import open_experiment, tracking_uri
from runner.tracking.sweep_run import ParentRun


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner sync", description="Record the results that MLflow lacks.")
    parser.add_argument("folder", type=Path, help="of a job, of a sweep, or any folder above such")
    root = parser.parse_args(argv).folder.expanduser().resolve()
    entries, unreadable = read_sweep(root.parent if root.name == RESULT else root)
    entries = sorted((entry for entry in entries if entry.has_result), key=lambda entry: entry.folder.parent)
    for problem in unreadable:
        terminal.mistake(problem)
    if not entries:
        raise InvalidInput(f"there is no {RESULT} to record under {root}")
    try:
        with library_logs_to(Path(os.devnull)), Progress() as progress:
            open_experiment()
            groups = itertools.groupby(entries, lambda entry: entry.folder.parent)
            recorded = sum(_record(folder, list(jobs), progress) for folder, jobs in groups)
    except InvalidInput:
        raise
    except Exception as error:
        raise JobError(f"cannot record in {tracking_uri()}: {describe(error)}. Nothing is lost; try again") from error
    terminal.console().print(f"Recorded {wording.counted(recorded, 'job')}; MLflow had {len(entries) - recorded}.")
    return EXIT_CODES["invalid"] if unreadable else 0


def _record(folder: Path, entries: list[Entry], progress: Progress) -> int:
    """Of the jobs in one folder, which may be a sweep's."""
    lacking = [entry for entry in entries if not is_recorded(entry.result)]
    is_sweep = any((folder / name).exists() for name in (sweep_run.FILE, "multirun.yaml"))
    parent = ParentRun(folder, {}) if is_sweep and lacking else None
    for done, entry in enumerate(lacking):
        progress.show(f"Recording {folder.name}", done, len(lacking))
        if failure := record_late(entry.result, entry.folder, parent):
            raise JobError(failure)
    if parent:
        overview = Overview(folder, everything := read_sweep(folder)[0])
        if failure := parent.close(
            highest_exit_code(everything), overview.counts, overview.headline, [*folder.glob("report.*")]
        ):
            raise JobError(failure)
    return len(lacking)
