"""One job's summary and verdict on stdout, and errors on stderr."""

import os
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from runner.errors import listing
from runner.protocol.job import DEVICE_MODES
from runner.protocol.result import Provenance, Result
from runner.reports import wording
from runner.reports.controls import without_controls
from runner.storage.results import RESULT
from runner.storage.secrets import SECRETS

INPUTS_SHOWN, TEXTS_SHOWN, OPERATORS_SHOWN, NOTES_SHOWN = 2, 4, 10, 8
STYLES = {"passed": "green", "failed": "red", "not run": "yellow"}


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, those in a table too."""
        return super().render_str(without_controls(text), **options)


def console(*, stderr: bool = False) -> Console:
    # No markup, so that brackets in users' text stay as they are. No hard line breaks, so that paths can be copied.
    made = _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = max(made.width, 120)
    return made


def print_error(message: str) -> None:
    console(stderr=True).print(f"error: {SECRETS.scrub(message)}", style="red")


def summarize(result: Result, folder: Path) -> None:
    out = console()
    if result.predictions:
        out.print(_predictions(result), "")
    if result.generated:
        out.print(_generated(result), "")
    if result.profile:
        out.print(_profile(result), "")
    if result.checks:
        out.print(_checks(result), "")
    if result.metrics.keys() - {"peak_rss_mb"}:
        figures = "  ".join(f"{name}={wording.number(value)}" for name, value in result.metrics.items())
        out.print(f"{figures}  cache_hit" if result.cache_hit else figures, end="\n\n", soft_wrap=False)
    if sensitivity := wording.sensitivity(result):
        out.print(sensitivity)
    if reference_device := Provenance.of(result).reference_device:
        out.print(f"Reference: eager PyTorch on {reference_device}")
    if result.profile:
        out.print(f"Profile: {shown(folder / 'profile')}")
    if result.executable:
        out.print(f"Executable: {shown(Path(result.executable))}")
    if result.mode in DEVICE_MODES and result.versions:
        out.print(f"Found: {wording.environment_line(result)}")
    if result.located:
        out.print(f"Located: {result.located.message}", style="bold")
        if result.located.others:
            out.print(f"Also wrong: {listing(result.located.others, shown=8)}")
    for name, script in {"Reproducer": "repro.py", "Reproducer without runner": "standalone/run.py"}.items():
        if (folder / "repro" / script).exists():
            out.print(f"{name}: python {shown(folder / 'repro' / script)}")
    if wording.could_be_located(result):
        out.print(wording.LOCATE_HINT)
    if (folder / "report.html").exists():
        out.print(f"Report: {shown(folder / 'report.html')}")
    if (folder / RESULT).exists():
        beside = ", and worker.log beside it" if result.verdict in ("error", "crashed", "timeout") else ""
        out.print(f"Result: {shown(folder / RESULT)}{beside}")
    out.print(wording.verdict_line(result), style=f"bold {colour(result)}")


def shown(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def colour(result: Result) -> str:
    if result.verdict == "passed" and not result.device.stand_in:
        return "green"
    return "yellow" if result.verdict == "passed" or result.known_failure else "red"


def table(*header: str) -> Table:
    columns = (Column(title, overflow="fold") for title in header)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _predictions(result: Result) -> Table:
    rows = table("input", f"top-5 on {result.device.executed_on}", "eager PyTorch")
    for prediction in result.predictions[:INPUTS_SHOWN]:
        for rank, guesses in enumerate(wording.ranks(prediction)):
            rows.add_row("" if rank else wording.input_name(prediction), *guesses)
    return rows


def _generated(result: Result) -> Table:
    rows = table("prompt", f"on {result.device.executed_on}", "eager PyTorch")
    for each in result.generated[:TEXTS_SHOWN]:
        rows.add_row(*("" if text is None else repr(text) for text in each.values()))
    return rows


def _profile(result: Result) -> Table:
    rows = table(*result.profile[0])
    for row in wording.profile_rows(result)[:OPERATORS_SHOWN]:
        rows.add_row(*map(str, (row | {"source": Path(row["source"]).name}).values()))
    return rows


def _checks(result: Result) -> Table:
    rows = table("check", "result", "value", "limit", "")
    for name, check in result.checks.items():
        hidden = len(check.notes[NOTES_SHOWN:])
        lines = [check.reason, *check.notes[:NOTES_SHOWN], f"and {hidden} more in result.json" if hidden else None]
        status = wording.status(check)
        detail = "\n".join(filter(None, lines))
        rows.add_row(name, Text(status, STYLES[status]), *map(wording.number, (check.value, check.limit)), detail)
    return rows
