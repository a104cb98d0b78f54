"""Reading gradients from a device, which shows them only through its update."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Iterator, Mapping

import torch
from torch import Tensor

from runner.data import BatchSource
from runner.devices.base import Executable
from runner.formats import Format
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import OnDemand, State, Step, Tensors, slot_name, snapshot

# A power of two, so that the product is exact, and so large that the weight's old value hardly disturbs it.
RATE, HALF_RATE = 2.0**20, 2.0**6


@dataclass(frozen=True)
class Reading:
    outputs: Tensors
    gradients: Mapping[str, Tensor]  # of the parameters that the device can read back
    buffers: Tensors  # after the step


def with_plain_sgd(step: Step, number_format: Format) -> Step:
    """The optimizer that shows gradients best."""
    if not step.training:
        return step
    rate = HALF_RATE if number_format.name == "fp16" else RATE  # which would overflow
    return dataclasses.replace(step, optimizer=Optimizer("sgd", rate), schedule=Schedule(rate), is_reading=True)


def in_shape_of(x: Tensor, zeros: Tensor) -> Tensor:
    """The first elements of a parameter that shows the gradient of `x`.

    A parameter's shape is static. Adding it to `x`, or slicing it, would fix or bound the symbolic sizes of `x` too.
    """
    indices = torch.arange(x.numel(), device=x.device) % zeros.numel()
    return zeros.flatten().index_select(0, indices).reshape(x.shape)


def read_steps(
    executable: Executable, step: Step, *, randomness: bool = False, then: Step | None = None, number: int = 0
) -> Iterator[Reading]:
    """Yields one reading for each step, always from the initial weights. `step` must come from `with_plain_sgd`.

    `then` has the sample and the weights for all steps but the first. Those have at least this `number`.
    """
    while True:
        [outcome] = executable.run(BatchSource.repeating(step.sample), 1, randomness=randomness)
        after = executable.live_state() if step.training or step.buffers() else State({})
        buffers = snapshot({name: after.weights[name] for name in step.buffers() if name in after.weights})
        yield Reading(outcome.outputs, gradients_behind(step, step.weights(), after, step.schedule.peak), buffers)
        step = then or step
        initial, changed = step.initial_state().weights, {*after.weights, *step.trainable()}
        weights = {name: x for name, x in initial.items() if name in changed}
        executable.write_state(State(weights, step=max(after.step, number)))


def gradients_behind(
    step: Step, before: Mapping[str, Tensor], after: State, rate: float, clipped_by: float = 1.0
) -> Mapping[str, Tensor]:
    """Undoes the first update of the step's optimizer, which took the weights `before` to `after`."""
    spec = step.optimizer

    def gradient(name: str) -> Tensor:
        assert spec
        weight = before[name].detach()
        if spec.slots:
            moved = after.slots[slot_name(name, spec.slots[0])].cpu()
        else:
            wide = torch.promote_types(weight.dtype, torch.float32)
            moved = (after.weights[name].to("cpu", wide) - weight).div_(-rate)
        if spec.name == "adamw":
            return moved * (clipped_by / (1 - spec.beta1))
        if spec.decay(weight.ndim) and moved.any():  # a parameter that the loss does not depend on is not decayed
            moved = moved - spec.decay(weight.ndim) * weight
        return moved if clipped_by == 1 else moved * clipped_by

    return State(OnDemand([name for name in step.trainable() if name in after.weights], gradient)).copy().weights
