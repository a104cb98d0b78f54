"""Gradients of the operators that move elements."""

import itertools
import math

import numpy as np

from runner.export import arrays
from runner.export.graph import Node, Unsupported, Value
from runner.export.legacy.gradients.table import Gradients, differentiates, operands


def _zeros_like(x: Value) -> Value:
    return x.graph.full(x.shape, 0, x.dtype)


@differentiates("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: Node, dy: Value) -> Gradients:
    return [dy.reshape(*operands(node, 1)[0].shape)]


@differentiates("Transpose")
def transpose(node: Node, dy: Value) -> Gradients:
    return [dy.transpose(*np.argsort(node.attributes.get("perm", range(dy.rank)[::-1])).tolist())]


@differentiates("Expand")
def expand(node: Node, dy: Value) -> Gradients:
    return [arrays.sum_to(dy, operands(node, 1)[0].shape)]


@differentiates("Tile")
def tile(node: Node, dy: Value) -> Gradients:
    x, counts = operands(node, 2)
    copies = dy.reshape(*itertools.chain(*zip(counts.static().tolist(), x.shape, strict=True)))
    return [arrays.total(copies, range(0, copies.rank, 2), keep=False)]


@differentiates("Concat")
def concat(node: Node, dy: Value) -> Gradients:
    axis = node.attributes["axis"]
    return arrays.split(dy, [x.shape[axis] for x in node.inputs if x], axis)


@differentiates("Split")
def split(node: Node, *dys: Value) -> Gradients:
    return [arrays.concat(dys, node.attributes.get("axis", 0))]


@differentiates("Slice")
def take(node: Node, dy: Value) -> Gradients:
    x, starts, stops, axes, steps = operands(node, 5)
    if not dy.size:
        return []
    axes = axes.static() if axes else range(starts.size)
    steps = steps.static() if steps else [1] * starts.size
    for start, stop, axis, step in np.transpose([starts.static(), stops.static(), axes, steps]).tolist():
        dy = arrays.spread(dy, axis, range(x.shape[axis])[start:stop:step], x.shape[axis])
    return [dy]


@differentiates("Pad")
def pad(node: Node, dy: Value) -> Gradients:
    x, widths = operands(node, 2)
    before, after = widths.static().reshape(2, -1)
    mode = node.attributes.get("mode", b"constant").decode()
    if mode == "constant":
        return [arrays.pad(dy, (-before).tolist(), (-after).tolist())]
    for axis in np.flatnonzero(before | after).tolist():
        sources = np.pad(np.arange(x.shape[axis]), (before[axis], after[axis]), mode)
        zeros = x.graph.full((*dy.shape[:axis], x.shape[axis], *dy.shape[axis + 1 :]), 0, x.dtype)
        dy = arrays.put(zeros, axis, x.graph.constant(sources), dy, "add")
    return [dy]


@differentiates("Trilu")
def triangle(node: Node, dy: Value) -> Gradients:
    return [dy.apply("Trilu", *node.inputs[1:], **node.attributes)]


@differentiates("DepthToSpace")
def depth_to_space(node: Node, dy: Value) -> Gradients:
    (x,), block = operands(node, 1), node.attributes["blocksize"]
    batch, _, height, width = x.shape
    order = (0, 1, 3, 5, 2, 4) if node.attributes.get("mode") == b"CRD" else (0, 3, 5, 1, 2, 4)
    return [dy.reshape(batch, -1, height, block, width, block).transpose(*order).reshape(*x.shape)]


@differentiates("Gather")
def gather(node: Node, dy: Value) -> Gradients:
    x, positions = operands(node, 2)
    axis = node.attributes.get("axis", 0) % x.rank
    slices = dy.reshape(*x.shape[:axis], positions.size, *x.shape[axis + 1 :])
    if positions.size == 1 and positions in x.graph.constants:
        position = positions.static().item() % x.shape[axis]
        return [arrays.spread(slices, axis, range(position, position + 1), x.shape[axis])]
    return [arrays.put(_zeros_like(x), axis, positions, slices, "add")]


@differentiates("GatherElements")
def gather_elements(node: Node, dy: Value) -> Gradients:
    x, positions = operands(node, 2)
    return [_zeros_like(x).apply("ScatterElements", positions, dy, reduction="add", **node.attributes)]


@differentiates("TopK")
def top_k(node: Node, dy: Value, _: Value) -> Gradients:
    x, positions = operands(node, 1)[0], node.outputs[1]
    return [_zeros_like(x).apply("ScatterElements", positions, dy, axis=node.attributes.get("axis", -1))]


@differentiates("ScatterElements", "ScatterND")
def scatter(node: Node, dy: Value) -> Gradients:
    _, positions, updates = operands(node, 3)
    options = dict(node.attributes)
    reduction = options.pop("reduction", b"none")
    if reduction not in (b"none", b"add"):
        raise Unsupported(f"there is no rule for the gradient of its reduction {reduction.decode()}")
    kept = dy if reduction == b"add" else dy.apply(node.operator, positions, _zeros_like(updates), **options)
    return [kept, None, dy.apply(node.operator.replace("Scatter", "Gather"), positions, **options)]


@differentiates("Col2Im")
def fold(node: Node, dy: Value) -> Gradients:
    x, _, kernel = operands(node, 3)
    rank = dy.rank - 2
    pads = node.attributes.get("pads", [0] * 2 * rank)
    padded = arrays.pad(dy, pads[:rank], pads[rank:])
    space, kernel = padded.shape[2:], kernel.static()
    strides, dilations = (node.attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    windows = (space - np.multiply(dilations, kernel - 1) - 1) // strides + 1
    positions = arrays.grid(kernel, dilations, space)[:, None] + arrays.grid(windows, strides, space)
    return [padded.reshape(*dy.shape[:2], math.prod(space)).apply("Gather", positions, axis=2).reshape(*x.shape)]
