"""Operators that create tensors, or move elements to places that are known at export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runner.export import arrays
from runner.export.fx2onnx.rules.table import Site, aten, lowers, prims
from runner.export.graph import Array, Unsupported, Value


@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor)
def zeros(site: Site, *_: Any) -> Value:
    return site.full(0)


@lowers(aten.full, aten.full_like, aten.fill.Scalar)
def full(site: Site, like: Any, number: float, *_: Any) -> Value:
    return site.full(number)


@lowers(aten.scalar_tensor)
def scalar(site: Site, number: float, *_: Any) -> Value:
    return site.full(number)


@lowers(aten.arange, aten.linspace, aten.eye, prims.iota)
def table_of_numbers(site: Site, *arguments: Any) -> Value:
    if any(isinstance(argument, Value) for argument in arguments):
        raise Unsupported("its bounds are tensors")
    return site.graph.constant(site.node.target(*site.node.args, **site.node.kwargs).numpy())  # type: ignore[operator]


@lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy)
def identity(site: Site, x: Value, *_: Any) -> Value:
    return x


@lowers(aten.copy, aten.fill.Tensor)
def overwrite(site: Site, old: Value, new: Value, *_: Any) -> Value:
    return site.promote(new).expand(*site.shape)


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def reshape(site: Site, x: Value, *_: Any) -> Value:
    return x.reshape(*site.shape)


@lowers(aten.expand)
def expand(site: Site, x: Value, *_: Any) -> Value:
    return x.expand(*site.shape)


@lowers(prims.broadcast_in_dim)
def broadcast(site: Site, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    lengths = dict(zip(axes, x.shape, strict=True))
    return x.reshape(*(lengths.get(axis, 1) for axis in range(len(shape)))).expand(*shape)


@lowers(aten.permute)
def permute(site: Site, x: Value, order: Sequence[int]) -> Value:
    return x.transpose(*(axis % x.rank for axis in order))


@lowers(aten.transpose, aten.t)
def transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    return arrays.swap(x, first, second)


@lowers(aten.flip)
def flip(site: Site, x: Value, axes: Sequence[int]) -> Value:
    return arrays.flip(x, axes)


@lowers(aten.repeat)
def repeat(site: Site, x: Value, counts: Sequence[int]) -> Value:
    return x.reshape(*[1] * (len(counts) - x.rank), *x.shape).apply("Tile", counts)


@lowers(aten.cat)
def cat(site: Site, parts: Sequence[Value], axis: int) -> Value:
    filled = [site.promote(part) for part in parts if part.size]
    return arrays.concat(filled, axis) if filled else site.full(0)


@lowers(aten.split_with_sizes)
def split(site: Site, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return arrays.split(x, sizes, axis)


@lowers(aten.slice)
def take_slice(site: Site, x: Value, axis: int, start: int | None, stop: int | None, step: int) -> Value:
    return arrays.take(x, axis, range(x.shape[axis])[start:stop:step])


@lowers(aten.slice_backward)
def slice_backward(site: Site, dy: Value, shape: Sequence[int], axis: int, start: int, stop: int, step: int) -> Value:
    return arrays.spread(dy, axis, range(shape[axis])[start:stop:step], shape[axis]) if dy.size else site.full(0)


@lowers(aten.slice_scatter)
def slice_scatter(site: Site, x: Value, new: Value, axis: int, start: int | None, stop: int | None, step: int) -> Value:
    positions = range(x.shape[axis])[start:stop:step]
    if len(positions) == x.shape[axis]:
        return site.promote(new)
    return arrays.put(x, axis, site.graph.constant(positions, np.int64), site.promote(new))


@lowers(aten.select)
def select(site: Site, x: Value, axis: int, position: int) -> Value:
    return x.apply("Gather", np.array(position, np.int64), axis=axis)


@lowers(aten.constant_pad_nd)
def pad(site: Site, x: Value, widths: Sequence[int], fill: float) -> Value:
    return arrays.pad(x, widths[-2::-2], widths[::-2], fill)


@lowers(aten.as_strided)
def as_strided(site: Site, x: Value, *view: Any) -> Value:
    positions = _viewed_positions(site, *view)
    if np.array_equal(positions.ravel(), np.arange(x.size)):
        return x.reshape(*site.shape)
    return x.reshape(-1).apply("Gather", positions)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(site: Site, x: Value, new: Value, *view: Any) -> Value:
    return _overwrite_elements(x, _viewed_positions(site, *view), new)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(site: Site, x: Value, new: Value, *diagonal: int) -> Value:
    return _overwrite_elements(x, np.arange(x.size).reshape(x.shape).diagonal(*diagonal), new)


def _overwrite_elements(x: Value, positions: Array, new: Value) -> Value:
    if np.array_equal(positions.ravel(), np.arange(x.size)):
        return new.reshape(*x.shape)
    return arrays.put(x.reshape(-1), 0, x.graph.constant(positions.ravel()), new.reshape(-1)).reshape(*x.shape)


def _viewed_positions(site: Site, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Array:
    """Which element of the first argument lies behind each element of a view of its memory."""
    x = site.traced_arguments()[0]
    memory = torch.full((x.untyped_storage().nbytes() // x.element_size(),), -1)
    addresses = torch.arange(len(memory)).as_strided(x.shape, x.stride(), x.storage_offset())
    memory[addresses.flatten()] = torch.arange(x.numel())
    positions = memory.as_strided(shape, strides, x.storage_offset() if offset is None else offset)
    if (positions < 0).any():
        raise Unsupported("it reaches memory outside its input")
    return positions.numpy()
