"""The positions that max pooling chooses. A runtime may compute MaxPool's own far more slowly than its values."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from runner.export import arrays
from runner.export.graph import Value

MOST_TAPS = 9  # each takes a few nodes

Sizes = Sequence[int]


def positions_of_maxima(x: Value, pooled: Sizes, kernel: Sizes, strides: Sizes, pads: Sizes) -> Value:
    """For each window, the flat position of its first maximum. `x` has a batch and channels before the pooled axes."""
    rank, space = len(kernel), x.shape[2:]
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    padded = arrays.pad(x, pads[:rank], pads[rank:], lowest)
    numbers = np.pad(np.arange(math.prod(space), dtype=np.int32).reshape(space), np.reshape(pads, (2, -1)).T, "edge")
    best = chosen = None
    for tap in itertools.product(*map(range, kernel)):
        candidate, positions = padded, numbers
        for axis, (offset, count, stride) in enumerate(zip(tap, pooled, strides, strict=True)):
            taken = range(offset, offset + (count - 1) * stride + 1, stride)
            candidate, positions = arrays.take(candidate, 2 + axis, taken), positions.take(taken, axis)
        if best is None or chosen is None:
            best, chosen = candidate, x.graph.constant(positions).expand(*candidate.shape)
        else:
            best, chosen = best.apply("Max", candidate), (candidate > best).where(positions, chosen)
    assert chosen
    return chosen.cast(np.int64)
