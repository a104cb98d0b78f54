"""Random numbers as a pure function of the seed, the step number, the drawing site and the element.

ONNX's own random operators restart with each load, which would repeat masks in a resumed run.
"""

import itertools
import math

import numpy as np

from runner.export.graph import Operand, Shape, Value

GOLDEN_RATIO = 0x9E3779B9
MANTISSA_BITS = 23


class Randomness:
    """While `enabled` is false each draw is its distribution's mean, which makes dropout the identity."""

    def __init__(self, seed: Value, step: Value, enabled: Value) -> None:
        self.seed, self.step, self.enabled = seed, step, enabled
        self._sites = itertools.count(1)

    def uniform(self, shape: Shape) -> Value:
        return self.enabled.where(self._draw(shape), 0.5)

    def normal(self, shape: Shape) -> Value:
        radius = (self._draw(shape).apply("Log") * -2).apply("Sqrt")
        return self.enabled.where(radius * (self._draw(shape) * math.tau).apply("Cos"), 0)

    def bernoulli(self, shape: Shape, probability: Operand) -> Value:
        return self.enabled.where((self._draw(shape) < probability).cast(np.float32), probability)

    def _draw(self, shape: Shape) -> Value:
        """Uniform on the open interval from 0 to 1."""
        graph = self.seed.graph
        key = _mix(_mix(self.seed.cast(np.uint32)) + self.step.cast(np.uint32))
        key = _mix(key + next(self._sites) * GOLDEN_RATIO % 2**32)
        element = graph.op("Range", *(np.array(bound, np.int64) for bound in (0, math.prod(shape), 1))).cast(np.uint32)
        # The key enters twice, so that no site's stream is a shifted copy of another's.
        bits = _mix((element * GOLDEN_RATIO + key).apply("BitwiseXor", _mix(key)))
        top = bits.apply("BitShift", 32 - MANTISSA_BITS, direction="RIGHT")
        return ((top.cast(np.float32) + 0.5) * 2.0**-MANTISSA_BITS).reshape(*shape)


def _mix(x: Value) -> Value:
    """MurmurHash3's 32-bit finalizer: each input bit flips each output bit half of the time."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = x.apply("BitwiseXor", x.apply("BitShift", shift, direction="RIGHT")) * multiplier
    return x
