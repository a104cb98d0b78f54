"""A check's own program, whose failures on the device are told apart from errors of the host."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Callable, Iterator

import torch

from runner.checks.given import ProgramFails
from runner.data import BatchSource
from runner.devices.base import Executable, Outcome
from runner.errors import CannotWrite, DeviceUnavailable, RankFailed, VersionMismatch, advice_on_writing, describe
from runner.protocol.optimizer import Schedule
from runner.step import State, Tensors


class Auxiliary(Executable):
    def __init__(self, program: Executable) -> None:
        self._program, self.update_site = program, program.update_site
        self.takes_views, self.fallbacks = program.takes_views, program.fallbacks
        self.effects = program.effects

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        with on_the_device():
            yield from self._program.run(source, steps, schedule=schedule, randomness=randomness)
        self.effects = self._program.effects

    def last_output_types(self) -> dict[str, torch.dtype] | None:
        return self._program.last_output_types()

    @contextmanager
    def showing_gradients(self, hook: Callable[[Tensors], None]) -> Iterator[None]:
        with self._program.showing_gradients(hook):
            yield

    def read_state(self) -> State:
        with on_the_device():
            return self._program.read_state()

    def live_state(self) -> State:
        with on_the_device():
            return self._program.live_state()

    def write_state(self, state: State) -> None:
        with on_the_device():
            self._program.write_state(state)


@contextmanager
def on_the_device() -> Iterator[None]:
    """Raises ProgramFails for whatever the device's code raises, unless the machine is at fault."""
    try:
        yield
    except (CannotWrite, DeviceUnavailable, RankFailed, VersionMismatch):
        raise
    except Exception as error:
        if advice_on_writing(error):
            raise CannotWrite(describe(error)) from error
        raise ProgramFails(describe(error)) from error
