"""Ctrl-C and its kin as a flag, so that a job can still leave its result and close its MLflow run."""

import signal
from types import FrameType
from typing import Self


class Interruption:
    def __init__(self) -> None:
        self.signal: str | None = None

    def __enter__(self) -> Self:
        wanted = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
            wanted.append(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = signal.Signals(number).name
