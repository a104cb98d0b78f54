"""Progress and warnings, on stderr."""

import time
from datetime import timedelta
from typing import Self

from rich import progress

from runner.protocol.events import Activity, Event, Warned
from runner.reports.controls import without_controls
from runner.reports.terminal import console, say

LOG_LINE_EVERY_S = 15.0


class Progress:
    """A live line in a terminal. In a log, a line for each activity and now and then during a long one."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = console(stderr=True)
        self._console.quiet = quiet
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
        self._task: progress.TaskID | None = None
        self._logged = time.monotonic()
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._live.stop()

    def follow(self, event: Event) -> None:
        if isinstance(event, Activity):
            self.show(event.text, event.done, event.total)
        elif isinstance(event, Warned):
            self.warn(event.text)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            say(self._console, f"warning: {text}", "yellow")

    def show(self, activity: str, done: int = 0, total: int | None = None) -> None:
        activity = without_controls(activity)
        if not self._console.is_terminal:
            self._log(activity, done, total)
        elif self._task is not None and total is not None:
            self._live.update(self._task, description=activity, completed=done, total=total)
        else:
            if self._task is not None:  # a task's total cannot be taken back
                self._live.remove_task(self._task)
            self._task = self._live.add_task(activity, completed=done, total=total)

    def _log(self, activity: str, done: int, total: int | None) -> None:
        if total is None or time.monotonic() - self._logged > LOG_LINE_EVERY_S:
            self._logged = time.monotonic()
            self._console.print(f"{activity} ({done}/{total})" if total else activity, soft_wrap=False)


class SweepProgress(Progress):
    """A line for each job as it ends and, in a terminal, a bar above the running job's."""

    def __init__(self, total: int) -> None:
        super().__init__()
        self._total, self._ended, self._ran = total, 0, 0
        self._started = time.monotonic()
        self._bar = self._live.add_task("Jobs", total=total)

    def job_ended(self, line: str, style: str, *, ran: bool) -> None:
        """Only jobs that ran say how long the others will take."""
        self._ended += 1
        if ran:
            self._ran += 1
        if not self._ran:
            self._started = time.monotonic()
        left = ""
        if self._ran and self._ended < self._total:
            seconds = (time.monotonic() - self._started) / self._ran * (self._total - self._ended)
            left = f", about {timedelta(seconds=round(seconds))} left"
        self._live.update(self._bar, description=f"Jobs{left}", completed=self._ended)
        count = f"[{self._ended}/{self._total}{'' if self._console.is_terminal else left}]"
        say(self._console, f"{count} {line}", style)

    def _log(self, activity: str, done: int, total: int | None) -> None:
        """The activities of hundreds of jobs would bury their verdicts."""
