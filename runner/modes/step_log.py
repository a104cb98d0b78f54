"""The steps of a training run on their way to the supervisor. One event for each would outweigh a small step."""

from __future__ import annotations

import time

from runner.devices.base import Outcome
from runner.events import Reporter
from runner.modes.trial import Workload
from runner.step import GRADIENT_NORM

SEND_EVERY_S = 0.1  # which is all that a crash can lose


class StepLog:
    def __init__(self, work: Workload, report: Reporter, earlier: list[float], offset: int) -> None:
        """`earlier` holds the losses that are reported already. The schedule is `offset` steps ahead of them."""
        self._work, self._report, self._offset = work, report, offset
        self.losses = list(earlier)
        self.seconds: list[float] = []
        self._norms: list[float] = []
        self._sent, self._due = len(earlier), 0.0

    def add(self, outcome: Outcome) -> None:
        self.losses.append(outcome.outputs["loss"].item())
        self.seconds.append(outcome.seconds)
        if GRADIENT_NORM in outcome.outputs:
            self._norms.append(outcome.outputs[GRADIENT_NORM].item())
        if time.perf_counter() > self._due:
            self.send()

    def send(self) -> None:
        work, first, done = self._work, self._sent, len(self.losses)
        if first == done:
            return
        seconds = self.seconds[first - done :]
        self._report.steps(
            first,
            loss=self.losses[first:],
            learning_rate=[work.step.schedule.rate(self._offset + index) for index in range(first, done)],
            step_ms=[1000 * each for each in seconds],
            step_samples_per_s=[work.feed.batch_size / each for each in seconds],
            **({GRADIENT_NORM: self._norms} if self._norms else {}),
        )
        self._report.progress(f"Training, loss {self.losses[-1]:.4g}", done, work.steps)
        self._sent, self._norms, self._due = done, [], time.perf_counter() + SEND_EVERY_S
