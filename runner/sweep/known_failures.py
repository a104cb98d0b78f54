"""The file of known failures and skips."""

import fnmatch
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner.errors import InvalidInput, suggest
from runner.protocol.result import EXIT_CODES, Result, settings_of
from runner.storage.files import read_text

FAILURES = set(EXIT_CODES) - {"passed", "interrupted", "skipped"}
USUAL_FAILURES = FAILURES - {"unavailable", "mismatch"}  # those two are about the machine, and say nothing about a job


@dataclass(frozen=True)
class KnownFailure:
    """One entry. Each key of `selects` is a config key, with the wildcards of which its value must match one."""

    place: str
    selects: dict[str, list[str]]
    reason: str
    skip: bool
    verdicts: list[str]  # the failures that it covers

    def selects_job(self, result: Result) -> bool:
        values = {key: [_as_text(value)] for key, value in settings_of(result.asked_config).items()}
        values.setdefault("model", []).append(result.model)  # as reports name it
        return all(
            any(fnmatch.fnmatchcase(value, pattern) for value in values.get(key, []) for pattern in patterns)
            for key, patterns in self.selects.items()
        )

    def applies_to(self, result: Result) -> bool:
        return result.verdict in ("passed", *self.verdicts) and self.selects_job(result)


def read_known(path: Path) -> list[KnownFailure]:
    try:
        entries = yaml.safe_load(read_text(path)) or []
    except yaml.YAMLError as error:
        raise InvalidInput(f"{path} is not valid YAML (a wildcard may need quotes): {error}") from error
    if not isinstance(entries, list):
        raise InvalidInput(f"{path} must be a list of entries such as: - {{model.name: vit_*, reason: ...}}")
    return [_entry(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, start=1)]


def _entry(fields: Any, place: str) -> KnownFailure:
    if not isinstance(fields, dict) or not str(fields.get("reason") or "").strip():
        raise InvalidInput(f"{place} needs a reason")
    reason = " ".join(str(fields.pop("reason")).split())
    skip = fields.pop("skip", False)
    if not isinstance(skip, bool):
        raise InvalidInput(f"{place}: skip is {skip!r}, but must be true or false")
    verdicts = _listed(fields.pop("verdict", []))
    if unknown := sorted(set(verdicts) - FAILURES):
        raise InvalidInput(f"{place}: {unknown[0]!r} is not the verdict of a failure. {suggest(unknown[0], FAILURES)}")
    if not fields:
        raise InvalidInput(f"{place} would match every job; add a key such as model.name or device")
    selects = {key: _listed(value) for key, value in settings_of(fields).items()}
    return KnownFailure(place, selects, reason, skip, verdicts or sorted(USUAL_FAILURES))


def _listed(value: Any) -> list[str]:
    return [_as_text(item) for item in (value if isinstance(value, list) else [value])]


def _as_text(value: Any) -> str:
    """As on the command line."""
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
