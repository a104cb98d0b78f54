"""A device that is right on the sample, with the initial weights and in its first steps, and wrong elsewhere."""

import torch

from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable


class Lapsing(Device):
    """`tensor` names the input or the weight that it keeps. `late` is the first wrong call or step number."""

    def __init__(self, settings, fault=None, tensor=None, late=5):
        super().__init__(settings)
        self.fault, self.tensor, self.late = fault, tensor, late
        self.arithmetic = self.choose_precision("fp32", "bf16")

    def compile(self, step, folder):
        return LapsingExecutable(step, self)


class LapsingExecutable(EagerExecutable):
    def __init__(self, step, device):
        super().__init__(step, arithmetic=device.arithmetic)
        self.device, self.calls, self.first_batch = device, 0, None
        self.weight = step.weights().get(device.tensor)
        self.kept = None if self.weight is None else self.weight.detach().clone()

    def call(self, batch, rate, randomness):
        fault, name = self.device.fault, self.device.tensor
        self.calls += 1
        self.first_batch = self.first_batch or batch
        is_late = self.step_number >= self.device.late
        if fault == "stale_input" or (fault == "stale_evaluation" and not self.step.training):
            batch = {**batch, name: self.first_batch[name]} if name in batch else batch
        if fault == "late_input" and is_late and name in batch:
            batch = {**batch, name: batch[name] / 2}
        outputs = super().call(batch, rate * (1.002 if fault == "late_rate" and is_late else 1), randomness)
        if fault == "late_nan" and self.calls >= self.device.late:
            return {key: x * torch.nan for key, x in outputs.items()}
        is_wrong = {
            "late_scale": self.calls >= self.device.late,
            "one_call": self.calls == self.device.late,
            "evaluation": not self.step.training,
        }
        return {**outputs, "logits": outputs["logits"] * 1.002} if is_wrong.get(fault) else outputs

    def write_state(self, state):
        super().write_state(state)
        if self.device.fault == "cached_weight":
            self.kept = self.weight.detach().clone()

    def _gradients(self, batch):
        if self.device.fault != "cached_weight":
            return super()._gradients(batch)
        return self._with_kept_weight(super()._gradients, batch)

    def _backward(self, loss, gradient):
        if self.device.fault != "stale_in_backward":
            return super()._backward(loss, gradient)
        return self._with_kept_weight(super()._backward, loss, gradient)

    def _with_kept_weight(self, function, *arguments):
        current = self.weight.detach().clone()
        self.weight.data.copy_(self.kept)  # through `data`, so that autograd does not notice
        result = function(*arguments)
        self.weight.data.copy_(current)
        return result
