"""A device that is right on the sample and in its first steps, and wrong elsewhere."""

import torch

from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable


class Lapsing(Device):
    """`tensor` names the input that it gets wrong. `late` is the first wrong call or step number."""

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

    def call(self, batch, rate, randomness):
        fault, name = self.device.fault, self.device.tensor
        self.calls += 1
        self.first_batch = self.first_batch or batch
        is_late = self.step_number >= self.device.late
        if fault == "stale_input" or (fault == "stale_evaluation" and not self.step.training):
            batch = {**batch, name: self.first_batch[name]} if name in batch else batch
        if fault == "late_input" and is_late and name in batch:
            batch = {**batch, name: batch[name] / 2}
        outputs = super().call(batch, rate, randomness)
        if fault == "late_nan" and self.calls >= self.device.late:
            return {key: x * torch.nan for key, x in outputs.items()}
        is_wrong = {
            "late_scale": self.calls >= self.device.late,
            "one_call": self.calls == self.device.late,
            "evaluation": not self.step.training,
        }
        return {**outputs, "logits": outputs["logits"] * 1.002} if is_wrong.get(fault) else outputs
