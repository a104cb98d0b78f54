"""A correct device in any of three formats, simulated on the host. Weights and their update stay in float32."""

from contextlib import contextmanager, nullcontext

from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable
from tests.doubles.arithmetic import Bfloat16, BlockFloatingPoint, UnorderedBfloat16

ARITHMETICS = {"fp32": nullcontext, "bf16": Bfloat16, "mncore_half": BlockFloatingPoint}


class Simulated(Device):
    features = Device.features | {"warmup", "max_grad_norm", "accumulation", "recompute"}

    def __init__(self, settings, arithmetic="fp32"):
        super().__init__(settings)
        self.arithmetic = arithmetic

    def compile(self, step, folder):
        return SimulatedExecutable(step, ARITHMETICS[self.arithmetic])


class Unordered(Simulated):
    def compile(self, step, folder):
        return SimulatedExecutable(step, UnorderedBfloat16)


class SimulatedExecutable(EagerExecutable):
    def __init__(self, step, arithmetic):
        super().__init__(step)
        self.arithmetic = arithmetic

    @contextmanager
    def computing(self):
        with sdpa_kernel(SDPBackend.MATH), self.arithmetic():
            yield

    def call(self, batch, rate, randomness):
        with nullcontext() if self.step.training else self.computing():
            return super().call(batch, rate, randomness)

    def _gradients(self, batch):
        with self.computing():
            return super()._gradients(batch)
