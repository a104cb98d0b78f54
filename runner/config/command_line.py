"""Overrides as people type them, and what to tell them when Hydra refuses one."""

import argparse
import dataclasses
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.declarations import declared_names, without_declarations
from runner.config.schema import TEXT_NAMES
from runner.errors import InvalidInput, suggest
from runner.protocol.job import GROUPS as JOB_GROUPS
from runner.storage.files import read_text

GROUPS = (*JOB_GROUPS, "experiment")
LAUNCHERS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}  # with their plug-ins
ESCAPE_ADVICE = r"${...} is an interpolation. To keep it as text, write \${...}"
OPEN_ENDED = ("model.transform_args.", "optimizer.args.", "device.env", "device.options")
MANY_NAMES = re.compile(r"[*?\[]|(^|,)\s*['\"]?[@!]")  # a wildcard or a list file, expanded before Hydra runs
NOT_A_NAME = re.compile(r"(^|,)([-+.\d][-+.\de_]*|true|false)(,|$)", re.IGNORECASE)  # Hydra crashes on it for a group


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's class refuses UTF-16, and misses a header after a byte order mark. The registry needs the same name."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.is_file():
            return super().load_config(config_path)
        stream = io.StringIO(text := read_text(file))
        stream.name = str(file)  # for a syntax error's message
        return ConfigResult(self.provider, self.full_path(), OmegaConf.load(stream), self._get_header_dict(text))


SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    flags: list[str]
    config_dir: str | None
    config_name: str
    sweep: bool
    only_asks: bool  # for help or the config, so that no job runs


def parse(argv: list[str]) -> Arguments:
    overrides = [argument for argument in argv if re.match(r"[+~]*[\w.@/][\w.@/-]*=|~\w[\w.@/-]*$", argument)]
    flags = [argument for argument in argv if argument not in overrides]
    if keyless := [flag for flag in flags if flag.startswith("=")]:
        raise InvalidInput(f"{keyless[0]!r} has no key. Write key=value, without spaces")
    parser = argparse.ArgumentParser(prog="runner", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", "--info", "-i", "--help", "-h", "--hydra-help", "-sc", nargs="*", dest="asks")
    known, _ = parser.parse_known_args(flags)
    sweep = known.multirun or "hydra.mode=MULTIRUN" in overrides
    spelled = [_spell(override, sweep, known.config_dir) for override in overrides]
    return Arguments(spelled, flags, known.config_dir, known.config_name, sweep, known.asks is not None)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def without_interpolation(text: str) -> str:
    """Escaped for OmegaConf, which would resolve `${...}`, and reads the backslashes before it in pairs."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


@contextmanager
def first_job(arguments: Arguments) -> Iterator[DictConfig]:
    """The config of a sweep's first job, `hydra` included. Within the block, Hydra knows the user's folders."""
    GlobalHydra.instance().clear()
    with hydra.initialize_config_module("runner.conf", version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        if arguments.config_dir:
            folder = f"file://{Path(arguments.config_dir).absolute()}"
            loader.get_search_path().prepend("command-line", folder, SearchPathQuery("schema"))  # where Hydra puts it
            loader.repository.initialize_sources(loader.get_search_path())  # type: ignore[attr-defined]
        firsts = []
        for override in arguments.overrides:
            if not override.startswith("model.name="):  # it may be a wildcard, and decides nothing else
                firsts += _with_first_value(OverridesParser.create(loader).parse_overrides([override])[0])
        yield hydra.compose(arguments.config_name, firsts, return_hydra_config=True)


def _with_first_value(override: Override) -> list[str]:
    """Empty if it sweeps over nothing."""
    key, value = override.get_key_element(), override.value()
    if isinstance(value, IntervalSweep):
        return [f"{key}={value.start}"]
    if override.is_sweep_override():
        return [f"{key}={each}" for each in override.sweep_string_iterator()][:1]
    return [str(override.input_line)]


def config_asks_for_sweep(argv: list[str]) -> bool:
    """Whether a YAML file sets `hydra.mode` to MULTIRUN."""
    arguments = parse([*argv, "--multirun"])
    if not (arguments.config_dir or any(each.startswith("hydra.searchpath") for each in arguments.overrides)):
        return False
    with suppress(HydraException), first_job(arguments) as first:  # running it will say what is wrong
        return bool(first.hydra.mode == RunMode.MULTIRUN)
    return False


def explain(error: Exception, arguments: Arguments) -> str:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, typed = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and typed in LAUNCHERS:
            return f"hydra/launcher={typed} is not installed: pip install hydra-{LAUNCHERS[typed]}-launcher"
        if (group, typed) == ("hydra/sweeper", "optuna"):
            return "hydra/sweeper=optuna is not installed: pip install hydra-optuna-sweeper"
        return f"there is no {group} {typed!r}. {suggest(typed, error.options)}"
    if isinstance(error, OverrideParseException) and "=" not in error.override:
        return f"{error.override!r} is neither a command nor of the form key=value. Try --help."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return f"there is no key {unknown[1]!r}. {_advice(unknown[1], arguments)}"
    message = " ".join(str(error).partition("Config search path")[0].split())
    return f"{message}. {ESCAPE_ADVICE}" if "${" in message else message


def _spell(override: str, sweep: bool, config_dir: str | None) -> str:
    """The override in Hydra's grammar, which rejects `~/x`, brackets and non-ASCII letters unless they are quoted."""
    key, equals, value = override.partition("=")
    if not equals or (key == "model.name" and MANY_NAMES.search(value)):
        return override
    if key.lstrip("+").startswith("tags."):  # text, even if it looks like a number, as the commit 0123e45 does
        is_quoted = re.fullmatch(r"""(['"])(\\.|(?!\1)[^\\])*\1""", value, re.DOTALL)
        return f"++{key.lstrip('+')}={value if is_quoted else quoted(without_interpolation(value))}"
    if key.lstrip("+") in GROUPS and NOT_A_NAME.search(value):
        return f"{key}={','.join(map(quoted, value.split(',')))}"
    names = key.lstrip("+").split(".")
    in_declared_dict = names[1:] and key[0].isalpha() and names[1] in declared_names(["dict"], config_dir)
    if key.startswith(OPEN_ENDED) or in_declared_dict:
        key = f"++{key}"
    parts = value.split(",") if sweep else [value]
    try:
        [parsed] = OverridesParser.create().parse_overrides([override])
    except HydraException:
        return f"{key}={','.join(map(quoted, parts))}"
    # Outside a sweep, commas, brackets and a space at the end are part of a path or a text.
    is_taken_apart = parsed.is_sweep_override() or isinstance(parsed.value(), list | dict) or value.endswith(" ")
    if is_taken_apart and not sweep and _holds_text(names, config_dir):
        return f"{key}={quoted(value)}"
    is_argument = names[2:] and names[1] not in ("env", "run", "sweep")  # such as model.args.path, which has no type
    if re.search(r"""['"(\[{\\]""", value) or is_argument or not any(map(_is_respelled, parts)):
        return f"{key}={value}"
    if key == "model.name" or _holds_text(names, config_dir):
        parts = [quoted(part) if _is_respelled(part) else part for part in parts]
    return f"{key}={','.join(parts)}"


def _holds_text(names: list[str], config_dir: str | None) -> bool:
    if names[-1] in TEXT_NAMES or names[:-1] == ["device", "env"]:
        return True
    return names[-1] in declared_names(["path", "str"], config_dir)


def _is_respelled(text: str) -> bool:
    """Whether Hydra reads it as a number that prints otherwise, as 3.10 does.

    Quoting any other number would change the names of a sweep's folders.
    """
    if not re.fullmatch(r"[-+.\w]+", text, re.ASCII):
        return False
    value = OverridesParser.create().parse_override(f"key={text}").value()
    return type(value) in (int, float) and str(value) != text


def _advice(key: str, arguments: Arguments) -> str:
    # For a sweep, only the first option of each group is looked at.
    choices = [each for each in arguments.overrides if each.partition("=")[0] in (*GROUPS, "hydra/launcher")]
    with first_job(dataclasses.replace(arguments, overrides=choices)) as first:
        config = without_declarations(OmegaConf.to_container(first))
        keys = {each for each in _keys(config) if each.startswith("hydra.") == key.startswith("hydra.")}
    if key in keys:
        return f"Not every {key.partition('.')[0]} of this sweep has it."
    return suggest(key, keys | set(GROUPS))


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        if isinstance(value, dict) and value:
            yield from _keys(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield prefix + name
