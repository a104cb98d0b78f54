"""Run a job to its verdict. This file loads before torch does, so that a missing package is reported too."""

from __future__ import annotations

import json
import logging
import os
import sys

from runner.errors import DeviceUnavailable, JobError, describe, printable
from runner.host import gc_tuning
from runner.host.imports import resolve
from runner.protocol.events import Event, Finished, Names, Reporter, Update, Warned, encode
from runner.protocol.job import WORKER_PACKAGES, Job
from runner.storage.secrets import SECRETS
from runner.worker.sources import SourceWatch

log = logging.getLogger(__name__)

TIMM = "runner.models.timm_zoo.Timm"


def main(events_fd: int, task: str, job_fd: int) -> None:
    """Without a job, `task` says whose models to list."""
    os.set_inheritable(events_fd, False)
    gc_tuning.own_process()
    with open(job_fd, encoding="utf-8") as file:
        given = file.read()
    with open(events_fd, "w", encoding="utf-8", buffering=1) as channel:

        def send(event: Event) -> None:
            channel.write(encode(event) + "\n")

        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        logging.getLogger("runner").setLevel(logging.INFO)
        report = Reporter(send)
        if not given:
            _list_models(report, *json.loads(task))
            return
        job = Job.from_json(given)
        sys.path[:0] = job.import_paths
        SourceWatch(job, report).start()
        run_to_verdict(job, report, task)


def run_to_verdict(job: Job, report: Reporter, task: str = "run") -> None:
    SECRETS.learn_from_process()  # for the files that the worker writes itself
    SECRETS.learn({"device": {**job.device.options, "options": job.settings.options, "env": job.env}})
    SECRETS.learn({"model": job.model and job.model.options, "data": job.data.options})
    warnings = _WarningsToUser(report)
    logging.getLogger("runner").addHandler(warnings)
    try:
        report.stage("setup", "Loading PyTorch")
        with gc_tuning.uncollected():
            _require_packages()
            from runner.worker.execute import COMMANDS

        message = COMMANDS[task](job, report)
    except KeyboardInterrupt as interruption:
        report.send(Finished("interrupted", str(interruption) or "the worker was interrupted"))
    except (Exception, SystemExit) as error:
        log.exception("The job stopped")
        if isinstance(error, JobError) and error.stage:
            report.send(Update(stage=error.stage))
        report.send(Finished(error.verdict if isinstance(error, JobError) else "error", describe(error)))
    else:
        if message:
            report.send(Update(stage="check"))
        report.send(Finished("failed" if message else "passed", message))
    finally:
        logging.getLogger("runner").removeHandler(warnings)


def _list_models(report: Reporter, target: str, task: str | None) -> None:
    """A model class that lists no names of its own is taken to use timm's."""
    try:
        known_names = getattr(resolve(target), "known_names", None) or resolve(TIMM).known_names
        report.send(Names(known_names(task)))
        report.send(Finished("passed"))
    except JobError as error:
        report.send(Finished(error.verdict, describe(error)))


def _require_packages() -> None:
    for module, package in WORKER_PACKAGES.items():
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
            self._report.send(Warned(printable(record.getMessage())))
