"""Reading results back: one file, one job's folder, or a sweep's."""

import csv
import dataclasses
import functools
import io
import itertools
import json
import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError, model_validator

from runner.errors import InvalidInput, describe, listing, raising, require_known_format
from runner.protocol.result import FORMAT, TENSORS, Result, decisive_settings, without_non_finite
from runner.storage.files import read_text, walk, write_text

# Each has a result's fields. If a folder holds several, the first of them counts.
NOT_RUN, RESULT, PENDING = JOB_FILES = ("not_run.json", "result.json", "pending.json")
JOB_TEXTS = (RESULT, "worker.log", TENSORS, "predictions.csv", "generated.csv")  # for people to open
# The columns of tensors.csv that the reports need.
TENSOR_TEXTS = ("check", "tensor", "module", "phase", "result", "worst_index", "worst_device", "worst_reference")
TENSOR_FIGURES = ("error", "limit", "scale_error", "scale_limit", "element_error", "element_limit")
_RESULT_TYPE = TypeAdapter(Result)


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


def _with_zone(time: str) -> str:
    if not datetime.fromisoformat(time).tzinfo:
        raise ValueError("it has no time zone")
    return time


class _Guess(BaseModel):
    index: int
    label: Any
    probability: float | None
    score: float | None = None


class _Prediction(BaseModel):
    input: Any
    top5: list[_Guess] = Field(min_length=1)
    reference_top5: list[_Guess] | None

    @model_validator(mode="after")
    def _has_both_sides_of_each_rank(self) -> Self:
        if self.reference_top5 and len(self.reference_top5) != len(self.top5):
            raise ValueError("reference_top5 has another length than top5")
        return self


class _Generated(BaseModel):
    prompt: str
    text: str
    reference_text: str | None


class _Operator(BaseModel):
    source: Any
    ms: float | None
    share: float | None


class _Evaluation(BaseModel):
    step: FiniteFloat


class _Config(BaseModel):
    choice: dict[str, Any] = {}
    mode: dict[str, Any] = {}
    device: dict[str, Any] = {}


class _Weights(BaseModel):
    source: str


class _Provenance(BaseModel):
    timed_steps: int | None = None
    weights: _Weights | None = None
    inputs: dict[str, str] | None = None
    fallbacks: list[str] | None = None
    at_fault_reason: str | None = None


class _LayerCost(BaseModel):
    module: str
    error: float | None


class _Quantization(BaseModel):
    output_error: float | None
    top1_agreement: float | None
    layers: list[_LayerCost]


class _Details(BaseModel):
    """What the reports need of the fields that a Result holds as plain dicts and texts."""

    predictions: list[_Prediction] = []
    generated: list[_Generated] = []
    evaluations: list[_Evaluation] = []
    started_at: Annotated[str, AfterValidator(_with_zone)] | None = None
    finished_at: Annotated[str, AfterValidator(_with_zone)] | None = None
    profile: list[_Operator] = []
    quantization: _Quantization | Annotated[dict[str, Any], Field(max_length=0)] = {}
    config: _Config = _Config()
    provenance: _Provenance = _Provenance()


def write_result(result: Result, path: Path) -> None:
    fields = without_non_finite(dataclasses.asdict(result))
    write_text(path, json.dumps({"format": result.format, **fields}, indent=2, allow_nan=False) + "\n")


def read_result(path: Path) -> Result:
    try:
        fields = json.loads(read_text(path))
        require_known_format(path, fields["format"], FORMAT)
        # A number that was not finite is stored as null.
        for curve in (fields["losses"], *fields.get("loss_curves", {}).values()):
            curve[:] = [math.nan if x is None else x for x in curve]
        fields["metrics"] = {name: math.nan if x is None else x for name, x in fields["metrics"].items()}
        _Details.model_validate(fields, strict=True)  # since the Result keeps these as they are
        return _RESULT_TYPE.validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInput(f"{path} is no result: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidInput(f"cannot read the result {path}: {describe(error)}") from error


def read_entry(folder: Path) -> Entry:
    file = next((folder / name for name in JOB_FILES if (folder / name).exists()), folder / RESULT)
    return Entry(file, read_result(file))


def read_sweep(root: Path) -> tuple[list[Entry], list[str]]:
    """Every job under `root`, and what is wrong with each result that cannot be read."""
    entries, unreadable = [], []
    for folder, subfolders, names in walk(root, follow_links=False, hidden=False):
        subfolders[:] = [name for name in subfolders if name != "mlruns"]  # MLflow's artifacts are copies
        if set(names) & set(JOB_FILES):
            subfolders.clear()
            try:
                entries.append(read_entry(folder))
            except InvalidInput as error:
                unreadable.append(describe(error))
    return entries, unreadable


def read_tensors(folder: Path) -> list[dict[str, str]]:
    """Also as a spreadsheet saves it, with semicolons and decimal commas."""
    if not (path := folder / TENSORS).exists():
        return []
    text = read_text(path)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter, restkey="", restval="")
    with raising(InvalidInput, f"cannot read {path}", ValueError, csv.Error):
        if missing := {*TENSOR_TEXTS, *TENSOR_FIGURES} - set(reader.fieldnames or ()):
            raise InvalidInput(f"{path} is not as the job wrote it: its first row lacks {listing(missing)}")
        rows = [{name: cell for name, cell in row.items() if name} for row in reader if row["result"]]
        for row, name in itertools.product(rows, TENSOR_FIGURES):
            row[name] = row[name] if delimiter == "," else row[name].replace(",", ".")
            float(row[name] or 0)
    return rows


def highest_exit_code(entries: list[Entry]) -> int:
    return max((entry.result.exit_code for entry in entries if not entry.result.known_failure), default=0)
