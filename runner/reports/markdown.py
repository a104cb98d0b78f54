"""Markdown: the summary at the top of an MLflow run's page, and tables in which users' text stays text."""

import re
from collections.abc import Sequence
from pathlib import Path

from runner.reports import wording
from runner.result import Result

INPUTS_SHOWN = 8


def summary(result: Result) -> str:
    parts = [f"**{text(wording.verdict_line(result))}**"]
    if result.checks:
        rows = [
            [name, wording.status(check), wording.number(check.value), wording.number(check.limit), check.reason or ""]
            for name, check in result.checks.items()
        ]
        parts.append(table(["check", "result", "value", "limit", "detail"], rows))
    if result.predictions:
        rows = [
            [Path(prediction["input"]).name, ", ".join(map(wording.guess, prediction["top5"]))]
            for prediction in result.predictions[:INPUTS_SHOWN]
        ]
        parts.append(table(["input", f"top-5 on {result.device.executed_on}"], rows))
    return "\n\n".join(parts)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def text(raw: str) -> str:
    """Users' text, which must not become markup. An underscore within a word never does."""
    return re.sub(
        r"[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", " ".join(raw.split())
    )
