"""Markdown: the summary at the top of an MLflow run's page, and lists and tables in which users' text stays text."""

import re
from collections.abc import Sequence

from runner.protocol.result import Check, Result
from runner.reports import wording

INPUTS_SHOWN = 8


def summary(result: Result) -> str:
    """In lists, because MLflow shows a table's cells without space between them."""
    checks = [_check_line(name, check) for name, check in result.checks.items()]
    guesses = [
        f"{wording.input_name(prediction)}: {', '.join(map(wording.guess, prediction['top5']))}"
        for prediction in result.predictions[:INPUTS_SHOWN]
    ]
    verdict = f"**{text(wording.verdict_line(result))}**"
    located = bullets("Located:", [result.located.message] if result.located else [])
    sensitivity = [text(line)] if (line := wording.sensitivity(result)) else []
    texts = [f"{each['prompt']!r}: {each['text']!r}" for each in result.generated[:INPUTS_SHOWN]]
    lists = [*bullets("Checks:", checks), *bullets("Top-5:", guesses), *bullets("Generated:", texts)]
    return "\n\n".join([verdict, *sensitivity, *located, *lists])


def _check_line(name: str, check: Check) -> str:
    figures = "" if check.value is None else f", {wording.number(check.value)} against {wording.number(check.limit)}"
    return f"{name} {wording.status(check)}{figures}" + (f" ({check.reason})" if check.reason else "")


def bullets(heading: str, lines: Sequence[str]) -> list[str]:
    """A heading and a list, or nothing if there are no lines."""
    return [heading, "\n".join(f"- {text(line)}" for line in lines)] if lines else []


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def text(raw: str) -> str:
    """Users' text, which must not become markup. An underscore within a word never does."""
    markup = r"[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", " ".join(raw.split()))
