"""Putting off a signal to stop until a training step is over, so that its state can be saved."""

from __future__ import annotations

import signal
import threading
from contextlib import contextmanager
from typing import Iterator

from runner.events import Reporter


@contextmanager
def deferred_interruption(report: Reporter) -> Iterator[threading.Event]:
    """A scheduler may signal the worker itself, beside its supervisor. The block must stop once the event is set."""
    asked = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
    previous = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    report.training(True)
    try:
        yield asked
    finally:
        report.training(False)
        if not asked.is_set():  # otherwise the worker is on its way out, and a second signal would cut that short
            for number, handler in previous.items():
                signal.signal(number, handler)
