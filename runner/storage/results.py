"""Reading results back: one file, one job's folder, or a sweep's."""

import csv
import dataclasses
import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from runner.errors import InvalidInput, describe
from runner.protocol.result import FORMAT, TENSORS, Result, decisive_settings, without_non_finite
from runner.storage.files import walk, write_text

# Each has a result's fields. If a folder holds several, the first of them counts.
NOT_RUN, RESULT, PENDING = JOB_FILES = ("not_run.json", "result.json", "pending.json")


@dataclass(frozen=True)
class Entry:
    file: Path
    result: Result

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def has_result(self) -> bool:
        return self.file.name == RESULT

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return decisive_settings(self.result.asked_config)


class _Guess(BaseModel):
    index: int
    label: Any
    probability: float | None


class _Prediction(BaseModel):
    input: Any
    top5: list[_Guess] = Field(min_length=1)
    reference_top5: list[_Guess] | None = None


class _Generated(BaseModel):
    prompt: str
    text: str
    reference_text: str | None


class _Operator(BaseModel):
    source: Any
    ms: float | None
    share: float | None


class _Rows(BaseModel):
    """What the reports need of the fields that a Result holds as plain dicts."""

    predictions: list[_Prediction] = []
    generated: list[_Generated] = []
    started_at: AwareDatetime | None = None
    finished_at: AwareDatetime | None = None
    profile: list[_Operator] = []


def write_result(result: Result, path: Path) -> None:
    fields = without_non_finite(dataclasses.asdict(result))
    write_text(path, json.dumps({"format": result.format, **fields}, indent=2, allow_nan=False) + "\n")


def read_result(path: Path) -> Result:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        if fields["format"] > FORMAT:
            raise InvalidInput(f"{path} has format {fields['format']}, from a newer runner; this one reads {FORMAT}")
        # A number that was not finite is stored as null.
        for curve in (fields["losses"], *fields.get("loss_curves", {}).values()):
            curve[:] = [math.nan if x is None else x for x in curve]
        fields["metrics"] = {name: math.nan if x is None else x for name, x in fields["metrics"].items()}
        _Rows.model_validate(fields)
        return _results().validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInput(f"{path} is no result: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidInput(f"cannot read the result {path}: {describe(error)}") from error


def read_entry(folder: Path) -> Entry:
    file = next((folder / name for name in JOB_FILES if (folder / name).exists()), folder / RESULT)
    return Entry(file, read_result(file))


def read_sweep(root: Path) -> tuple[list[Entry], list[str]]:
    """Every job under `root`, and what is wrong with each result that cannot be read."""
    entries, unreadable = [], []
    for folder, subfolders, names in walk(root, follow_links=False):
        # MLflow's artifacts are copies.
        subfolders[:] = [name for name in subfolders if name != "mlruns" and not name.startswith(".")]
        if set(names) & set(JOB_FILES):
            subfolders.clear()
            try:
                entries.append(read_entry(folder))
            except InvalidInput as error:
                unreadable.append(describe(error))
    return entries, unreadable


@functools.cache
def _results() -> TypeAdapter[Result]:
    return TypeAdapter(Result)


def read_tensors(folder: Path) -> list[dict[str, str]]:
    if not (folder / TENSORS).exists():
        return []
    with (folder / TENSORS).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def highest_exit_code(entries: list[Entry]) -> int:
    return max((entry.result.exit_code for entry in entries if not entry.result.known_failure), default=0)
