"""The files through which one invocation of a sweep communicates with its jobs, which may run on other machines."""

import fcntl
import json
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from runner.reports import terminal, wording
from runner.reports.progress import SweepProgress
from runner.storage.files import write_text
from runner.storage.results import read_entry
from runner.sweep import objective

State = Literal["started", "ran", "reused", "not_run"]
FAIL_FAST = "fail_fast"
POLL_S = 0.5


class Note(NamedTuple):
    folder: Path
    state: State


@dataclass(frozen=True)
class Journal:
    folder: Path

    @classmethod
    def create(cls, sweep_folder: Path) -> "Journal":
        folder = sweep_folder / ".journal" / uuid.uuid4().hex[:8]
        folder.mkdir(parents=True)
        fcntl.flock(os.open(folder / "alive", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)  # until this process exits
        return cls(folder)

    def wait_for_sweep_to_exit(self) -> None:
        with (self.folder / "alive").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)

    def write(self, job_number: int, note: Note) -> None:
        write_text(self.folder / f"{job_number}.{note.state}", json.dumps(str(note.folder)))

    def read(self, *states: State, besides: set[int] | None = None) -> dict[int, Note]:
        notes = {}
        for path in self.folder.iterdir():
            number, _, state = path.name.partition(".")
            if state in states and int(number) not in (besides or ()):
                notes[int(number)] = Note(Path(json.loads(path.read_text())), state)
        return dict(sorted(notes.items()))

    def stop(self, cause: str) -> None:
        """No further job starts. Unless the cause is FAIL_FAST, it is a signal's name, and running jobs stop too."""
        write_text(self.folder / "stop", cause)

    def stopped_by(self) -> str | None:
        try:
            return (self.folder / "stop").read_text()
        except FileNotFoundError:
            return None

    def signal(self) -> str | None:
        cause = self.stopped_by()
        return None if cause == FAIL_FAST else cause


class JournalReader:
    def __init__(self, journal: Journal, progress: SweepProgress, varied: Sequence[str], metric: str | None) -> None:
        """`metric` is the sweep's objective."""
        self._journal, self._progress = journal, progress
        self._varied, self._metric = varied, metric
        self.ended: dict[int, Note] = {}

    def catch_up(self) -> None:
        for number, note in self._journal.read("ran", "reused", "not_run", besides=set(self.ended)).items():
            self.ended[number] = note
            entry = read_entry(note.folder)
            result = entry.result
            if note.state == "ran":
                for warning in result.warnings:
                    self._progress.warn(warning)
            if self._metric and (lacking := objective.warning(result, self._metric)):
                self._progress.warn(lacking)
            remarks = [
                wording.variant(entry.settings, self._varied),
                "from before" if note.state == "reused" else "",
                wording.known(result),
                f"see {terminal.shown(note.folder)}" if result.exit_code else "",
            ]
            line = wording.verdict_line(result) + "".join(f" [{remark}]" for remark in remarks if remark)
            self._progress.job_ended(line, terminal.colour(result), ran=note.state == "ran")

    @contextmanager
    def in_background(self) -> Iterator[None]:
        finished = threading.Event()

        def poll() -> None:
            while not finished.wait(POLL_S):
                self.catch_up()

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
