"""One job's summary and verdict on stdout, and errors on stderr."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from runner.errors import listing
from runner.protocol.job import DEVICE_MODES
from runner.protocol.result import Check, Provenance, Result
from runner.reports import quantization, wording
from runner.reports.controls import without_controls
from runner.reports.layout import GAP, Table, wrapped
from runner.storage.results import RESULT
from runner.storage.secrets import SECRETS

INPUTS_SHOWN, TEXTS_SHOWN, OPERATORS_SHOWN, NOTES_SHOWN = 2, 4, 10, 8
STYLES = {"passed": "green", "failed": "red", "not run": "yellow", "not needed": "dim"}
UPDATE_SITES = {"compiled": "under torch.compile", "host": "on the host, from the device's gradients"}
LEAST_BESIDE = 56  # columns, for a text of several lines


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


def say(out: Console, line: str, style: str = "") -> None:
    """A terminal would break a long line within a name. In a log it stays one line, for grep."""
    out.print("\n".join(wrapped(line, out.width)) if out.is_terminal else line, style=style)


def print_error(message: str) -> None:
    say(console(stderr=True), f"error: {SECRETS.scrub(message)}", "red")


def summarize(result: Result, folder: Path) -> None:
    """Failures and the next step come first. The verdict is the last line, where scripts look for it."""
    out = console()

    if result.exit_code and result.verdict != "failed" and result.checks:
        say(out, f"Stopped at stage {result.stage}: {result.message}\n", "bold red")
    if result.checks:
        out.print(*_checks(result, out.width), "", sep="\n")
    advice = _advice(result, folder)
    for line in [*wording.diagnosis(result), *advice, *filter(None, [wording.limits(result)])]:
        say(out, line, "bold" if line in advice else "")
    if advice or wording.diagnosis(result) or wording.limits(result):
        out.print()
    if cost := quantization.lines(result):
        for line in cost:
            say(out, line)
        out.print()
    if result.metrics.keys() - {"peak_rss_mb"}:
        figures = [f"{name}={wording.number(value)}" for name, value in result.metrics.items()]
        figures += ["cache_hit"] if result.cache_hit else []
        out.print(*wrapped("  ".join(figures), out.width), "", sep="\n")
    if withheld := Provenance.of(result).withheld:
        say(out, f"{withheld}.\n")
    if result.predictions:
        out.print(_predictions(result), "")
    if result.generated:
        out.print(_generated(result), "")
    if result.profile:
        out.print(_profile(result), "")
        out.print(f"Profile: {shown(folder / 'profile')}")
    if reference_device := Provenance.of(result).reference_device:
        out.print(f"Reference: eager PyTorch on {reference_device}")
    if update := UPDATE_SITES.get(Provenance.of(result).update or ""):
        out.print(f"Update: {update}")
    if result.executable:
        out.print(f"Executable: {shown(Path(result.executable))}")
    if result.mode in DEVICE_MODES and result.versions:
        say(out, f"Found: {wording.environment_line(result)}")
    if (folder / "report.html").exists():
        out.print(f"Report: {shown(folder / 'report.html')}")
    if (folder / RESULT).exists():
        beside = ", and worker.log beside it" if result.verdict in ("error", "crashed", "timeout") else ""
        out.print(f"Result: {shown(folder / RESULT)}{beside}")
    say(out, wording.verdict_line(result), f"bold {colour(result)}")


def _advice(result: Result, folder: Path) -> list[str]:
    lines = []
    if result.located:
        lines.append(f"Located: {result.located.message}")
        if result.located.others:
            lines.append(f"Also wrong: {listing(result.located.others, shown=8)}")
    for name, script in {"Reproducer": "repro.py", "Reproducer without runner": "standalone/run.py"}.items():
        if (folder / "repro" / script).exists():
            lines.append(f"{name}: python {shown(folder / 'repro' / script)}")
    if next_step := wording.next_step(result):
        lines.append(f"Next: {next_step}")
    return lines


def shown(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def colour(result: Result) -> str:
    if result.verdict == "passed" and not result.device.stand_in:
        return "green"
    return "yellow" if result.verdict == "passed" or result.known_failure else "red"


def _predictions(result: Result) -> Table:
    rows = Table("input", f"top-5 on {result.device.executed_on}", "eager PyTorch")
    for prediction in result.predictions[:INPUTS_SHOWN]:
        for rank, guesses in enumerate(wording.ranks(prediction)):
            rows.add_row("" if rank else wording.input_name(prediction), *guesses)
    return rows


def _generated(result: Result) -> Table:
    rows = Table("prompt", f"on {result.device.executed_on}", "eager PyTorch")
    for each in result.generated[:TEXTS_SHOWN]:
        rows.add_row(*("" if text is None else repr(text) for text in each.values()))
    return rows


def _profile(result: Result) -> Table:
    rows = Table(*result.profile[0])
    for row in wording.profile_rows(result)[:OPERATORS_SHOWN]:
        rows.add_row(*map(str, (row | {"source": Path(row["source"]).name}).values()))
    return rows


def _checks(result: Result, width: int) -> Iterator[Text]:
    """The reasons and notes stand beside the rows if they have room there, and otherwise below them."""
    checks = wording.failures_first(result)
    header = ("check", "result", "value", "limit")
    rows = [(name, check.status, *map(wording.number, (check.value, check.limit))) for name, check in checks.items()]
    widths = [max(map(len, column)) + GAP for column in zip(header, *rows, strict=True)]
    room = width - sum(widths)
    beside = [line for check in checks.values() for line in wrapped(_detail(check), room)]
    fits_beside = (room >= LEAST_BESIDE or len(beside) == len(checks)) and max(map(cell_len, beside)) <= room

    def padded(cells: Sequence[str]) -> str:
        return "".join(map(str.ljust, cells, widths))

    yield Text(padded(header).rstrip(), "bold")
    for row, check in zip(rows, checks.values(), strict=True):
        if fits_beside:
            text = padded(row) + f"\n{' ' * sum(widths)}".join(wrapped(_detail(check), room))
        else:
            text = "\n".join([padded(row).rstrip(), *wrapped(_detail(check), width, indent="    ")])
        styled = Text(text.rstrip())
        styled.stylize(STYLES[check.status], widths[0], widths[0] + len(check.status))
        yield styled


def _detail(check: Check) -> str:
    hidden = len(check.notes[NOTES_SHOWN:])
    lines = [check.reason, *check.notes[:NOTES_SHOWN], f"and {hidden} more in result.json" if hidden else None]
    return "\n".join(filter(None, lines))
