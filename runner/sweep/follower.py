"""Reports each job of a sweep as soon as it has ended."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runner.reports import terminal, wording
from runner.reports.progress import SweepProgress
from runner.reports.stored import read_entry
from runner.sweep.journal import Journal, Note

POLL_S = 0.5


class Follower:
    def __init__(self, journal: Journal, progress: SweepProgress, swept: Sequence[str]) -> None:
        self._journal, self._progress = journal, progress
        self._unnamed = [key for key in swept if key not in ("device", "mode", "model", "model.name", "model.factory")]
        self.ended: dict[int, Note] = {}

    def catch_up(self) -> None:
        for number, note in self._journal.read("ran", "reused", "not_run", besides=set(self.ended)).items():
            self.ended[number] = note
            entry = read_entry(note.folder)
            result, ran = entry.result, note.state == "ran"
            for warning in result.warnings if ran else ():
                self._progress.warn(warning)
            remarks = [
                wording.variant(entry.settings, self._unnamed),
                "from before" if note.state == "reused" else "",
                wording.known(result),
                f"see {terminal.shown(note.folder)}" if result.exit_code else "",
            ]
            line = wording.verdict_line(result) + "".join(f" [{remark}]" for remark in remarks if remark)
            self._progress.job_ended(line, terminal.colour(result), ran=ran)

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
