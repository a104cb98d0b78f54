"""A sweep in the terminal: its closing table, and the commands `report`, `diff` and `history`."""

import argparse
import dataclasses
import json
from pathlib import Path

from rich.text import Text

from runner.errors import InvalidInput, describe, listing
from runner.protocol.result import EXIT_CODES
from runner.reports import job_page, markdown, pages, terminal, wording
from runner.reports.layout import Table
from runner.reports.sweep import files
from runner.reports.sweep.diff import KINDS, MACHINE_NOISE, RATIO_NOISE, Comparison, change_lines, compare
from runner.reports.sweep.history import History
from runner.reports.sweep.overview import Overview
from runner.storage.files import write_text
from runner.storage.results import RESULT, Entry, read_sweep

LONGEST_COMMENT = 60_000  # characters. GitHub refuses more than 65,536
MODELS_SHOWN, COLUMNS_SHOWN, RANKS_SHOWN = 30, 6, 10


def report(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner report", description="Rebuild a sweep's reports.")
    parser.add_argument("sweep", type=_folder, help="the sweep's folder")
    folder = parser.parse_args(argv).sweep
    entries, unreadable = _read(folder)
    for entry in entries:
        if entry.has_result and (entry.folder == folder or not (entry.folder / job_page.FILE).exists()):
            try:
                job_page.write(entry.result, entry.folder)
            except InvalidInput as error:
                unreadable.append(describe(error))
    overview = Overview(folder, entries, unreadable)
    files.write(overview)
    show_summary(overview)
    return EXIT_CODES["invalid"] if overview.unreadable else 0


def diff(argv: list[str]) -> int:
    description = "List what changed between two sweeps. Exits with 1 on a regression."
    parser = argparse.ArgumentParser("python -m runner diff", description=description)
    parser.add_argument("old", type=_folder, help="the folder of a sweep, or of one job")
    parser.add_argument("new", type=_folder)
    parser.add_argument(
        "--noise",
        type=float,
        help="the share by which this machine's speed varies between identical runs "
        f"(default: {RATIO_NOISE} for speed-ups, and {MACHINE_NOISE} for step times)",
    )
    parser.add_argument("--format", choices=FORMATS, default="text", help="of what it prints")
    options = parser.parse_args(argv)
    (old, unreadable), (new, also_unreadable) = _read(options.old), _read(options.new)
    if problems := unreadable + also_unreadable:
        raise InvalidInput(problems[0])
    comparison = compare(old, new, options.noise)
    FORMATS[options.format](comparison)
    return EXIT_CODES["failed"] if comparison.regressions else 0


def _print_text(comparison: Comparison) -> None:
    out = terminal.console()
    for line in change_lines(comparison.changed):
        out.print(f"Changed: {line}")
    for caveat, jobs in comparison.caveats.items():
        terminal.say(out, f"warning: {caveat} in {listing(jobs, shown=2)}", "yellow")
    for kind in KINDS:
        if changes := [change for change in comparison.changes if change.kind == kind]:
            out.print(f"{kind} ({len(changes)})", style="bold")
            usual = "green" if kind == "Newly passing" else ""
            for change in changes:
                terminal.say(out, f"  {change.job}: {change.detail}", "red" if change.regression else usual)
    out.print(comparison.headline, style="bold red" if comparison.regressions else "bold green")


def _print_markdown(comparison: Comparison) -> None:
    sections = {"## Changed": change_lines(comparison.changed)}
    regressions_first = sorted(comparison.changes, key=lambda change: not change.regression)
    for kind in KINDS:
        lines = [f"{change.job}: {change.detail}" for change in regressions_first if change.kind == kind]
        sections[f"## {kind} ({len(lines)})"] = lines
    sections["## Warnings"] = [f"{caveat} in {listing(jobs, shown=2)}" for caveat, jobs in comparison.caveats.items()]
    room = LONGEST_COMMENT // (sum(map(bool, sections.values())) or 1)
    parts = [part for heading, lines in sections.items() for part in markdown.first_bullets(heading, lines, room)]
    print("\n\n".join([f"**{comparison.headline}**", *parts]))


def _print_json(comparison: Comparison) -> None:
    print(json.dumps({"format": 1, "regressions": comparison.regressions, **dataclasses.asdict(comparison)}, indent=2))


FORMATS = {"text": _print_text, "markdown": _print_markdown, "json": _print_json}


def history(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner history", description="Make one page from many sweeps.")
    parser.add_argument(
        "sweeps", type=_folder, nargs="+", metavar="DIR", help="a sweep's folder, or one that holds sweeps"
    )
    parser.add_argument("--output", type=Path, default=Path("history.html"), help="default: %(default)s")
    options = parser.parse_args(argv)
    read = {folder: _read(folder) for folder in options.sweeps}
    found = History({folder: entries for folder, (entries, _) in read.items()})
    unreadable = [problem for _, problems in read.values() for problem in problems]
    page = options.output.expanduser().resolve()
    write_text(page, pages.render("history", history=found, unreadable=unreadable, here=page.parent))
    out = terminal.console()
    for job in found.jobs:
        if job.state in ("failing", "regressed", "flaky"):
            terminal.say(out, f"{job.title}: {job.story}", "yellow" if job.state == "flaky" else "red")
    for problem in unreadable:
        out.print(problem, style="red")
    out.print(f"History: {terminal.shown(page)}")
    out.print(f"{found.headline}.", style="bold")
    return EXIT_CODES["invalid"] if unreadable else 0


def _folder(argument: str) -> Path:
    path = Path(argument).expanduser().resolve()
    return path.parent if path.name == RESULT else path


def _read(folder: Path) -> tuple[list[Entry], list[str]]:
    entries, unreadable = read_sweep(folder)
    if not entries and not unreadable:
        raise InvalidInput(f"there is no {RESULT} under {folder}" if folder.is_dir() else f"{folder} is not a folder")
    return entries, unreadable


def show_summary(overview: Overview, unstarted: int = 0, stopped_by: str | None = None) -> None:
    out = terminal.console()
    if overview.rows:
        out.print(_matrix(overview) if len(overview.targets) <= COLUMNS_SHOWN else _totals(overview), "")
    if overview.ranking:
        header, ranked = overview.ranking_table()
        ranking = Table(*header)
        for place, cells in enumerate(ranked[:RANKS_SHOWN]):
            ranking.add_row(*cells, style="" if place else "bold")
        out.print(ranking, "")
    for cause, rows in overview.causes:
        terminal.say(out, f"{len(rows):>4}  {cause} ({wording.counted(overview.blocked(rows), 'model')})")
    if any(wording.could_be_located(row.result) for row in overview.rows):
        out.print(wording.LOCATE_HINT)
    for row in overview.now_passing:
        terminal.say(out, f"Now passes, though listed as a known failure: {row.title}", "green")
    for problem in overview.unreadable:
        out.print(problem, style="red")
    out.print(f"Report: {terminal.shown(overview.folder / 'report.html')}")
    if unstarted:
        cause = f"Stopped by {stopped_by}" if stopped_by else "Stopped"
        resume = f"hydra.sweep.dir={terminal.shown(overview.folder)}"
        out.print(f"{cause} with {wording.counted(unstarted, 'job')} to go. To resume, add {resume}")
    stand_ins = sorted({row.result.device.requested for row in overview.rows if row.result.device.stand_in})
    caveat = f" A STAND-IN says nothing about {' or '.join(stand_ins)}." if stand_ins else ""
    colours = {terminal.colour(row.result) for row in overview.rows}
    colour = next((colour for colour in ("red", "yellow") if colour in colours), "yellow" if unstarted else "green")
    terminal.say(out, f"{overview.headline}.{caveat}", f"bold {colour}")


def _matrix(overview: Overview) -> Table:
    """If there are many models, only those with a failure are shown."""
    table = Table("model", *("\n".join([t.name, *t.variant.split()]) for t in overview.targets))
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
    table = Table("device and mode", "passed")
    for target in overview.targets:
        table.add_row(str(target), overview.passes(target))
    return table
