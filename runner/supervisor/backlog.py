"""The end of a job's recording in MLflow, which in a sweep goes on while the next job starts."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path


class Backlog:
    """Holds one recording at most. So a slow store holds the sweep up, and a kill leaves little to record again."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "backlog")
        self._folder: Path | None = None
        self._recording: Future[None] | None = None

    def add(self, folder: Path, record: Callable[[], None]) -> None:
        self.wait()
        self._folder, self._recording = folder, self._thread.submit(record)

    def wait(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.result()

    def release(self, folder: Path) -> None:
        """For a job that is about to use this folder."""
        if folder == self._folder:
            self.wait()
