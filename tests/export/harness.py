"""Export a function of tensors, run it on ONNX Runtime, and hold its values and gradients against torch's."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from runner.data import BatchSource
from runner.devices.onnxruntime import OnnxRuntime
from runner.devices.pytorch.executable import EagerExecutable
from runner.protocol.job import DeviceSettings
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import Step

EXPORTERS = ("fx2onnx", "legacy")
# With momentum, the optimizer's state after one step is the gradient itself.
SGD = Optimizer("sgd", lr=0.1, momentum=0.9)


class Applied(nn.Module):
    """Float operands are parameters, and the others the batch. The loss weighs every element differently."""

    def __init__(self, function, operands):
        super().__init__()
        self.function, self.count = function, len(operands)
        self.operands = nn.ParameterDict({f"x{n}": x for n, x in enumerate(operands) if x.is_floating_point()})
        self.anchor = nn.Parameter(torch.ones(()))  # gives a function without a gradient something to train
        self.sample = {f"x{n}": x for n, x in enumerate(operands) if not x.is_floating_point()}

    def forward(self, **batch):
        results = self.function(*(batch.get(f"x{n}", self.operands.get(f"x{n}")) for n in range(self.count)))
        outputs = {f"y{n}": y for n, y in enumerate(results if isinstance(results, tuple | list) else [results])}
        weighted = [y.flatten() * torch.arange(1.0, y.numel() + 1).sin() for y in outputs.values()]
        return {"loss": torch.cat(weighted).sum() * self.anchor, **outputs}


def step_of(module, sample, optimizer=SGD, **options):
    return Step(module, sample, optimizer, Schedule(optimizer.lr if optimizer else 0), **options).copy()


def compiled(step, exporter, folder=None):
    """The exporter `plain` is `fx2onnx` without any device's rewrites."""
    device = OnnxRuntime(DeviceSettings(exporter=exporter.replace("plain", "fx2onnx")))
    device.rewrites = () if exporter == "plain" else device.rewrites
    return device.compile(step.copy(), Path(folder or tempfile.mkdtemp(dir=".")))


def run(executable, steps=1, **options):
    return [
        outcome.outputs for outcome in executable.run(BatchSource.repeating(executable.step.sample), steps, **options)
    ]


def assert_step_matches(step, exporter, steps=1, tolerance=1e-4):
    executables = compiled(step, exporter), EagerExecutable(step.copy())
    actual, expected = ([run(each, steps), vars(each.read_state())] for each in executables)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_function_matches(function, operands, exporter, training=True):
    module = Applied(function, operands)
    assert_step_matches(step_of(module, module.sample, SGD if training else None), exporter)
