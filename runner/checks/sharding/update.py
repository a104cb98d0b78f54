"""`update` on shards: the ranks clip and apply gradients that the job gives them."""

from __future__ import annotations

import dataclasses
import itertools
from contextlib import closing, contextmanager
from typing import Iterator

import torch

from runner.checks import update
from runner.checks.given import Given
from runner.checks.judging import Finding
from runner.data import BatchSource
from runner.devices.base import Executable, Outcome
from runner.devices.parallel.executable import ShardedExecutable
from runner.devices.parallel.layout import Layout
from runner.protocol.optimizer import Schedule
from runner.step import State, Step, Tensors


def check(given: Given) -> Finding:
    own = given.executable
    assert isinstance(own, ShardedExecutable)

    @contextmanager
    def on_shards(step: Step, *_names: str) -> Iterator[Executable]:
        all_alike = Layout([0] * own.ranks.count, joins_rows=False)
        given_gradients = dataclasses.replace(step, sample=_gradients(step, step.sample))
        with closing(ShardedExecutable(own.ranks, all_alike, given_gradients, takes_gradients=True)) as program:
            yield _Updating(step, program)

    return update.check(dataclasses.replace(given, compile=on_shards))


class _Updating(Executable):
    """The gradients of `step` do not depend on its weights, so the host can compute them."""

    def __init__(self, step: Step, program: Executable) -> None:
        self._step, self._program = step, program

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        for batch in itertools.islice(source.open(), steps):
            yield from self._program.run(BatchSource.repeating(_gradients(self._step, batch)), 1, schedule=schedule)

    def read_state(self) -> State:
        return self._program.read_state()

    def live_state(self) -> State:
        return self._program.live_state()

    def write_state(self, state: State) -> None:
        self._program.write_state(state)


def _gradients(step: Step, batch: Tensors) -> Tensors:
    parameters = step.trainable()
    return dict(zip(parameters, torch.autograd.grad(step.module(**batch)["loss"], list(parameters.values()))))
