"""What a job found: the content of result.json."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Iterator, Literal, Mapping, TypedDict

from runner.errors import Phase, Stage, Verdict
from runner.protocol.job import ADDED_DEFAULTS, INCIDENTAL
from runner.protocol.optimizer import UpdateSite

FORMAT = 1

TENSORS = "tensors.csv"
# The checks that may compile a program of their own, with the modes that run them. Each is the function `check` in
# the module of its name under runner/checks.
ISOLATED_CHECKS = {
    "layers": ("infer", "train", "generate"),
    "update": ("train",),
    "randomness": ("train",),
    "gradients": ("train",),
    "arguments": ("infer", "train", "generate"),
}
# `matched` needs each of these that is due.
COMPARISONS = (
    "replacement",
    "sharding",
    "parity",
    "shapes",
    *ISOLATED_CHECKS,
    "hard_inputs",
    "quantizer",
    "end_of_run",
    "evaluation",
)
LOCATABLE = ("parity", "shapes", "layers", "update", "loss_curve")  # after their failure `locate=true` searches
ON_A_SECOND_PROGRAM = "checked on a second program"  # begins the note of a check that could not use the job's own

Evidence = Literal["matched", "ran", "compiled", "lowered"]
Culprit = Literal["device", "exporter", "replacement", "unknown"]

EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "invalid": 2, "unavailable": 3}
EXIT_CODES.update({"error": 4, "crashed": 4, "timeout": 4, "mismatch": 5, "interrupted": 130, "skipped": 0})


@dataclass(frozen=True)
class Check:
    passed: bool | None
    value: float | None = None
    limit: float | None = None
    reason: str | None = None  # why it failed or was not run; on a pass, what `value` measures
    notes: list[str] = field(default_factory=list)  # what it left out, or did differently
    largest_error: float | None = None  # these three are relative L2 errors, over all the tensors that it judged
    widest_limit: float | None = None
    median_limit: float | None = None
    due: bool = True  # false if it does not apply to the job, or the user has switched it off
    judged: int | None = None  # the number of tensors that it judged
    unjudged: int | None = None  # and of those that were too noisy for that
    needed: bool = True  # false if it is not due because it could not have failed

    @property
    def status(self) -> str:
        if self.passed is None:
            return "not run" if self.needed else "not needed"
        return "passed" if self.passed else "failed"

    @classmethod
    def not_run(cls, reason: str) -> Check:
        """It applies to the job, and could not be made."""
        return cls(passed=None, reason=reason)

    @classmethod
    def not_due(cls, reason: str) -> Check:
        return cls(passed=None, reason=reason, due=False)

    @classmethod
    def not_needed(cls, reason: str) -> Check:
        return cls(passed=None, reason=reason, due=False, needed=False)


@dataclass(frozen=True)
class Placement:
    requested: str
    executed_on: str | None = None
    stand_in: bool = False


@dataclass(frozen=True)
class Crash:
    """What is known about a worker that died or hung."""

    signal: str | None
    exit_status: int | None
    stack: str
    stderr_tail: list[str]


@dataclass(frozen=True)
class Suspect:
    """A module that was tested by itself."""

    module: str
    type: str
    wrong: bool | None  # None if it could not be judged
    error: float | None = None  # as parity measures it
    limit: float | None = None


@dataclass(frozen=True)
class Located:
    module: str  # as `named_modules` gives it; empty for the whole model
    type: str
    phase: Phase | None
    error: float | None  # None where it does not compile, or gives no finite values
    alone: bool  # false if it is only the smallest wrong module around parts that are each right
    message: str
    tried: list[Suspect] = field(default_factory=list)
    operator: str | None = None  # or the smallest group that fails, joined by " + "
    others: list[str] = field(default_factory=list)  # the other wrong modules


class WeightsProvenance(TypedDict):
    source: str
    sha256: str
    woken: bool  # parameters that start at zero were given random values


class DataProvenance(TypedDict, total=False):
    source: str
    examples: int
    batch_size: int
    first_batch_sha256: str
    evaluated_on: str
    skipped: list[str]
    preprocessing: dict[str, Any]
    tokenizer: str  # its folder or hub id, or "bytes" for a model that has none


@dataclass(frozen=True)
class Provenance:
    """The core's entries in a result's `provenance`. A device adds its own `details` beside them."""

    hardware: str | None = None
    platform: str | None = None
    threads: int | None = None
    arithmetic: str | None = None
    reference_device: str | None = None  # where the reference ran
    weights: WeightsProvenance | None = None
    data: DataProvenance | None = None
    inputs: dict[str, str] | None = None  # the type and shape of each tensor of the batch
    shapes: dict[str, dict[str, str]] | None = None  # the same for each further shape, by its title
    seed: int | None = None
    asked_batch_size: int | None = None  # if the data has a batch size of its own
    fp8_layers: int | None = None
    executable: dict[str, str] | None = None  # the path of the file that ran, and the versions that compiled it
    fallbacks: list[str] | None = None
    update: UpdateSite | None = None  # where the optimizer's update ran
    at_fault: Culprit | None = None  # for a failed comparison, given our graph or a replacement
    at_fault_reason: str | None = None  # the evidence for that, and what to do
    resumed: dict[str, str | int] | None = None  # from which checkpoint, and at which step
    resumable: bool | None = None  # the job's folder has a checkpoint to continue from
    timed_steps: int | None = None
    withheld: str | None = None  # why there is no speed-up, though it was measured
    beside_other_jobs: bool | None = None
    varied: str | None = None  # its values of the keys that its sweep varies
    command: str | None = None  # that repeats the job

    @classmethod
    def of(cls, result: Result) -> Provenance:
        return cls(**{each.name: result.provenance.get(each.name) for each in dataclasses.fields(cls)})

    def entries(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass
class Result:
    device: Placement
    model: str
    mode: str
    format: int = FORMAT
    verdict: Verdict = "crashed"  # until the worker says otherwise
    evidence: Evidence | None = None
    stage: Stage | None = "setup"
    message: str | None = None
    checks: dict[str, Check] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    generated: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    crash: Crash | None = None
    located: Located | None = None
    loss_curves: dict[str, list[float]] = field(default_factory=dict)
    profile: list[dict[str, Any]] = field(default_factory=list)
    executable: str | None = None  # the file that the job wrote
    cache_hit: bool = False
    mlflow_run_id: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    known_failure: str | None = None  # the reason that a sweep's list gives
    evaluations: list[dict[str, float | None]] = field(default_factory=list)  # during training, each with its `step`
    tags: dict[str, str] = field(default_factory=dict)
    started_at: str | None = None  # in UTC, as ISO 8601
    finished_at: str | None = None
    quantization: dict[str, Any] = field(default_factory=dict)  # what the format costs against the float model

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def asked_config(self) -> dict[str, Any]:
        """The config as it was before the run. `config` differs if the model brings a batch of another size."""
        asked = Provenance.of(self).asked_batch_size
        return self.config if asked is None else {**self.config, "batch_size": asked}


def missing_comparisons(checks: Mapping[str, Check]) -> dict[str, Check]:
    """Those that were due, and were not made."""
    return {name: check for name, check in checks.items() if name in COMPARISONS and check.passed is None and check.due}


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a config or of a result's provenance, by dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A result's config by the keys of the command line, `device` and the other groups among them."""
    return {**config.get("choice", {}), **dict(flattened({k: v for k, v in config.items() if k != "choice"}))}


def decisive_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that identify a job. A key that is null or absent has its default."""
    settings = settings_of({key: value for key, value in config.items() if key != "tags"})
    given = {key: value for key, value in settings.items() if key not in INCIDENTAL and value is not None}
    return {**given, **{key: value for key, value in ADDED_DEFAULTS.items() if key not in given}}


def without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_non_finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
