"""The table at the end of a sweep."""

from rich.table import Table
from rich.text import Text

from runner.reports import terminal, wording
from runner.reports.sweep.overview import Overview

MODELS_SHOWN = 30
COLUMNS_SHOWN = 6


def show(overview: Overview, unstarted: int = 0, stopped_by: str | None = None) -> None:
    out = terminal.console()
    if overview.rows:
        out.print(_matrix(overview) if len(overview.targets) <= COLUMNS_SHOWN else _totals(overview), "")
    for cause, rows in overview.causes:
        out.print(f"{len(rows):>4}  {cause}", soft_wrap=True)
    if any(wording.could_be_located(row.result) for row in overview.rows):
        out.print(wording.LOCATE_HINT, soft_wrap=True)
    for row in overview.now_passing:
        out.print(f"Now passes, though listed as a known failure: {row.title}", style="green", soft_wrap=True)
    for problem in overview.unreadable:
        out.print(problem, style="red", soft_wrap=True)
    out.print(f"Report: {terminal.shown(overview.folder / 'report.html')}", soft_wrap=True)
    if unstarted:
        cause = f"Stopped by {stopped_by}" if stopped_by else "Stopped"
        resume = f"hydra.sweep.dir={terminal.shown(overview.folder)}"
        out.print(f"{cause} with {wording.counted(unstarted, 'job')} to go. To resume, add {resume}", soft_wrap=True)
    stand_ins = sorted({row.result.device.requested for row in overview.rows if row.result.device.stand_in})
    caveat = f" A STAND-IN says nothing about {' or '.join(stand_ins)}." if stand_ins else ""
    colours = {terminal.colour(row.result) for row in overview.rows}
    colour = next((colour for colour in ("red", "yellow") if colour in colours), "yellow" if unstarted else "green")
    out.print(f"{overview.headline}.{caveat}", style=f"bold {colour}", soft_wrap=True)


def _matrix(overview: Overview) -> Table:
    """Of a long one, the models that have a failure."""
    table = terminal.table("model", *("\n".join([t.name, *t.variant.split()]) for t in overview.targets))
    failing = {row.model for row in overview.rows if row.result.exit_code}
    models = overview.models if len(overview.models) <= MODELS_SHOWN else [m for m in overview.models if m in failing]
    for model in models[:MODELS_SHOWN]:
        rows = (overview.cells.get((model, target)) for target in overview.targets)
        table.add_row(str(model), *(Text(row.status, terminal.colour(row.result)) if row else "" for row in rows))
    if hidden := len(overview.models) - len(models[:MODELS_SHOWN]):
        table.add_row(f"{hidden} more")
    table.add_row("passed", *map(overview.passes, overview.targets), style="bold")
    return table


def _totals(overview: Overview) -> Table:
    table = terminal.table("device and mode", "passed")
    for target in overview.targets:
        table.add_row(str(target), overview.passes(target))
    return table
