"""A device with a known slowdown, for `diff` to find."""

import time

from runner.devices.onnxruntime import OnnxRuntime
from runner.devices.onnxruntime.executable import OnnxExecutable
from runner.step import Tensors

SLOWDOWN = 0.25


class _SlowerExecutable(OnnxExecutable):
    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        started = time.perf_counter()
        outputs = super().call(batch, rate, randomness)
        ends = started + (1 + SLOWDOWN) * (time.perf_counter() - started)
        while time.perf_counter() < ends:  # sleeping is not precise enough
            pass
        return outputs


class Slower(OnnxRuntime):
    executable_class = _SlowerExecutable
