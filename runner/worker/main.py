"""Run a job to its verdict. This file loads before torch does, so that a missing package is reported too."""

from __future__ import annotations

import json
import logging
import os
import sys

from runner import garbage
from runner.errors import DeviceUnavailable, JobError, describe
from runner.events import Event, Reporter
from runner.job import Job
from runner.result import Check
from runner.worker.sources import SourceWatch

log = logging.getLogger(__name__)

# What every worker needs, by import name and by the name to install.
REQUIRED_PACKAGES = {"torch": "torch", "numpy": "numpy", "safetensors": "safetensors", "PIL": "pillow"}


def main(events_fd: int, task: str, job_fd: int) -> None:
    """Without a job, the task is to list timm's models."""
    os.set_inheritable(events_fd, False)
    garbage.own_process()
    with open(job_fd, encoding="utf-8") as file:
        given = file.read()
    with open(events_fd, "w", encoding="utf-8", buffering=1) as channel:

        def send(event: Event) -> None:
            channel.write(json.dumps(event) + "\n")

        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        logging.getLogger("runner").setLevel(logging.INFO)
        report = Reporter(send)
        if not given:
            _list_timm(report)
            return
        job = Job.from_json(given)
        sys.path[:0] = job.import_paths
        SourceWatch(job, report).start()
        run_to_verdict(job, report, task)


def run_to_verdict(job: Job, report: Reporter, task: str = "run") -> None:
    warnings = _WarningsToUser(report)
    logging.getLogger("runner").addHandler(warnings)
    try:
        report.stage("setup", "Loading PyTorch")
        with garbage.uncollected():
            _require_packages()
            from runner.worker.execute import execute, look, reload, survey

        {"run": execute, "reload": reload, "survey": survey, "look": look}[task](job, report)
    except KeyboardInterrupt as interruption:
        report.verdict("interrupted", str(interruption) or "the worker was interrupted")
    except (Exception, SystemExit) as error:
        log.exception("The job stopped")
        if isinstance(error, JobError) and error.stage:
            report.record(stage=error.stage)
        report.verdict(error.verdict if isinstance(error, JobError) else "error", describe(error))
    else:
        message = _failure(report.checks)
        report.record(stage="check" if message else None)
        report.verdict("failed" if message else "passed", message)
    finally:
        logging.getLogger("runner").removeHandler(warnings)


def _failure(checks: dict[str, Check]) -> str | None:
    """The first check that failed, and `layers`, which says where."""
    failed = [name for name, check in checks.items() if check.passed is False]
    return ". ".join(f"{name}: {checks[name].reason}" for name in failed if name in (failed[0], "layers")) or None


def _list_timm(report: Reporter) -> None:
    import timm

    report.names([*timm.list_models(), *timm.list_pretrained()])
    report.verdict("passed", None)


def _require_packages() -> None:
    for module, package in REQUIRED_PACKAGES.items():
        try:
            __import__(module)
        except ImportError as error:
            raise DeviceUnavailable(f"{sys.executable} cannot import {module} ({error}); install {package}") from error


class _WarningsToUser(logging.Handler):
    """This project's own warnings reach the terminal and the result. Those of libraries stay in the log."""

    def __init__(self, report: Reporter) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self._report.warning(record.getMessage())
