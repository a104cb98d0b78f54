"""What the worker tells the supervisor. The result is built up from events, so a crash loses nothing found so far."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Dict

from runner.errors import Stage, Verdict, printable
from runner.result import Check, Evidence, Located, Placement, Result, Suspect

Event = Dict[str, Any]


class Reporter:
    """The sending side."""

    def __init__(self, send: Callable[[Event], None]) -> None:
        self._send = send
        self.checks: dict[str, Check] = {}
        self.evidence: Evidence | None = None

    def stage(self, stage: Stage, activity: str) -> None:
        self.record(stage=stage)
        self.progress(activity)

    def progress(self, activity: str, done: int = 0, total: int | None = None) -> None:
        self._send({"kind": "progress", "activity": activity, "done": done, "total": total})

    def warning(self, text: str) -> None:
        self._send({"kind": "warning", "text": printable(text)})

    def placement(self, placement: Placement) -> None:
        self._send({"kind": "placement", "placement": dataclasses.asdict(placement)})

    def record(self, **fields: Any) -> None:
        """Set fields of the result. One that is a dict gains the given entries."""
        self.evidence = fields.get("evidence", self.evidence)
        self._send({"kind": "record", "fields": fields})

    def steps(self, first: int, **metrics: list[float]) -> None:
        """Of consecutive training steps."""
        self._send({"kind": "steps", "first": first, "metrics": metrics})

    def check(self, name: str, check: Check) -> None:
        self.checks[name] = check
        self._send({"kind": "check", "name": name, "check": dataclasses.asdict(check)})

    def located(self, located: Located) -> None:
        self._send({"kind": "located", "located": dataclasses.asdict(located)})

    def training(self, training: bool) -> None:
        """Meanwhile an interrupted worker is given the time to save a checkpoint."""
        self._send({"kind": "training", "training": training})

    def source(self, path: str) -> None:
        self._send({"kind": "source", "path": path})

    def names(self, names: list[str]) -> None:
        self._send({"kind": "names", "names": names})

    def verdict(self, verdict: Verdict, message: str | None) -> None:
        self._send({"kind": "verdict", "verdict": verdict, "message": message})


def apply(event: Event, result: Result) -> None:
    kind = event["kind"]
    if kind == "record":
        for name, value in event["fields"].items():
            setattr(result, name, {**getattr(result, name), **value} if isinstance(value, dict) else value)
    elif kind == "steps":
        result.losses.extend(event["metrics"]["loss"])
    elif kind == "check":
        result.checks[event["name"]] = Check(**event["check"])
    elif kind == "located":
        result.located = Located(**{**event["located"], "tried": [Suspect(**s) for s in event["located"]["tried"]]})
    elif kind == "placement":
        result.device = Placement(**event["placement"])
    elif kind == "warning":
        result.warnings.append(event["text"])
    elif kind == "verdict":
        result.verdict, result.message = event["verdict"], event["message"]
