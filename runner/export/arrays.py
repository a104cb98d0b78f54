"""Array operations that take more than one ONNX node, or that ONNX spells awkwardly."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from runner.export.graph import Array, Shape, Value

LONGEST_SUM = 1 << 16


def reduce(operator: str, x: Value, axes: Iterable[int], keep: bool = True) -> Value:
    """Reduce over `axes`. Unlike in ONNX, no axes means no reduction."""
    axes = sorted(axis % x.rank for axis in axes) if x.rank else []
    return x.apply(operator, axes, keepdims=int(keep)) if axes else x


def total(x: Value, axes: Iterable[int], keep: bool = True) -> Value:
    if "sums" not in x.graph.rewrites:
        return reduce("ReduceSum", x, axes, keep)
    axes = sorted(axis % x.rank for axis in axes) if x.rank else []
    trailing = [axis for axis in axes if all(later in axes for later in range(axis, x.rank))]
    leading = [axis for axis in axes if axis not in trailing]
    # ONNX Runtime keeps one running sum, which over a million elements drifts beyond parity's limit.
    while trailing[1:] and math.prod(x.shape[axis] for axis in trailing) > LONGEST_SUM:
        x = reduce("ReduceSum", x, [trailing.pop()], keep)
    # It sums contiguous axes with vector code, and a mix of axes one element at a time.
    return reduce("ReduceSum", reduce("ReduceSum", x, trailing, keep), leading, keep)


def mean(x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    summed = total(x, axes, keep)
    return summed / (x.size / max(summed.size, 1))


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast from `shape`."""
    aligned = (1,) * (x.rank - len(shape)) + shape
    return total(x, [axis for axis in range(x.rank) if aligned[axis] != x.shape[axis]]).reshape(*shape)


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along `axis`."""
    return vector.reshape(*(vector.size if other == axis else 1 for other in range(rank)))


def swap(x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(*order)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else parts[0].apply("Concat", *parts[1:], axis=axis)


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return x.graph.multi("Split", len(sizes), x, sizes, axis=axis)


def take(x: Value, axis: int, positions: range) -> Value:
    if positions == range(x.shape[axis]):
        return x
    stop = positions.stop if positions.stop >= 0 else np.iinfo(np.int64).min
    return x.apply("Slice", [positions.start], [stop], [axis], [positions.step])


def flip(x: Value, axes: Iterable[int]) -> Value:
    for axis in axes:
        x = take(x, axis, range(x.shape[axis])[::-1])
    return x


def pad(x: Value, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Value:
    """Pad the last axes. A negative width crops."""
    if not any(before) and not any(after):
        return x
    untouched = [0] * (x.rank - len(before))
    return x.apply("Pad", [*untouched, *before, *untouched, *after], np.array(fill, x.dtype))


def spread(x: Value, axis: int, positions: range, length: int) -> Value:
    """Zeros of `length` along `axis`, with `x` at `positions`: the reverse of `take`."""
    axis %= x.rank
    if positions.step == 1:
        later = [0] * (x.rank - axis - 1)
        return pad(x, [positions.start, *later], [length - positions.start - len(positions), *later])
    zeros = x.graph.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), 0, x.dtype)
    return put(zeros, axis, x.graph.constant(positions, np.int64), x)


def put(x: Value, axis: int, positions: Value, updates: Value, reduction: str = "none") -> Value:
    """Write, or add, the slices of `updates` at a vector of positions along `axis`."""
    # Not ScatterND: ONNX Runtime spreads that over threads, which race on a repeated position.
    index = along(positions, axis % x.rank, x.rank).expand(*updates.shape)
    return x.apply("ScatterElements", index, updates, axis=axis, reduction=reduction)


def flat_positions(indices: Sequence[Value], lengths: Sequence[int]) -> Value:
    """Positions in the flattening of axes of these lengths, given one index for each. Negative ones count back."""
    terms = [
        (index < 0).where(index + length, index) * math.prod(lengths[axis + 1 :])
        for axis, (index, length) in enumerate(zip(indices, lengths, strict=True))
    ]
    return sum(terms[1:], terms[0])


def grid(counts: Iterable[int], steps: Iterable[int], space: Shape) -> Array:
    """The flat positions in `space` of a regular grid that starts at the origin."""
    axes = [np.arange(count) * step for count, step in zip(counts, steps, strict=True)]
    return np.ravel_multi_index(np.meshgrid(*axes, indexing="ij"), space).ravel()
