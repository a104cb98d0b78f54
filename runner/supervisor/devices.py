"""`python -m runner devices`: for every device, whether it is usable here, why not, and what it supports."""

import argparse
import dataclasses
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import open_dict
from rich.text import Text

from runner.config import command_line
from runner.config.plan import Plan, make_plan
from runner.errors import InvalidInput, JobError, describe, suggest
from runner.host.limits import cores
from runner.protocol import events
from runner.protocol.result import EXIT_CODES, Placement, Result
from runner.reports import terminal, wording
from runner.reports.layout import Table
from runner.reports.progress import Progress
from runner.supervisor.signals import Interruption
from runner.supervisor.supervise import JobContext, run_worker_task

TIMEOUT_S = 180
AT_ONCE = min(cores(), 4)  # each loads torch


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner devices", description="Try each device in its own environment.")
    parser.add_argument("--config-dir", help="a folder with devices of your own")
    parser.add_argument("names", nargs="*", help="by default, all")
    options = parser.parse_args(argv)
    arguments = command_line.parse(["--config-dir", options.config_dir] if options.config_dir else [])
    with tempfile.TemporaryDirectory() as folder, Interruption() as interruption, Progress() as progress:
        with command_line.first_job(arguments):
            known = GlobalHydra.instance().config_loader().get_group_options("device")
            plans = {name: _plan(name, known, Path(folder)) for name in options.names or known}
        progress.show("Trying each device")
        context = JobContext(interruption, Progress(quiet=True))
        with ThreadPoolExecutor(AT_ONCE) as pool:
            rows = list(pool.map(lambda name: _row(name, plans[name], context), plans))
    if interruption.signal:
        return EXIT_CODES["interrupted"]
    table = Table("device", "usable", "what was found, or why not", "supports")
    for row in rows:
        table.add_row(*row)
    terminal.console().print(table)
    return 0


def _plan(name: str, known: list[str], folder: Path) -> Plan | str:
    """The plan for probing the device, or a message that says what is wrong with its config."""
    if name not in known:
        raise InvalidInput(f"there is no device {name!r}. {suggest(name, known)}")
    overrides = [f"device={command_line.quoted(name)}", "device.stand_in=null", f"timeout={TIMEOUT_S}"]
    try:
        config = hydra.compose("config", overrides, return_hydra_config=True)
        with open_dict(config):
            run = config.pop("hydra")
        run.runtime.output_dir = tempfile.mkdtemp(dir=folder)
        return dataclasses.replace(make_plan(config, run), board=None)
    except (JobError, HydraException, yaml.YAMLError) as error:
        return describe(error)


def _row(name: str, plan: Plan | str, context: JobContext) -> tuple[str | Text, ...]:
    if isinstance(plan, str):
        return name, Text("no", "red"), plan, ""
    result = Result(Placement(name), "", "")
    features: list[str] = []

    def on_event(event: events.Event) -> None:
        event.apply(result)
        if isinstance(event, events.Names):
            features[:] = event.names

    run_worker_task("probe_device", plan, result, context, on_event)
    if result.verdict != "passed":
        return name, Text("no", "red"), result.message or "", ", ".join(features)
    return name, Text("yes", "green"), wording.environment_line(result), ", ".join(features)
