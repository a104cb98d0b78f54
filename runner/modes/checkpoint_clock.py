"""When the next checkpoint is due, if no number of steps is given."""

from __future__ import annotations

import math
from time import monotonic

EVERY_S = 600.0
FIRST_RUN = 16  # steps, to learn their pace


class CheckpointClock:
    """A device may compute ahead of the host, so no run is cut short. Its length follows the last one's pace."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._planned: tuple[int, float] | None = None  # the step and the time at which the last run began
        self.restart()

    def restart(self) -> None:
        self._due = monotonic() + EVERY_S

    def is_due(self) -> bool:
        return monotonic() >= self._due

    def steps_left(self, done: int) -> int:
        """Call it before each run."""
        now, steps = monotonic(), float(FIRST_RUN)
        if self._planned:
            first, started = self._planned
            steps = (self._due - now) * (done - first) / max(now - started, 1e-6)
        self._planned = done, now
        return max(math.ceil(steps / self._at_once), 1) * self._at_once
