"""Reading a step's gradients. A device shows them only through its update, so the step gets plain SGD."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Iterator

import torch

from runner.checks.judging import Resolution
from runner.checks.rounding import Format
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import State, Step, Tensors

# A power of two, so that the product is exact, and so large that the weight's old value hardly disturbs it.
RATE, HALF_RATE = 2.0**20, 2.0**6


@dataclass(frozen=True)
class Reading:
    outputs: Tensors
    gradients: Tensors  # of the parameters that the device can read back
    buffers: Tensors  # after the step


def one_pass(step: Step) -> Step:
    """On the first micro-batch alone."""
    return dataclasses.replace(
        step, sample=step.split(step.sample)[0], micro_batches=1, replicas=1, device_iterations=1
    )


def with_plain_sgd(step: Step, number_format: Format) -> Step:
    if not step.training:
        return step
    rate = HALF_RATE if number_format.name == "fp16" else RATE  # which would overflow
    return dataclasses.replace(step, optimizer=Optimizer("sgd", rate), schedule=Schedule(rate))


def read_steps(executable: Executable, step: Step, *, randomness: bool = False) -> Iterator[Reading]:
    """Of one step after another, each from the step's own weights. It has come from `with_plain_sgd`."""
    initial, trainable = {name: x.detach() for name, x in step.weights().items()}, step.trainable()
    buffers = [name for name, _ in step.model.named_buffers()]
    while True:
        [outcome] = executable.run(BatchSource.repeating(step.sample), 1, randomness=randomness)
        after = executable.read_state() if trainable or buffers else State({})
        moved = {name: x.to(torch.promote_types(x.dtype, torch.float32)) for name, x in after.weights.items()}
        gradients = {
            name: x.sub_(initial[name]).div_(-step.schedule.peak) for name, x in moved.items() if name in trainable
        }
        yield Reading(outcome.outputs, gradients, {name: after.weights[name] for name in buffers if name in moved})
        executable.write_state(State({name: initial[name] for name in moved}, step=after.step))


def gradient_resolution(step: Step, name: str) -> Resolution:
    return Resolution.of(step.weights()[name], step.schedule.peak)
