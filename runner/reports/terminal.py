"""Progress and warnings on stderr; a short summary and the verdict on stdout."""

import os
import time
from pathlib import Path
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.events import Event
from runner.reports import wording
from runner.result import Result

INPUTS_SHOWN = 2
LOG_LINE_EVERY_S = 15.0
STYLES = {"passed": "green", "failed": "red", "not run": "yellow"}


def _console(*, stderr: bool = False) -> Console:
    # No markup, so that brackets in users' text stay as they are.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


class Progress:
    """A live line in a terminal. In a log, a line for each activity and now and then during a long one."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._live = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn("{task.completed}/{task.total}"),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._live.add_task("Starting the worker", total=None)
        self._logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._live.stop()

    def follow(self, event: Event) -> None:
        if event["kind"] == "progress":
            self.show(event["activity"], event["done"], event["total"])
        elif event["kind"] == "warning":
            self._console.print(f"warning: {event['text']}", style="yellow", soft_wrap=True)

    def show(self, activity: str, done: int = 0, total: int | None = None) -> None:
        if self._console.is_terminal:
            if total is None:  # a task's total cannot be taken back
                self._live.remove_task(self._task)
                self._task = self._live.add_task(activity, total=None)
            self._live.update(self._task, description=activity, completed=done, total=total)
        elif total is None or time.monotonic() - self._logged > LOG_LINE_EVERY_S:
            self._logged = time.monotonic()
            self._console.print(f"{activity} ({done}/{total})" if total else activity)


def mistake(message: str) -> None:
    _console(stderr=True).print(f"error: {message}", style="red", soft_wrap=True)


def summarize(result: Result, folder: Path) -> None:
    console = _console()
    if result.predictions:
        console.print(_predictions(result), "")
    if result.checks:
        console.print(_checks(result), "")
    if result.metrics.keys() - {"peak_rss_mb"}:
        figures = (f"{name}={wording.number(value)}" for name, value in result.metrics.items())
        console.print("  ".join(figures), end="\n\n")
    shown = folder if os.path.relpath(folder).startswith("..") else os.path.relpath(folder)
    logged = result.verdict in ("error", "crashed", "timeout")
    console.print(f"Result: {shown}/result.json" + (", and worker.log beside it" if logged else ""), soft_wrap=True)
    colour = "red" if result.verdict != "passed" else "yellow" if result.device.stand_in else "green"
    console.print(wording.verdict_line(result), style=f"bold {colour}", soft_wrap=True)


def _table(*header: str) -> Table:
    return Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _predictions(result: Result) -> Table:
    table = _table("input", f"top-5 on {result.device.executed_on}", "eager PyTorch")
    for prediction in result.predictions[:INPUTS_SHOWN]:
        for rank, guesses in enumerate(wording.ranks(prediction)):
            table.add_row("" if rank else Path(prediction["input"]).name, *guesses)
    return table


def _checks(result: Result) -> Table:
    table = _table("check", "result", "value", "limit", "")
    for name, check in result.checks.items():
        status, detail = wording.status(check), "\n".join(filter(None, [check.reason, *check.notes]))
        table.add_row(
            name, Text(status, STYLES[status]), wording.number(check.value), wording.number(check.limit), detail
        )
    return table
