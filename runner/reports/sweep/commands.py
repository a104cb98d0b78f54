"""`python -m runner report SWEEP` and `python -m runner diff OLD NEW`."""

import argparse
from pathlib import Path

from runner.errors import InvalidInput, listing
from runner.protocol.result import EXIT_CODES
from runner.reports import terminal, wording
from runner.reports.sweep import files, summary
from runner.reports.sweep.diff import KINDS, MACHINE_NOISE, compare
from runner.reports.sweep.overview import Overview
from runner.storage.results import RESULT, Entry, read_sweep


def report(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner report", description="Rebuild a sweep's report.html, report.md and report.csv."
    )
    parser.add_argument("sweep", type=_folder, help="the sweep's folder")
    folder = parser.parse_args(argv).sweep
    overview = Overview(folder, *_read(folder))
    files.write(overview)
    summary.show(overview)
    return EXIT_CODES["invalid"] if overview.unreadable else 0


def diff(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner diff", description="List what changed between two sweeps. Exits with 1 on a regression."
    )
    parser.add_argument("old", type=_folder, help="the folder of a sweep, or of one job")
    parser.add_argument("new", type=_folder)
    parser.add_argument(
        "--noise",
        type=float,
        default=MACHINE_NOISE,
        help="the share by which this machine's step times vary between identical runs (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    (old, unreadable), (new, also_unreadable) = _read(options.old), _read(options.new)
    for problem in [*unreadable, *also_unreadable]:
        raise InvalidInput(problem)
    comparison, out = compare(old, new, options.noise), terminal.console()
    for caveat, jobs in comparison.caveats.items():
        out.print(f"warning: {caveat} in {listing(jobs, shown=2)}", style="yellow", soft_wrap=True)
    for kind in KINDS:
        if changes := [change for change in comparison.changes if change.kind == kind]:
            out.print(f"{kind} ({len(changes)})", style="bold")
            for change in changes:
                style = "red" if change.regression else "green" if kind == "Newly passing" else ""
                out.print(f"  {change.job}: {change.detail}", style=style, soft_wrap=True)
    regressions = sum(change.regression for change in comparison.changes)
    line = f"{wording.counted(regressions, 'regression')}; {wording.counted(comparison.compared, 'job')} in both."
    out.print(line, style="bold red" if regressions else "bold green")
    return EXIT_CODES["failed"] if regressions else 0


def _folder(argument: str) -> Path:
    path = Path(argument).expanduser().resolve()
    return path.parent if path.name == RESULT else path


def _read(folder: Path) -> tuple[list[Entry], list[str]]:
    entries, unreadable = read_sweep(folder)
    if not entries and not unreadable:
        raise InvalidInput(f"there is no {RESULT} under {folder}" if folder.is_dir() else f"{folder} is not a folder")
    return entries, unreadable
