"""What the worker tells the supervisor. The result is built up from events, so a crash loses nothing found so far."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Callable

from runner.errors import Stage, Verdict
from runner.protocol.result import Check, Evidence, Located, Placement, Provenance, Result, Suspect


@dataclass
class Event:
    def apply(self, result: Result) -> None:
        """Put what it says into the result."""


@dataclass
class Activity(Event):
    text: str
    done: int = 0
    total: int | None = None


@dataclass
class Training(Event):
    """While it is active, an interrupted worker is given time to save a checkpoint."""

    active: bool


@dataclass
class Locating(Event):
    """The job has failed, and keeps this verdict even if the worker dies while it locates the fault."""

    verdict: Verdict
    message: str | None


@dataclass
class SourceLoaded(Event):
    path: str


@dataclass
class Names(Event):
    """A device's features, or the models that a wildcard can match."""

    names: list[str]


@dataclass
class Warned(Event):
    text: str

    def apply(self, result: Result) -> None:
        result.warnings.append(self.text)


@dataclass
class Steps(Event):
    """The metrics of consecutive training steps."""

    first: int
    metrics: dict[str, list[float]]

    def apply(self, result: Result) -> None:
        result.losses.extend(self.metrics["loss"])


@dataclass
class Evaluated(Event):
    """An evaluation during training, after this many steps."""

    step: int
    metrics: dict[str, float]

    def apply(self, result: Result) -> None:
        result.evaluations.append({"step": self.step, **self.metrics})


@dataclass
class Update(Event):
    """Sets the result's fields of the same names, unless they are None. A dict adds its entries."""

    stage: Stage | None = None
    device: Placement | None = None
    evidence: Evidence | None = None
    cache_hit: bool | None = None
    executable: str | None = None
    located: Located | None = None
    predictions: list[dict[str, Any]] | None = None
    generated: list[dict[str, Any]] | None = None
    profile: list[dict[str, Any]] | None = None
    checks: dict[str, Check] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    loss_curves: dict[str, list[float]] = field(default_factory=dict)
    quantization: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)

    def apply(self, result: Result) -> None:
        for name, value in vars(self).items():
            if value is not None and value != {}:
                setattr(result, name, {**getattr(result, name), **value} if isinstance(value, dict) else value)


@dataclass
class Finished(Event):
    verdict: Verdict
    message: str | None = None

    def apply(self, result: Result) -> None:
        result.verdict, result.message = self.verdict, self.message
        if self.verdict == "passed":
            result.stage = None


Listener = Callable[[Event], None]


def encode(event: Event) -> str:
    return json.dumps([type(event).__name__, dataclasses.asdict(event)])


def decode(kind: str, fields: dict[str, Any]) -> Event:
    """From the two items of the JSON that `encode` wrote."""
    event = {each.__name__: each for each in Event.__subclasses__()}[kind](**fields)
    if isinstance(event, Update):
        event.checks = {name: Check(**check) for name, check in fields["checks"].items()}
        event.device = fields["device"] and Placement(**fields["device"])
        if located := fields["located"]:
            event.located = Located(**{**located, "tried": [Suspect(**each) for each in located["tried"]]})
    return event


class Reporter:
    """The sending side."""

    def __init__(self, send: Listener) -> None:
        self.send = send

    def stage(self, stage: Stage, activity: str) -> None:
        self.send(Update(stage=stage))
        self.progress(activity)

    def progress(self, activity: str, done: int = 0, total: int | None = None) -> None:
        self.send(Activity(activity, done, total))

    def provenance(self, provenance: Provenance) -> None:
        self.send(Update(provenance=provenance.entries()))
