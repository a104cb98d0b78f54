"""Eager PyTorch: the `cpu` device, and the reference of every check."""

from __future__ import annotations

from pathlib import Path

import torch

from runner.devices.base import Device, Executable, HostDriven
from runner.job import DeviceSettings
from runner.step import State, Step, Tensors, assign, slot_name, snapshot


class Eager(Device):
    features = frozenset({"warmup", "max_grad_norm"})
    is_reference = True

    def __init__(self, settings: DeviceSettings) -> None:
        super().__init__(settings)
        self.choose_precision("fp32")

    def compile(self, step: Step, folder: Path) -> Executable:
        return EagerExecutable(step)


class EagerExecutable(HostDriven):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._slots: Tensors = {}
        self._step_counts: list[torch.Tensor] = []
        if step.optimizer:
            self._optimizer = torch_optimizer(step)
            # torch makes these in the first step, but they must be there to be written before it.
            for name, parameter in step.trainable().items():
                kept = {slot: torch.zeros_like(parameter) for slot in step.optimizer.slots}
                self._slots.update({slot_name(name, slot): tensor for slot, tensor in kept.items()})
                self._step_counts.append(torch.tensor(0.0))
                self._optimizer.state[parameter].update(kept, step=self._step_counts[-1])

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        # As on onnxruntime, dropout depends on the seed and the step number alone.
        torch.default_generator.manual_seed(hash((self.step.seed, self.step_number)) % 2**32)
        with torch.set_grad_enabled(self.step.training):
            outputs = self.step.module(**snapshot(batch))
        results = snapshot(outputs)
        if self.step.optimizer:
            self._optimizer.zero_grad()
            outputs["loss"].backward()
            self.step.clip_gradients()
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        return results

    def read_state(self) -> State:
        return State(snapshot(self.step.weights()), snapshot(self._slots), self.step_number)

    def write_state(self, state: State) -> None:
        assign(self.step.weights(), state.weights)
        assign(self._slots, state.slots)
        self.step_number = state.step
        for count in self._step_counts:
            count.fill_(state.step)


def torch_optimizer(step: Step) -> torch.optim.Optimizer:
    spec = step.optimizer
    assert spec
    if spec.name == "sgd":
        return torch.optim.SGD(step.parameter_groups(), lr=spec.lr, momentum=spec.momentum)
    return torch.optim.AdamW(step.parameter_groups(), lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps)
