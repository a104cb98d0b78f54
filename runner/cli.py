"""The command line. It wraps Hydra, which by itself discards a job's result and exits with 1 on any mistake."""

import os
import sys

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.reports import terminal
from runner.result import EXIT_CODES
from runner.supervisor import command_line, ui
from runner.supervisor.interruption import Interruption
from runner.supervisor.supervise import supervise

TELEMETRY_OFF = {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def main() -> int:
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)
    try:
        return ui.main(sys.argv[2:]) if sys.argv[1:2] == ["ui"] else _run_jobs()
    except KeyboardInterrupt:
        return EXIT_CODES["interrupted"]


def _run_jobs() -> int:
    exit_codes = []

    @hydra.main(config_path="pkg://runner.conf", config_name="config", version_base="1.3")
    def run_job(config: DictConfig) -> None:
        with Interruption() as interruption:
            exit_codes.append(supervise(config, interruption).exit_code)
        if interruption.signal:
            raise KeyboardInterrupt  # ends a sweep too

    arguments = command_line.parse(sys.argv[1:])
    sys.argv[1:] = arguments.for_hydra()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors in place of exiting
    try:
        run_job()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        terminal.mistake(command_line.explain(error, arguments))
        return EXIT_CODES["invalid"]
    except OSError as error:
        terminal.mistake(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return EXIT_CODES["error"]
    if not exit_codes and not arguments.only_asks:
        terminal.mistake("this sweep has no jobs")
        return EXIT_CODES["invalid"]
    return max(exit_codes, default=0)
