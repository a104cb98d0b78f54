"""Random numbers as a pure function of the seed, the step number, the drawing site and the element.

ONNX's own random operators restart with each load, which would repeat masks in a resumed run.
"""

import itertools
import math

import numpy as np

from runner.export.graph import Operand, Shape, Value

GOLDEN_RATIO = 0x9E3779B9
MANTISSA_BITS = 23
PRIME = 23167  # the largest for which a round of `_feistel` cannot overflow int32
ROUNDS = 5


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
        element = graph.op("Range", *(np.array(bound, np.int64) for bound in (0, math.prod(shape), 1)))
        uniform = (self._hashed if "unsigned_hash" in graph.rewrites else self._permuted)(element, next(self._sites))
        return uniform.reshape(*shape)

    def _permuted(self, element: Value, site: int) -> Value:
        """In int32 without overflow, which every compiler has."""
        key = _digits(self.seed)
        for counter in (_digits(self.step), divmod(site, PRIME)):
            key = _feistel(key, counter)
        high, low = _feistel(_digits(element), key)
        return (((high * PRIME + low) / 64).cast(np.float32) + 0.5) * (1 / (PRIME**2 // 64 + 1))

    def _hashed(self, element: Value, site: int) -> Value:
        key = _mix(_mix(self.seed.cast(np.uint32)) + self.step.cast(np.uint32))
        key = _mix(key + site * GOLDEN_RATIO % 2**32)
        # The key enters twice, so that no site's stream is a shifted copy of another's.
        bits = _mix((element.cast(np.uint32) * GOLDEN_RATIO + key).apply("BitwiseXor", _mix(key)))
        top = bits.apply("BitShift", 32 - MANTISSA_BITS, direction="RIGHT")
        return (top.cast(np.float32) + 0.5) * 2.0**-MANTISSA_BITS


def _digits(x: Value) -> tuple[Value, Value]:
    """The last two digits in base PRIME."""
    return (x / PRIME).apply("Mod", PRIME).cast(np.int32), x.apply("Mod", PRIME).cast(np.int32)


def _feistel(digits: tuple[Value, Value], key: tuple[Value, Value] | tuple[int, int]) -> tuple[Value, Value]:
    """A permutation of the pairs of digits, which looks random and is another for each key."""
    high, low = digits
    for number in range(1, 1 + ROUNDS):
        shifted = (low + GOLDEN_RATIO * number % PRIME).apply("Mod", PRIME)  # so that zeros do not stay zeros
        high, low = low, (high + (shifted + key[0]) * (low + key[1])).apply("Mod", PRIME)
    return high, low


def _mix(x: Value) -> Value:
    """MurmurHash3's 32-bit finalizer: each input bit flips each output bit half of the time."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = x.apply("BitwiseXor", x.apply("BitShift", shift, direction="RIGHT")) * multiplier
    return x
