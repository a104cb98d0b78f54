"""The commands `sync`, which records the results that MLflow lacks, and `ui`, which serves MLflow's UI on loopback."""

import argparse
import itertools
import os
import socket
import sys
from pathlib import Path

from runner.errors import InvalidInput, JobError, describe, raising
from runner.protocol.result import EXIT_CODES
from runner.reports import terminal, wording
from runner.reports.progress import Progress
from runner.reports.sweep.overview import Overview
from runner.storage.results import RESULT, Entry, highest_exit_code, read_sweep
from runner.storage.secrets import library_logs_to
from runner.tracking import sweep_run
from runner.tracking.job_run import is_recorded, lacks_only_files, record_late
from runner.tracking.store import database_file, open_experiment, tracking_uri
from runner.tracking.sweep_run import ParentRun


def sync(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner sync", description="Record the results that MLflow lacks.")
    parser.add_argument("folder", type=Path, help="of a job, of a sweep, or any folder above such")
    root = parser.parse_args(argv).folder.expanduser().resolve()
    entries, unreadable = read_sweep(root.parent if root.name == RESULT else root)
    entries = sorted((entry for entry in entries if entry.has_result), key=lambda entry: entry.folder.parent)
    for problem in unreadable:
        terminal.print_error(problem)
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
    """Record the jobs in one folder, which may be a sweep's. Returns how many MLflow lacked."""
    lacking = [entry for entry in entries if not is_recorded(entry.result)]
    is_sweep = any((folder / name).exists() for name in (sweep_run.FILE, "multirun.yaml"))
    parent = ParentRun(folder, {}) if is_sweep and lacking else None
    for done, entry in enumerate(lacking):
        progress.show(f"Recording {folder.name}", done, len(lacking))
        _warn_or_raise(record_late(entry.result, entry.folder, parent), entry.folder, progress)
    if parent:
        everything, _ = read_sweep(folder)
        overview = Overview(folder, everything)
        reports = list(folder.glob("report.*"))
        failure = parent.close(highest_exit_code(everything), overview.counts, overview.headline, reports)
        _warn_or_raise(failure, folder, progress)
    return len(lacking)


def _warn_or_raise(failure: str | None, folder: Path, progress: Progress) -> None:
    if failure and lacks_only_files(failure):
        progress.warn(f"MLflow has the run of {terminal.shown(folder)}; {failure}. A later sync tries again")
    elif failure:
        raise JobError(failure)


LOOPBACK = "127.0.0.1"


def ui(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner ui", description="Open MLflow's UI on the runs.")
    parser.add_argument("--port", type=int, default=5000)
    port = parser.parse_args(argv).port
    uri = tracking_uri()
    _require_runs_and_port(uri, port)
    with raising(InvalidInput, "cannot open MLflow's store"):
        _, experiment = open_experiment()
    # Its front page leads to the view for language-model traces.
    page = f"http://{LOOPBACK}:{port}/#/experiments/{experiment}/runs?workflowType=machine_learning"
    print(f"In a moment the runs will be at {page}\nCtrl-C stops the UI.", flush=True)
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # a pool of processes that viewing never needs
    server = ["server", "--backend-store-uri", uri, "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    return os.execv(sys.executable, [sys.executable, "-m", "mlflow", *server, "--uvicorn-opts=--log-level warning"])


def _require_runs_and_port(uri: str, port: int) -> None:
    if uri.startswith(("http://", "https://")):
        raise InvalidInput("MLFLOW_TRACKING_URI names a server, which has a UI of its own: open it in a browser")
    if (file := database_file(uri)) and not file.exists():
        raise InvalidInput(f"there are no runs in {file}; run a job from this folder first")
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError):
        raise InvalidInput(f"port {port} is not free; choose another with --port") from None
