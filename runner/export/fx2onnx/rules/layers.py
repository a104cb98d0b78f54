"""Convolution, normalization, the LSTM, pooling and interpolation, forward and backward."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runner.export import arrays, normalization, pooling, resampling
from runner.export.convolution import Convolution
from runner.export.fx2onnx.lstm import LSTM, LSTM_BACKWARD
from runner.export.fx2onnx.rules.table import Site, aten, lowers
from runner.export.graph import Array, Value
from runner.export.recurrent import Lstm

Sizes = Sequence[int]


def _per_axis(rank: int, *options: Sizes) -> list[list[int]]:
    """torch lets one number stand for all spatial axes."""
    return [list(option) * (rank // len(option)) for option in options]


def _geometry(weight: Value, strides: Sizes, padding: Sizes, dilations: Sizes, groups: int) -> Convolution:
    strides, padding, dilations = _per_axis(weight.rank - 2, strides, padding, dilations)
    return Convolution(strides, padding, padding, dilations, groups)


@lowers(aten.convolution)
def convolution(site: Site, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    strides, padding, dilations, transposed, _, groups = options
    geometry = _geometry(weight, strides, padding, dilations, groups)
    if not transposed:
        return geometry.forward(x, weight, bias)
    y = geometry.input_gradient(x, weight, site.shape)
    return y + arrays.along(bias, 1, y.rank) if bias else y


@lowers(aten.convolution_backward)
def convolution_backward(site: Site, dy: Value, x: Value, weight: Value, *options: Any) -> list[Value]:
    _, strides, padding, dilations, transposed, _, groups, _ = options
    geometry = _geometry(weight, strides, padding, dilations, groups)
    if transposed:
        return geometry.transposed_gradients(x, weight, dy)
    return geometry.gradients(x, weight, dy)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_inference(site: Site, *arguments: Any) -> list[Value]:
    x, weight, bias, mean, variance, _, eps = arguments
    weight, bias = weight or x.graph.full(mean.shape, 1, x.dtype), bias or x.graph.full(mean.shape, 0, x.dtype)
    y = x.apply("BatchNormalization", weight, bias, mean, variance, epsilon=float(eps))
    nothing_saved = site.graph.constant([], x.dtype)
    return [y, nothing_saved, nothing_saved]


@lowers(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit.no_stats)
def batch_norm_training(site: Site, x: Value, weight: Value | None, bias: Value | None, *options: Any) -> list[Value]:
    *running, training, momentum, eps = options
    if running and not training:
        return [*batch_norm_inference(site, x, weight, bias, *running, momentum, eps), *running]
    mean, variance = normalization.channel_moments(x)
    inverse = normalization.inverse_deviation(variance, eps)
    # Not BatchNormalization, which runs on one thread and would centre `x` once more.
    y = (x - arrays.along(mean, 1, x.rank)) * arrays.along(inverse * weight if weight else inverse, 1, x.rank)
    results = [y + arrays.along(bias, 1, x.rank) if bias else y, mean, inverse]
    if running:
        results += normalization.running_moments(running, [mean, variance], x.size // mean.size, momentum)
    return results


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(site: Site, dy: Value, x: Value, weight: Value | None, *options: Any) -> list[Value]:
    running_mean, running_variance, mean, inverse_deviation, training, eps, _ = options
    if not training:
        mean, inverse_deviation = running_mean, normalization.inverse_deviation(running_variance, eps)
    return normalization.batch_norm_gradients(dy, x, weight, mean, inverse_deviation, training)


@lowers(aten.native_layer_norm)
def layer_norm(site: Site, x: Value, shape: Sizes, weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    weight = weight or site.graph.full(shape, 1, x.dtype)
    if x.dtype == np.float64:  # ONNX's operator has its moments in float32 at best
        mean, variance = normalization.moments(x, range(x.rank - len(shape), x.rank))
        inverse = normalization.inverse_deviation(variance, eps)
        y = (x - mean) * inverse * weight
        return [y + bias if bias else y, mean, inverse]
    return site.graph.multi("LayerNormalization", 3, x, weight, bias, axis=-len(shape), epsilon=float(eps))


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(site: Site, dy: Value, x: Value, shape: Sizes, *saved: Any) -> list[Value]:
    mean, inverse_deviation, weight, _, _ = saved
    return normalization.layer_norm_gradients(dy, x, weight, mean, inverse_deviation, len(shape))


@lowers(LSTM)
def lstm(site: Site, operands: Sequence[Value]) -> list[Value]:
    return Lstm(*operands).forward()


@lowers(LSTM_BACKWARD)
def lstm_backward(site: Site, operands: Sequence[Value], *results: Value) -> list[Value]:
    return list(vars(Lstm(*operands).gradients(*results)).values())


def _rank(site: Site) -> int:
    """The number of spatial axes, which the operator's name gives: 2 for max_pool2d."""
    return int(re.findall(r"(\d)d", str(site.node.target))[0])


@lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(site: Site, x: Value, kernel: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes, _: bool) -> Any:
    rank = _rank(site)
    kernel, strides, padding, dilations = _per_axis(rank, kernel, strides or kernel, padding, dilations)
    space, pooled = x.shape[-rank:], site.shape[-rank:]
    # torch's ceil_mode is not ONNX's, so the end is padded for as many windows as torch makes.
    reach = np.multiply(strides, np.subtract(pooled, 1)) + np.multiply(dilations, np.subtract(kernel, 1)) + 1
    pads = [*padding, *np.maximum(reach - space - padding, padding).tolist()]
    options = {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}
    batched = x if x.rank == rank + 2 else x.reshape(1, *x.shape)
    if not any(user.args[1] for user in site.node.users):  # without indices the runtime is much faster
        return [batched.apply("MaxPool", **options).reshape(*site.shape)]
    if "pooling_positions" in site.graph.rewrites and math.prod(kernel) <= pooling.MOST_TAPS and max(dilations) == 1:
        positions = pooling.positions_of_maxima(batched, pooled, kernel, strides, pads)
        return [each.reshape(*site.shape) for each in (batched.apply("MaxPool", **options), positions)]
    y, positions = site.graph.multi("MaxPool", 2, batched, **options)
    return [y.reshape(*site.shape), positions.apply("Mod", math.prod(space)).reshape(*site.shape)]


@lowers(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
@lowers(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward)
def max_pool_backward(site: Site, dy: Value, x: Value, *options: Any) -> Value:
    planes = math.prod(x.shape[: -_rank(site)])
    positions, updates = options[-1].reshape(planes, -1), dy.reshape(planes, -1)
    zeros = site.full(0).reshape(planes, -1)
    scattered = zeros.apply("ScatterElements", positions, updates, axis=1, reduction="add")
    return scattered.reshape(*x.shape)


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(site: Site, x: Value, pooled: Sizes) -> list[Value]:
    """Gather each window, its last element repeated to make all of one length, and take the maximum."""
    rank = _rank(site)
    space = x.shape[-rank:]
    positions = np.zeros([1] * 2 * rank, np.int64)
    for axis, (length, count) in enumerate(zip(space, site.shape[-rank:], strict=True)):
        starts, stops = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
        windows = np.minimum(starts[:, None] + np.arange(max(stops - starts)), stops[:, None] - 1)
        positions = positions * length + np.expand_dims(windows, [a for a in range(2 * rank) if a % rank != axis])
    positions = positions.reshape(math.prod(positions.shape[:rank]), -1)
    values = x.reshape(-1, math.prod(space)).apply("Gather", positions, axis=1)
    best = values.apply("ArgMax", axis=2, keepdims=0) + np.arange(len(positions)) * positions.shape[1]
    chosen = site.graph.op("Gather", positions.ravel(), best)
    return [arrays.reduce("ReduceMax", values, [2]).reshape(*site.shape), chosen.reshape(*site.shape)]


def _matrices(site: Site, input_shape: Sizes, *options: Any) -> list[Array]:
    """Those of the site's operator or, in the backward pass, of its forward operator."""
    operator = getattr(aten, str(site.node.target).split(".")[1].removesuffix("_backward"))
    space = tuple(input_shape[-_rank(site) :])
    return resampling.measure(lambda x: operator(torch.from_numpy(x), *options).numpy(), space)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
@lowers(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
def resample(site: Site, x: Value, *options: Any) -> Value:
    return resampling.forward(x, _matrices(site, x.shape, *options))


@lowers(aten.avg_pool2d, aten.avg_pool3d)
def average_pool(site: Site, x: Value, *options: Any) -> Value:
    kernel, strides, padding, ceil_mode, count_padding, divisor = options
    if ceil_mode or divisor or x.rank != _rank(site) + 2:  # where ONNX's operator differs from torch's
        return resample(site, x, *options)
    kernel, strides, padding = _per_axis(_rank(site), kernel, strides or kernel, padding)
    geometry = {"kernel_shape": kernel, "strides": strides, "pads": padding * 2}
    return x.apply("AveragePool", count_include_pad=int(count_padding), **geometry)


@lowers(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def average_pool_backward(site: Site, dy: Value, x: Value, *options: Any) -> Value:
    # Adaptive pooling has one option, the size of its result, which its backward operator is not given.
    return resampling.gradient(dy, _matrices(site, x.shape, *options or [dy.shape[-_rank(site) :]]))


@lowers(aten._upsample_bilinear2d_aa_backward, aten._upsample_bicubic2d_aa_backward)
def upsample_backward(site: Site, dy: Value, size: Sizes, input_shape: Sizes, *options: Any) -> Value:
    return resampling.gradient(dy, _matrices(site, input_shape, size, *options))
