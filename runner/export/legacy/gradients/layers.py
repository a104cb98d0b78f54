"""Gradients of convolution, normalization, pooling, interpolation and the LSTM."""

from typing import Any

import numpy as np
import onnxruntime

from runner.export import arrays, normalization, resampling
from runner.export.convolution import Convolution
from runner.export.graph import Array, Graph, Node, Unsupported, Value
from runner.export.legacy.gradients.table import Gradients, differentiates, operands
from runner.export.recurrent import Lstm


@differentiates("Conv", "ConvTranspose")
def convolution(node: Node, dy: Value) -> Gradients:
    (x, weight), options = operands(node, 2), node.attributes
    rank = x.rank - 2
    strides, dilations = (options.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = options.get("pads", [0] * 2 * rank)
    if options.get("auto_pad") == b"SAME_UPPER":
        span = np.multiply(dilations, np.subtract(weight.shape[2:], 1))
        reach = np.multiply(strides, np.subtract(dy.shape[2:], 1)) + span
        needed = np.maximum(reach + 1 - x.shape[2:], 0)
        pads = [*(needed // 2).tolist(), *(needed - needed // 2).tolist()]
    geometry = Convolution(strides, pads[:rank], pads[rank:], dilations, options.get("group", 1))
    return (geometry.gradients if node.operator == "Conv" else geometry.transposed_gradients)(x, weight, dy)


@differentiates("BatchNormalization")
def batch_norm(node: Node, dy: Value) -> Gradients:
    """With the statistics as inputs like any other. In training they lead back to `x` by the chain rule."""
    x, weight, _, mean, variance = operands(node, 5)
    inverse = normalization.inverse_deviation(variance, node.attributes["epsilon"])
    dx, d_weight, d_bias = normalization.batch_norm_gradients(dy, x, weight, mean, inverse, training=False)
    return [dx, d_weight, d_bias, -d_bias * weight * inverse, d_weight * weight * inverse * inverse * -0.5]


def _standardization(node: Node, first_axis: int) -> tuple[Value, Value]:
    x = operands(node, 1)[0]
    mean, variance = normalization.moments(x, range(first_axis % x.rank, x.rank))
    return mean, normalization.inverse_deviation(variance, node.attributes["epsilon"])


@differentiates("LayerNormalization")
def layer_norm(node: Node, dy: Value) -> Gradients:
    (x, weight), axis = operands(node, 2), node.attributes.get("axis", -1)
    return normalization.layer_norm_gradients(dy, x, weight, *_standardization(node, axis), x.rank - axis % x.rank)


@differentiates("InstanceNormalization")
def instance_norm(node: Node, dy: Value) -> Gradients:
    x, weight = operands(node, 2)
    mean, inverse = _standardization(node, 2)
    dx, *_ = normalization.layer_norm_gradients(dy, x, arrays.along(weight, 1, x.rank), mean, inverse, x.rank - 2)
    others = [0, *range(2, x.rank)]
    return [dx, arrays.total(dy * (x - mean) * inverse, others, keep=False), arrays.total(dy, others, keep=False)]


@differentiates("MaxPool")
def max_pool(node: Node, dy: Value, *_: Value) -> Gradients:
    x = operands(node, 1)[0]
    _, positions = x.graph.multi("MaxPool", 2, x, **node.attributes)
    zeros = x.graph.full([x.size], 0, x.dtype)
    return [arrays.put(zeros, 0, positions.reshape(-1), dy.reshape(-1), "add").reshape(*x.shape)]


@differentiates("GlobalAveragePool")
def global_average_pool(node: Node, dy: Value) -> Gradients:
    x = operands(node, 1)[0]
    return [(dy * (dy.size / x.size)).expand(*x.shape)]


@differentiates("AveragePool", "Resize")
def resample(node: Node, dy: Value) -> Gradients:
    x, _, scales, sizes = operands(node, 4)
    if x.shape[:2] != dy.shape[:2]:
        raise Unsupported("there is no rule for resizing the batch or the channels")

    def operator(impulses: Array) -> Array:
        graph = Graph()
        if sizes:
            further: list[Any] = [None, None, [len(impulses), 1, *dy.shape[2:]]]
        else:
            further = [None, scales.static()] if scales else []
        y = graph.input("x", impulses.shape, impulses.dtype).apply(node.operator, *further, **node.attributes)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = graph.to_model({"y": y}).SerializeToString()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return session.run(None, {"x": impulses})[0]

    return [resampling.gradient(dy, resampling.measure(operator, x.shape[2:]))]


@differentiates("LSTM")
def lstm(node: Node, dy: Value, dh: Value, dc: Value) -> Gradients:
    x, w, r, biases, lengths, h0, c0 = operands(node, 7)
    if lengths:
        raise Unsupported("there is no rule for the gradient over packed sequences")
    gates, zeros = w.shape[1], x.graph.full(dh.shape, 0, x.dtype)
    no_bias = x.graph.full(w.shape[:2], 0, x.dtype)
    bias = arrays.total(biases.reshape(-1, 2, gates), [1], keep=False) if biases else no_bias

    def one_direction(index: int) -> list[Value]:
        def own(value: Value, axis: int = 0) -> Value:
            return value.apply("Gather", np.array(index, np.int64), axis=axis)

        time = [0] if index else []  # the second direction runs backwards
        layer = Lstm(arrays.flip(x, time), *map(own, (w, r, bias, h0 or zeros, c0 or zeros)))
        states, d_states = (arrays.flip(own(y, 1), time) for y in (node.outputs[0], dy))
        d = layer.gradients(states, d_states, own(dh), own(dc))
        stackable = (d.input_weight, d.hidden_weight, arrays.concat([d.bias, d.bias], 0), d.h0, d.c0)
        return [arrays.flip(d.x, time), *(value.reshape(1, *value.shape) for value in stackable)]

    dxs, *others = zip(*map(one_direction, range(w.shape[0])), strict=True)
    dw, dr, d_biases, dh0, dc0 = (arrays.concat(parts, 0) for parts in others)
    return [sum(dxs[1:], dxs[0]), dw, dr, d_biases, None, dh0, dc0]
