"""Overrides as people type them, and what to tell them when Hydra refuses one."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from runner.errors import suggest

GROUPS = ("device", "model", "mode", "data", "optimizer", "experiment")
OPEN_ENDED = ("device.env", "device.options")
# Keys that hold a path or text, in which a comma is no sweep unless the command is one.
TEXT_KEY = re.compile(r"device\.env\..+|.+\.(path|checkpoint|cache_dir|python|activate|option_json|dir)")


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    flags: list[str]
    config_dir: str | None
    only_asks: bool  # for help or the config, so that no job runs

    def for_hydra(self) -> list[str]:
        return [*self.overrides, *self.flags]


def parse(argv: list[str]) -> Arguments:
    overrides = [argument for argument in argv if re.match(r"[+~]*[\w.@/]+=", argument)]
    flags = [argument for argument in argv if argument not in overrides]
    parser = argparse.ArgumentParser(prog="runner", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", "--info", "-i", "--help", "-h", "--hydra-help", "-sc", nargs="*", dest="asks")
    known, _ = parser.parse_known_args(flags)
    spelled = [_spell(override, known.multirun) for override in overrides]
    return Arguments(spelled, flags, known.config_dir, known.asks is not None)


def explain(error: Exception, arguments: Arguments) -> str:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, typed = error.missing_cfg_file.rpartition("/")
        return f"there is no {group} {typed!r}. {suggest(typed, error.options)}"
    if isinstance(error, OverrideParseException) and "=" not in error.override:
        return f"{error.override!r} is neither a command (ui) nor of the form key=value. Try --help."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return f"there is no key {unknown[1]!r}. {_advice(unknown[1], arguments)}"
    return " ".join(str(error).partition("Config search path")[0].split())


def _spell(override: str, sweep: bool) -> str:
    """The override in Hydra's grammar, which rejects `~/x`, brackets and non-ASCII letters unless they are quoted."""
    key, _, value = override.partition("=")
    is_text = TEXT_KEY.fullmatch(key.lstrip("+"))
    if key.startswith(OPEN_ENDED):
        key = f"++{key}"
    try:
        [parsed] = OverridesParser.create().parse_overrides([override])
        if sweep or not (is_text and (parsed.is_sweep_override() or isinstance(parsed.value(), list | dict))):
            return f"{key}={value}"
    except HydraException:
        pass
    parts = value.split(",") if sweep else [value]
    return f"{key}={','.join(QuotedString(part, Quote.single).with_quotes() for part in parts)}"


def _advice(key: str, arguments: Arguments) -> str:
    # A sweep's first options stand for the others.
    choices = [override.partition(",")[0] for override in arguments.overrides if override.partition("=")[0] in GROUPS]
    if arguments.config_dir:
        choices.append(_spell(f"hydra.searchpath=['file://{Path(arguments.config_dir).absolute()}']", sweep=False))
    GlobalHydra.instance().clear()
    with hydra.initialize_config_module("runner.conf", version_base="1.3"):
        keys = set(_keys(OmegaConf.to_container(hydra.compose("config", choices))))
    if key in keys:
        return f"Not every {key.partition('.')[0]} of this sweep has it."
    return suggest(key, keys | set(GROUPS))


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        if isinstance(value, dict) and value:
            yield from _keys(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield prefix + name
