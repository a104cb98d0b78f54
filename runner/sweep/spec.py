"""From a command line to the sweep that it asks for."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from runner.config.command_line import Arguments, quoted
from runner.config.plan import default_launch, plain_config
from runner.config.schema import validate_policy
from runner.errors import InvalidInput
from runner.storage.secrets import SECRETS
from runner.sweep import model_names

# Each job reads these from its own config, but only one value can hold for the sweep.
UNSWEEPABLE = ("known_failures", "tracking", "objective", "tags.", "hydra.")
OPTIMIZERS = ("OptunaSweeper", "NevergradSweeper", "AxSweeper")


@dataclass(frozen=True)
class SweepSpec:
    """A sweep as the command line asks for it."""

    folder: Path
    jobs: int
    is_grid: bool  # otherwise the sweeper chooses the jobs, and their number is an estimate
    swept: dict[str, str]  # each key that varies, with its values
    launcher: Any  # the config's `hydra.launcher`
    known_failures: Path | None
    tracking: bool
    objective: str | None


def make_spec(arguments: Arguments, first: DictConfig) -> tuple[SweepSpec, Arguments]:
    """`first` is the first job's config. Also returns the arguments for Hydra, with the names spelled out."""
    config = plain_config(first, first.hydra.runtime.choices)
    SECRETS.learn(config)
    overrides = [_with_model_names(override, first) for override in arguments.overrides]
    in_config = [f"{key}={value}" for key, value in (first.hydra.sweeper.get("params") or {}).items()]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    parsed = {override.key_or_group: override for override in parser.parse_overrides([*in_config, *overrides])}
    values = {key: list(each.sweep_string_iterator()) for key, each in parsed.items() if each.is_discrete_sweep()}
    if not (jobs := math.prod(map(len, values.values()))):
        raise InvalidInput(f"this sweep has no jobs: {min(values, key=lambda key: len(values[key]))} matches nothing")
    intervals = {
        key: str(each.input_line).partition("=")[2] for key, each in parsed.items() if each.is_interval_sweep()
    }
    swept = SECRETS.masked({key: ",".join(each) for key, each in values.items() if each[1:]} | intervals)
    for key in swept:
        if key.startswith(UNSWEEPABLE):
            raise InvalidInput(f"{key} takes one value for the whole sweep")
    folder = Path(first.hydra.sweep.dir).expanduser().absolute()
    policy = validate_policy(config)
    known = Path(policy.known_failures).expanduser() if policy.known_failures else None
    pinned = [*overrides, f"hydra.sweep.dir={quoted(str(folder))}"]  # the default reads the clock
    sweeper = first.hydra.sweeper._target_.rpartition(".")[2]
    if sweeper in OPTIMIZERS and not policy.objective:
        raise InvalidInput("this sweeper needs a metric to optimize; add one, such as objective=loss")
    jobs = first.hydra.sweeper.get("n_trials") or jobs
    is_grid = sweeper == "BasicSweeper"
    spec = SweepSpec(folder, jobs, is_grid, swept, first.hydra.launcher, known, policy.tracking, policy.objective)
    return spec, dataclasses.replace(arguments, overrides=pinned)


def _with_model_names(override: str, first: DictConfig) -> str:
    key, _, value = override.partition("=")
    if key != "model.name" or not model_names.needs_expanding(value):
        return override
    model = {name: first.model.get(name) for name in ("_target_", "task")}
    return f"{key}={','.join(map(quoted, model_names.expand(value, model, default_launch(first))))}"
