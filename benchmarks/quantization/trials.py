"""Applies our checks and the peer's threshold to one case."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import runner
from benchmarks.quantization.cases import Case
from benchmarks.quantization.models import build
from runner.api.arguments import as_step
from runner.api.checked import Checked
from runner.api.devices import find_device
from runner.checks.greedy import run_once
from runner.protocol.job import Job, Mode
from runner.workload.from_step import from_step
from runner.workload.quantizing import quantized

LEAST_DECIBELS = 20
# On a CPU without VNNI, ONNX Runtime's integer kernels would otherwise really saturate.
NO_SATURATION = {"session.x64quantprecision": 1}


@dataclass(frozen=True)
class Outcome:
    case: Case
    checked: Checked
    decibels: float  # of the device's output, against the float model's

    @property
    def accused(self) -> bool:
        """A job that only stops with an error has caught nothing."""
        return any(check.passed is False for check in self.checked.checks.values())

    @property
    def accused_by_peer(self) -> bool:
        return not self.decibels >= LEAST_DECIBELS

    @property
    def was_compared(self) -> bool:
        """Eager PyTorch is its own reference, unless it runs torchao's kernels."""
        parity = self.checked.checks.get("parity")
        return parity is None or parity.needed  # a job that stops before it is a false alarm

    @property
    def at_the_right_layer(self) -> bool:
        """The check that is due names it first, and the other one blames nothing."""
        due, other = ("quantizer", "layers") if self.case.function else ("layers", "quantizer")
        failed = {name: check.reason for name, check in self.checked.checks.items() if check.passed is False}
        return other not in failed and re.split("[ :]", failed.get(due) or "")[0] == self.case.layer

    def __str__(self) -> str:
        reasons = [f"{name}: {check.reason}" for name, check in self.checked.checks.items() if check.passed is False]
        return f"{self.case.name}, {self.decibels:.0f} dB: {' | '.join(reasons) or self.checked.message or 'passed'}"


def run_trial(case: Case) -> Outcome:
    model, x = build(case.model, case.seed)
    checked = runner.check(model, x, device=case.device, quantize=case.quantize, seed=case.seed, **_keys(case))
    with torch.no_grad():
        in_float = model(x)
    return Outcome(case, checked, float(20 * (in_float.norm() / (output_of(case) - in_float).norm()).log10()))


def output_of(case: Case) -> Tensor:
    """Of the device, with no check."""
    plugin, device = find_device(case.device, _keys(case))
    with tempfile.TemporaryDirectory() as folder:
        job = Job(plugin, device.settings, Mode("infer"), folder)
        step = quantized(from_step(job, as_step(*build(case.model, case.seed), None, device)), case.quantize).step
        device.open()
        [output] = run_once(device.compile(step, Path(folder)), step.sample)[0].values()
    return output


def _keys(case: Case) -> dict[str, Any]:
    return {} if case.device in ("cpu", "openvino") else {"options": NO_SATURATION}
