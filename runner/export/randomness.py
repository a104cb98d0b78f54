"""Random numbers as a pure function of the seed, the step number, the drawing site and the element.

ONNX's own random operators restart with each load, which would repeat masks in a resumed run.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.export.graph import Operand, Shape, Value

GOLDEN_RATIO = 0x9E3779B9
MANTISSA_BITS = 23
PRIME = 2039  # the largest for which all integers in `_feistel` stay below 2^24
DIGITS, ROUNDS = 3, 7


class Draw(NamedTuple):
    """One call of a random operator. Calls from the same state of the generator give the same numbers."""

    generator_state: int
    call: int


class Randomness:
    """While `enabled` is false each draw is its distribution's mean, which makes dropout the identity."""

    def __init__(self, seed: Value, step: Value, enabled: Value) -> None:
        self.seed, self.step, self.enabled = seed, step, enabled
        self.draw: Draw | None = None  # that is being written. Without one, the numbers are always new
        self.has_dropped = False  # a dropout has made its mask here
        self._taken: Counter[Draw | None] = Counter()
        self._sites: dict[tuple[int | None, int], int] = {}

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
        uniform = (self._hashed if "unsigned_hash" in graph.rewrites else self._permuted)(element, self._site())
        return uniform.reshape(*shape)

    def _site(self) -> int:
        """One call may take several tensors of numbers, and each has a site of its own."""
        self._taken[self.draw] += 1
        key = (self.draw.generator_state if self.draw else None, self._taken[self.draw])
        return self._sites.setdefault(key, len(self._sites) + 1)

    def _permuted(self, element: Value, site: int) -> Value:
        """With small signed integers. Compilers may lack uint32, or compute with integers in float32."""
        key = _digits(self.seed)
        for counter in (_digits(self.step), (*divmod(site, PRIME), 0)):
            key = _feistel(key, counter)
        high, low, _ = _feistel(_digits(element), key)
        return ((high * PRIME + low).cast(np.float32) + 0.5) * PRIME**-2

    def _hashed(self, element: Value, site: int) -> Value:
        key = _mix(_mix(self.seed.cast(np.uint32)) + self.step.cast(np.uint32))
        key = _mix(key + site * GOLDEN_RATIO % 2**32)
        # The key enters twice, so that no site's stream is a shifted copy of another's.
        bits = _mix((element.cast(np.uint32) * GOLDEN_RATIO + key).apply("BitwiseXor", _mix(key)))
        top = bits.apply("BitShift", 32 - MANTISSA_BITS, direction="RIGHT")
        return (top.cast(np.float32) + 0.5) * 2.0**-MANTISSA_BITS


def _digits(x: Value) -> list[Value]:
    """The last digits in base PRIME."""
    return [(x / PRIME**place if place else x).apply("Mod", PRIME).cast(np.int32) for place in range(DIGITS)]


def _feistel(digits: list[Value], key: Sequence[Value | int]) -> list[Value]:
    """A permutation of the lists of digits. It looks random, and is another for each key."""
    for number in range(1, 1 + ROUNDS):
        first, second, third = digits
        product = (first + key[number % DIGITS]) * (second + key[(number + 1) % DIGITS])
        digits = [(third + product + GOLDEN_RATIO * number % PRIME).apply("Mod", PRIME), first, second]
    return digits


def _mix(x: Value) -> Value:
    """MurmurHash3's 32-bit finalizer: each input bit flips each output bit half of the time."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = x.apply("BitwiseXor", x.apply("BitShift", shift, direction="RIGHT")) * multiplier
    return x
