"""Markdown: the summary at the top of an MLflow run's page, and lists and tables in which users' text stays text."""

import itertools
import re
from collections.abc import Sequence

from runner.protocol.result import Check, Result
from runner.reports import quantization, wording
from runner.reports.controls import without_controls

INPUTS_SHOWN = 8
LONGEST_LINE = 400  # in a list that has little room
# GitHub and GitLab link a person or an issue even if the sign is escaped. A space of no width after it stops that.
MENTION = r"@(?=\w)|[#!](?=\d)"


def summary(result: Result) -> str:
    """In lists, because MLflow shows a table's cells without space between them."""
    checks = [_check_line(name, check) for name, check in result.checks.items()]
    guesses = [
        f"{wording.input_name(prediction)}: {', '.join(map(wording.guess, prediction['top5']))}"
        for prediction in result.predictions[:INPUTS_SHOWN]
    ]
    verdict = f"**{text(wording.verdict_line(result))}**"
    located = bullets("Located:", [result.located.message] if result.located else [])
    remarks = map(text, filter(None, [*wording.diagnosis(result), wording.limits(result), *quantization.lines(result)]))
    texts = [f"{each['prompt']!r}: {each['text']!r}" for each in result.generated[:INPUTS_SHOWN]]
    lists = [*bullets("Checks:", checks), *bullets("Top-5:", guesses), *bullets("Generated:", texts)]
    return "\n\n".join([verdict, *located, *remarks, *lists])


def _check_line(name: str, check: Check) -> str:
    has_both = check.value is not None and check.limit is not None
    figures = f", {wording.number(check.value)} against {wording.number(check.limit)}" if has_both else ""
    return wording.with_remark(f"{name} {check.status}{figures}", check.reason)


def bullets(heading: str, lines: Sequence[str]) -> list[str]:
    """A heading and a list, or nothing if there are no lines."""
    return [heading, "\n".join(f"- {text(line)}" for line in lines)] if lines else []


def first_bullets(heading: str, lines: Sequence[str], room: int) -> list[str]:
    """As `bullets`, with as many lines as fit into `room` characters, and a count of the others."""
    short = [line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}..." for line in lines]
    shown = sum(end <= room for end in itertools.accumulate(len(f"- {text(line)}\n") for line in short))
    return bullets(heading, short if shown == len(lines) else [*short[:shown], f"and {len(lines) - shown} more"])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def text(raw: str) -> str:
    """Users' text, which must not become markup. An underscore within a word never does."""
    markup = r"[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])"
    line = re.sub(MENTION, "\\g<0>\u200b", " ".join(without_controls(raw).split()))
    return re.sub(rf"{markup}|\u200b", lambda found: f"&#{ord(found[0])};", line)
