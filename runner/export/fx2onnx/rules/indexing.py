"""Operators that read or write at positions given by tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.export import arrays
from runner.export.fx2onnx.rules.pointwise import divide
from runner.export.fx2onnx.rules.table import Site, aten, lowers
from runner.export.graph import Shape, Unsupported, Value


@dataclass(frozen=True)
class _Indexed:
    """x[i, j, ...] restated as one index along one axis: the indexed axes are made neighbours and merged."""

    order: list[int]  # the transposition that makes them neighbours
    axis: int
    merged: Shape
    positions: Value

    @classmethod
    def of(cls, x: Value, indices: Sequence[Value | None]) -> "_Indexed":
        given = {axis: index for axis, index in enumerate(indices) if index}
        if any(index.dtype in (bool, np.uint8) for index in given.values()):
            raise Unsupported("the number of elements that a mask selects is not static")
        others = [axis for axis in range(x.rank) if axis not in given]
        # As in NumPy, indices that stand apart put their axes first.
        axis = min(given) if max(given) - min(given) < len(given) else 0
        lengths = [x.shape[indexed] for indexed in given]
        kept = [x.shape[other] for other in others]
        positions = arrays.flat_positions([index.cast(np.int64) for index in given.values()], lengths)
        merged = (*kept[:axis], int(np.prod(lengths)), *kept[axis:])
        return cls([*others[:axis], *given, *others[axis:]], axis, merged, positions)


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    at = _Indexed.of(x, indices)
    return x.transpose(*at.order).reshape(*at.merged).apply("Gather", at.positions, axis=at.axis)


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(site: Site, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    new, mask = site.promote(new), indices[-1]
    if mask and mask.dtype == bool and not any(indices[:-1]) and new.size == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.rank - len(indices) + 1 - mask.rank))
        return mask.where(x + new.reshape() if accumulate else new.reshape(), x)
    at = _Indexed.of(x, indices)
    before, after = at.merged[: at.axis], at.merged[at.axis + 1 :]
    updates = new.expand(*before, *at.positions.shape, *after).reshape(*before, at.positions.size, *after)
    moved = x.transpose(*at.order)
    written = arrays.put(moved.reshape(*at.merged), at.axis, at.positions, updates, "add" if accumulate else "none")
    return written.reshape(*moved.shape).transpose(*np.argsort(at.order).tolist())


@lowers(aten.index_select)
def index_select(site: Site, x: Value, axis: int, positions: Value) -> Value:
    return x.apply("Gather", positions.reshape(-1), axis=axis)


@lowers(aten.embedding)
def embedding(site: Site, table: Value, tokens: Value, *_: Any) -> Value:
    return table.apply("Gather", tokens)


@lowers(aten.gather)
def gather(site: Site, x: Value, axis: int, positions: Value, sparse_gradient: bool) -> Value:
    return x.apply("GatherElements", positions, axis=axis)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(site: Site, x: Value, axis: int, positions: Value, new: Value | float, reduction: str = "none") -> Value:
    if not positions.size:
        return x
    updates = site.promote(new)
    for other in range(updates.rank):  # torch ignores what lies beyond the index
        updates = arrays.take(updates, other, range(positions.shape[other]))
    return x.apply("ScatterElements", positions, updates.expand(*positions.shape), axis=axis, reduction=reduction)


@lowers(aten.scatter_add)
def scatter_add(site: Site, x: Value, axis: int, positions: Value, new: Value) -> Value:
    return scatter(site, x, axis, positions, new, "add")


@lowers(aten.scatter_reduce)
def scatter_reduce(
    site: Site, x: Value, axis: int, positions: Value, new: Value, kind: str, include_self: bool
) -> Value:
    lowest, highest = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    reduction, neutral = {"prod": ("mul", 1), "amax": ("max", lowest), "amin": ("min", highest)}.get(kind, ("add", 0))
    start = x if include_self else scatter(site, x, axis, positions, neutral)
    reduced = scatter(site, start, axis, positions, new, reduction)
    if kind != "mean":
        return reduced
    counts = scatter(site, site.full(int(include_self)), axis, positions, 1, "add").apply("Max", 1)
    return divide(site, reduced, counts, None if x.dtype.kind == "f" else "floor")


@lowers(aten.topk)
def top_k(site: Site, x: Value, k: int, axis: int, largest: bool, ordered: bool) -> list[Value]:
    return site.graph.multi("TopK", 2, x, [k], axis=axis, largest=int(largest))


@lowers(aten.sort.default, aten.sort.stable)
def sort(site: Site, x: Value, *options: Any) -> list[Value]:
    axis, descending = options[-2:]
    return top_k(site, x, x.shape[axis], axis, descending, True)
