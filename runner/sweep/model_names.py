"""`model.name` as wildcards or a list file, expanded before Hydra sees it."""

import difflib
import fnmatch
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.config.command_line import MANY_NAMES
from runner.config.plan import Launch
from runner.errors import DeviceUnavailable, InvalidInput, JobError
from runner.protocol.events import Event, Finished, Names
from runner.storage.files import read_text
from runner.supervisor.process import run_worker
from runner.supervisor.signals import Interruption

WILDCARD = re.compile(r"[*?\[]")
COMMA_BETWEEN_NAMES = re.compile(r",(?![^\[]*\])")


def needs_expanding(value: str) -> bool:
    return bool(MANY_NAMES.search(value)) or value.startswith("glob(")


def expand(value: str, model: dict[str, Any], launch: Launch) -> list[str]:
    """Names, wildcards and `@FILE`s, separated by commas. One that starts with `!` takes names out again.

    `model` is that group's config.
    """
    known = functools.cache(lambda: _known_names(model, launch))
    names: dict[str, None] = {}
    for item in _items(value):
        pattern = item.removeprefix("!")
        if pattern != item:
            names = {name: None for name in names if not fnmatch.fnmatchcase(name, pattern)}
        else:
            names |= dict.fromkeys(_matching(pattern, known()) if WILDCARD.search(pattern) else [pattern])
    if not names:
        raise InvalidInput(f"model.name={value} names no model, so this sweep has no jobs")
    return list(names)


def _items(value: str) -> Iterator[str]:
    if glob := re.fullmatch(r"glob\((?:include=)?(.*?)(?:,\s*exclude=(.*))?\)", value):  # Hydra's spelling
        wanted, unwanted = (_split(re.sub(r"^\[(.*)\]$", r"\1", part or "")) for part in glob.groups())
        yield from [*wanted, *(f"!{pattern}" for pattern in unwanted)]
        return
    for item in _split(value):
        if item.startswith("@"):
            yield from _listed(Path(item[1:]).expanduser())
        else:
            yield item


def _split(text: str) -> list[str]:
    return [item for part in COMMA_BETWEEN_NAMES.split(text) if (item := part.strip().strip("'\""))]


def _listed(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        items = _split(line.partition("#")[0])
        if len(items) > 1 or any(re.search(r"[\s;]", item) for item in items):
            raise InvalidInput(f"{path}, line {number}: {line.strip()!r} is not one model name or wildcard")
        yield from items


def _matching(pattern: str, known: list[str]) -> list[str]:
    """A pattern with a dot matches names with the tag of their weights; any other matches architectures."""
    candidates = [name for name in known if ("." in name) == ("." in pattern)]
    if matched := [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]:
        return matched
    nearest = ", ".join(difflib.get_close_matches(pattern, candidates, cutoff=0))
    raise InvalidInput(f"no model matches {pattern!r}. Nearest names: {nearest}.")


def _known_names(model: dict[str, Any], launch: Launch) -> list[str]:
    events: list[Event] = []
    task = json.dumps([model["_target_"], model.get("task")])
    ending = run_worker(launch, task, None, Path(os.devnull), events.append, Interruption())
    if errors := [event for event in events if isinstance(event, Finished) and event.verdict != "passed"]:
        raise (DeviceUnavailable if errors[0].verdict == "unavailable" else InvalidInput)(errors[0].message)
    if ending.cause != "verdict":
        last_line = ending.stderr.strip().rpartition("\n")[2]
        raise JobError(f"cannot list the models: {last_line}")
    return [name for event in events if isinstance(event, Names) for name in event.names]
