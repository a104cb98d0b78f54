"""The command line. It wraps Hydra, which by itself discards a job's result and exits with 1 on any mistake."""

import functools
import io
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stderr
from unittest import mock

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner import __version__
from runner.config import command_line
from runner.config.command_line import Arguments
from runner.errors import CannotWrite, InvalidInput, JobError, advice_on_writing, describe
from runner.host import gc_tuning
from runner.protocol.result import EXIT_CODES
from runner.reports import terminal
from runner.reports.progress import Progress
from runner.reports.sweep import commands
from runner.storage.secrets import SECRETS
from runner.supervisor import devices
from runner.supervisor.signals import Interruption
from runner.supervisor.supervise import ComposedJob, JobContext, supervise
from runner.sweep import model_names
from runner.sweep.run import run_sweep
from runner.sweep.spec import make_spec
from runner.tracking.commands import sync, ui

COMMANDS = {
    "ui": ui,
    "devices": devices.main,
    "report": commands.report,
    "diff": commands.diff,
    "history": commands.history,
    "sync": sync,
}


def main() -> int:
    gc_tuning.own_process()
    SECRETS.learn_from_process(sys.argv[1:])
    try:
        if "--version" in sys.argv[1:]:
            print(f"runner {__version__}")
            return 0
        command = COMMANDS.get(sys.argv[1]) if sys.argv[1:] else None
        return command(sys.argv[2:]) if command else _run_jobs(sys.argv[1:])
    except KeyboardInterrupt:
        return EXIT_CODES["interrupted"]
    except JobError as error:
        terminal.print_error(describe(error))
        return EXIT_CODES[error.verdict]
    except OSError as error:
        advice = ". If it is an output folder, set hydra.run.dir or hydra.sweep.dir to one that you can write to"
        plain = f"{error.filename}: {error.strerror}{advice}" if error.filename else str(error)
        terminal.print_error(describe(error) if advice_on_writing(error) else plain)
        return EXIT_CODES["error"]
    except Exception:  # a bug of ours. Python's own exit code, 1, would mean a failed check
        print(SECRETS.scrub(traceback.format_exc()), file=sys.stderr)
        return EXIT_CODES["error"]


def _run_jobs(argv: list[str]) -> int:
    arguments = command_line.parse(argv)
    try:
        if not (arguments.only_asks or arguments.sweep) and command_line.config_asks_for_sweep(argv):
            arguments = command_line.parse([*argv, "--multirun"])
        if arguments.only_asks or not arguments.sweep:
            return _run_one(arguments)
        with command_line.first_job(arguments) as first:
            spec, arguments = make_spec(arguments, first)
        return run_sweep(spec, functools.partial(_run_hydra, arguments))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise InvalidInput(command_line.explain(error, arguments)) from error


def _run_one(arguments: Arguments) -> int:
    exit_codes = []

    def run_job(config: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise InvalidInput("this config asks for a sweep; add -m")
        job = ComposedJob.of(config)
        try:
            with Interruption() as interruption, Progress() as progress:
                supervise(job, JobContext(interruption, progress))
        except CannotWrite:
            terminal.summarize(job.result, job.folder)
            raise
        terminal.summarize(job.result, job.folder)
        exit_codes.append(job.result.exit_code)

    for override in arguments.overrides:
        if override.startswith("model.name=") and model_names.needs_expanding(override.partition("=")[2]):
            raise InvalidInput(f"{override} names many models; add -m to sweep over them")
    _run_hydra(arguments, run_job)
    return max(exit_codes, default=0)


def _run_hydra(arguments: Arguments, run_job: Callable[[DictConfig], float | None]) -> None:
    sys.argv[1:] = [*arguments.overrides, *arguments.flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors in place of exiting
    with _overrides_unprinted():
        hydra.main(config_path="pkg://runner.conf", config_name="config", version_base="1.3")(run_job)()


def _overrides_unprinted() -> AbstractContextManager[object]:
    """Before Hydra raises a job's error it prints the job's overrides, which may hold a secret."""
    original = vars(JobReturn)["return_value"]

    def quietly(returned: JobReturn) -> object:
        with redirect_stderr(io.StringIO()):
            return original.fget(returned)

    return mock.patch.object(JobReturn, "return_value", original.getter(quietly))
