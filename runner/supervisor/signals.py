"""Turns Ctrl-C and similar signals into a flag, so that a job can still leave its result and close its MLflow run."""

import signal
from collections.abc import Callable
from types import FrameType
from typing import Self

POLL_S = 0.2  # how often whatever waits looks at the flag
TIME_LIMIT = signal.SIGUSR2  # which submitit has sent shortly before a job's time is up, or it is preempted


class Interruption:
    def __init__(self, relayed: Callable[[], str | None] = lambda: None) -> None:
        """`relayed` tells of a signal that another process got on this one's behalf."""
        self._relayed = relayed
        self._received: str | None = None
        self.is_repeated = self._is_out_of_time = False

    @property
    def signal(self) -> str | None:
        return self._received or self._relayed()

    def __enter__(self) -> Self:
        wanted = [signal.SIGINT, signal.SIGTERM, TIME_LIMIT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
            wanted.append(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self.note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._is_out_of_time and callable(requeue := self._previous[TIME_LIMIT]):
            requeue(TIME_LIMIT, None)

    def note(self, number: int, frame: FrameType | None) -> None:
        self.is_repeated = self._received is not None
        self._is_out_of_time |= number == TIME_LIMIT
        self._received = signal.Signals(number).name
