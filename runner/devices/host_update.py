"""For an update that a device cannot compile: the device computes the gradients, and the host updates."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Callable, Mapping

import torch
from torch import Tensor

from runner.data import BatchSource
from runner.devices import features
from runner.devices.base import Device, Executable, HostDriven, Span
from runner.devices.pytorch.optimizers import make_optimizer
from runner.errors import InvalidInput, listing
from runner.host.layouts import copy_together
from runner.host.seeding import seeded
from runner.protocol.optimizer import GRADIENT, KEEPS_GRADIENTS, Optimizer, Schedule
from runner.step import State, Step, Tensors, assign, merged, slot_name

FALLBACK = "the update on the host"
RATE = 2.0**20  # a power of two, and so large that the weight's old value takes no digits from the gradient


def compile_for(device: Device, step: Step, compile_step: Callable[[Step], Executable]) -> Executable:
    """`compile_step` gets `step` itself, or one that only computes its gradients."""
    if not features.updates_on_host(device, step):
        return compile_step(step)
    if "gradients" in device.features:
        on_device = dataclasses.replace(step, optimizer=KEEPS_GRADIENTS, schedule=Schedule(0.0))
        return HostUpdated(step.shared(), compile_step(on_device))
    on_device = dataclasses.replace(step.one_pass(), optimizer=Optimizer("sgd", RATE), schedule=Schedule(RATE))
    return _ThroughSgd(step.shared(), compile_step(on_device))


class HostUpdated(HostDriven):
    """The step's module holds the parameters that the optimizer updates. The device gets them after each update."""

    update_site = "host"

    def __init__(self, step: Step, program: Executable) -> None:
        super().__init__(step)
        self._program, self._optimizer = program, make_optimizer(step)
        self._parameters = {name: p.detach() for name, p in step.trainable().items()}
        self.fallbacks = [*program.fallbacks, FALLBACK]

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        outputs, gradients = self._passes(batch, randomness)
        # An optimizer skips a parameter without a gradient, but it decays one whose gradient is zero.
        self._optimizer.set_gradients({name: x for name, x in gradients.items() if x.any() or name in self._reached})
        del gradients
        outputs = {**outputs, **self.step.clip_gradients()}
        if self.gradient_hook:
            self.gradient_hook(self._optimizer.gradients())
        self._optimizer.update(rate, self.step_number)
        self._optimizer.zero_grad()
        self._send(self._parameters, self.step_number + 1)
        return outputs

    def _passes(self, batch: Tensors, randomness: bool) -> tuple[Tensors, Tensors]:
        """The outputs and the gradients of the whole batch."""
        [outcome] = self._program.run(BatchSource.repeating(batch), 1, randomness=randomness)
        slots = self._program.live_state().slots
        return outcome.outputs, {name: slots[slot_name(name, GRADIENT)].cpu() for name in self._parameters}

    def _send(self, weights: Mapping[str, Tensor], number: int) -> None:
        self._program.write_state(State(weights, step=number))

    @functools.cached_property
    def _reached(self) -> set[str]:
        """The parameters that the loss depends on."""
        own = self.step.one_pass().shared()
        with seeded(own.seed), torch.enable_grad():
            own.module(**copy_together(own.sample, torch.device("cpu")))["loss"].backward()
        return {name for name, p in own.trainable().items() if p.grad is not None}

    def read_state(self) -> State:
        return self.live_state().copy()

    def live_state(self) -> State:
        """The weights are the device's, so that a check sees whether they have arrived."""
        return State(
            {**self._parameters, **self._program.live_state().weights}, self._optimizer.read(), self.step_number
        )

    def write_state(self, state: State) -> None:
        assign(self.step.weights(), state.weights)
        self._optimizer.write(state.slots, state.step)
        self._send(state.weights, state.step)
        self.step_number = state.step

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """Of the device's part."""
        return self._program.profile(source, steps, folder)

    def operators(self) -> list[Span]:
        return self._program.operators()

    def close(self) -> None:
        self._program.close()
        vars(self).clear()


class _ThroughSgd(HostUpdated):
    """Any device that trains can take a step of plain SGD, and the change of each weight then shows its gradient."""

    def _passes(self, batch: Tensors, randomness: bool) -> tuple[Tensors, Tensors]:
        outputs, parts = [], self.step.split(batch)
        gradients = {name: torch.zeros_like(p) for name, p in self._parameters.items()}
        for number, part in enumerate(parts):
            if number:
                self._program.write_state(State(self._parameters, step=self.step_number * len(parts) + number))
            [outcome] = self._program.run(BatchSource.repeating(part), 1, randomness=randomness)
            outputs.append(outcome.outputs)
            moved = self._program.live_state().weights
            if unread := self._parameters.keys() - moved.keys():
                raise InvalidInput(f"the host cannot update {listing(unread)}, which the device does not read back")
            for name, p in self._parameters.items():
                gradients[name] += (p - moved[name].cpu()) / (RATE * len(parts))
        return merged(outputs), gradients

    def _send(self, weights: Mapping[str, Tensor], number: int) -> None:
        """The device counts micro-batches, so that each gets other dropout masks."""
        super()._send(weights, number * self.step.micro_batches)

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        spans = super().profile(BatchSource.repeating(self.step.one_pass().sample), steps, folder)
        self._send(self._parameters, self.step_number)
        return spans
