"""The summary at the top of an MLflow run's page."""

import re
from collections.abc import Sequence
from pathlib import Path

from runner.reports import wording
from runner.result import Result

INPUTS_SHOWN = 8


def summary(result: Result) -> str:
    parts = [f"**{_text(wording.verdict_line(result))}**"]
    if result.checks:
        rows = [
            [name, wording.status(check), wording.number(check.value), wording.number(check.limit), check.reason or ""]
            for name, check in result.checks.items()
        ]
        parts.append(_table(["check", "result", "value", "limit", "detail"], rows))
    if result.predictions:
        rows = [
            [Path(prediction["input"]).name, ", ".join(map(wording.guess, prediction["top5"]))]
            for prediction in result.predictions[:INPUTS_SHOWN]
        ]
        parts.append(_table(["input", f"top-5 on {result.device.executed_on}"], rows))
    return "\n\n".join(parts)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(text: str) -> str:
    """Users' text, which must not become markup."""
    return re.sub(r"[\\`*_\[\]<>|&~#!]", lambda found: f"&#{ord(found[0])};", " ".join(text.split()))
