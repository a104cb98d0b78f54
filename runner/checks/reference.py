"""Eager PyTorch on a copy of the model: what every device is held against."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Iterator

import torch
from torch import Tensor

from runner.checks.randomness import generator_states, without_randomness
from runner.checks.rounding import Rounding
from runner.data import BatchSource
from runner.devices.eager import EagerExecutable
from runner.errors import InvalidInput, JobError, describe
from runner.step import State, Step, Tensors, merged, snapshot

_THREADS = torch.get_num_threads()  # before an SDK changes it


class Reference:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.sample_outputs, self.is_random = rehearse(step.copy())
        self.stays_random = False  # even with its randomness switched off
        if self.is_random:
            self.sample_outputs, self.stays_random = rehearse(without_randomness(step))
        self._executable = EagerExecutable(without_randomness(step) if self.is_random else step.copy())

    def run(self, batch: Tensors, rate: float = 0.0, rounding: Rounding | None = None) -> Tensors:
        with _own_threads(), rounding or nullcontext():
            return self._executable.call(batch, rate, randomness=False)

    def time_steps(self, steps: int) -> list[float]:
        """The seconds of each step of a new copy, randomness and all, as a user's own loop would take them."""
        with _own_threads():
            outcomes = EagerExecutable(self.step.copy()).run(BatchSource.repeating(self.step.sample), steps)
            return [outcome.seconds for outcome in outcomes]

    def live_state(self) -> State:
        return self._executable.live_state()

    def write_state(self, state: State) -> None:
        self._executable.write_state(state)


@contextmanager
def _own_threads() -> Iterator[None]:
    devices = torch.get_num_threads()
    torch.set_num_threads(_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(devices)


def rehearse(step: Step) -> tuple[Tensors, bool]:
    """Run the forward pass, so that a model's own fault is never blamed on a device. Also says whether it is random."""
    before = generator_states()
    outputs = merged([_checked_outputs(step, part) for part in step.split(step.sample)])
    return outputs, generator_states() != before


def _checked_outputs(step: Step, batch: Tensors) -> Tensors:
    try:
        with torch.set_grad_enabled(step.training):
            outputs = step.module(**snapshot(batch))
    except JobError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in batch.items())
        raise InvalidInput(f"the model fails in eager PyTorch on a batch of {shapes}: {describe(error)}") from error
    if not (isinstance(outputs, dict) and outputs and all(isinstance(value, Tensor) for value in outputs.values())):
        raise InvalidInput("the model must return a dict of tensors")
    if step.training and not ("loss" in outputs and outputs["loss"].numel() == 1):
        raise InvalidInput(f"to be trained, the model must return one number named loss; it returns {list(outputs)}")
    if step.training and not outputs["loss"].requires_grad:
        raise InvalidInput("the model's loss depends on no trainable parameter")
    return snapshot(outputs)
