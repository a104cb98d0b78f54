"""Operators that combine elements along axes, matrix products among them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from runner.export import arrays, normalization
from runner.export.fx2onnx.rules.table import RULES, Rule, Site, aten, lowers, prims
from runner.export.graph import Value
from runner.export.quantized_products import quantized_product

Axes = Sequence[int] | int | None


def _listed(x: Value, axes: Axes) -> Sequence[int]:
    """To torch, no axes means all of them."""
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def _reduction(operator: str, site: Site, x: Value, axes: Axes = None, *_: Any) -> Value:
    operand = site.promote(x).cast(np.int32) if site.dtype == bool else site.promote(x)
    return site.promote(arrays.reduce(operator, operand, _listed(x, axes))).reshape(*site.shape)


def _position(operator: str, site: Site, x: Value, axis: int | None, keep: bool) -> Value:
    operand = x.cast(np.int32) if x.dtype == bool else x
    return (operand.reshape(-1) if axis is None else operand).apply(operator, axis=axis or 0).reshape(*site.shape)


def _with_position(value: Rule, position: Rule) -> Rule:
    return lambda *call: (value(*call), position(*call))


RULES |= dict.fromkeys([aten.amax, aten.max.default], partial(_reduction, "ReduceMax"))
RULES |= dict.fromkeys([aten.amin, aten.min.default], partial(_reduction, "ReduceMin"))
RULES[prims.prod] = partial(_reduction, "ReduceProd")
RULES |= {aten.argmax: partial(_position, "ArgMax"), aten.argmin: partial(_position, "ArgMin")}
RULES[aten.max.dim] = _with_position(RULES[aten.amax], RULES[aten.argmax])
RULES[aten.min.dim] = _with_position(RULES[aten.amin], RULES[aten.argmin])


@lowers(aten.any)
def any_of(site: Site, x: Value, axes: Axes = None, *_: Any) -> Value:
    return _reduction("ReduceMax", site, x.cast(bool), axes)  # for bytes, torch returns bytes


@lowers(aten.sum.dim_IntList)
def total(site: Site, x: Value, axes: Axes, keep: bool, dtype: Any) -> Value:
    return arrays.total(site.promote(x), _listed(x, axes), keep)


@lowers(aten.mean.dim)
def mean(site: Site, x: Value, axes: Axes, keep: bool, dtype: Any) -> Value:
    return arrays.mean(site.promote(x), _listed(x, axes), keep)


@lowers(aten.mean.default)
def mean_of_all(site: Site, x: Value, dtype: Any) -> Value:
    return mean(site, x, None, False, dtype)


@lowers(aten.var_mean.correction)
def variance_and_mean(site: Site, x: Value, axes: Axes, correction: float | None, keep: bool) -> list[Value]:
    average, biased = normalization.moments(x, _listed(x, axes))
    count = x.size / average.size
    corrected = biased * count / max(count - (1 if correction is None else correction), 0)
    return [corrected.reshape(*site.shape), average.reshape(*site.shape)]


@lowers(aten.var.correction)
def variance(site: Site, *arguments: Any) -> Value:
    return variance_and_mean(site, *arguments)[0]


@lowers(aten.cumsum)
def cumulative_sum(site: Site, x: Value, axis: int, dtype: Any) -> Value:
    return site.promote(x).apply("CumSum", np.array(axis, np.int64))


@lowers(aten._softmax)
def softmax(site: Site, x: Value, axis: int, half_to_float: bool) -> Value:
    return site.promote(x).apply("Softmax", axis=axis)


@lowers(aten._safe_softmax)
def safe_softmax(site: Site, x: Value, axis: int, dtype: Any) -> Value:
    """Attention's softmax: a row that is masked out entirely gives zeros, not NaN."""
    scores = site.node.all_input_nodes[0]
    while scores.target in (aten.view.default, aten._unsafe_view.default):
        scores = scores.all_input_nodes[0]
    if scores.target is aten.bmm.default:  # no mask was added
        return softmax(site, x, axis, False)
    if "masked_rows" in site.graph.rewrites:
        has_keys = arrays.reduce("ReduceMax", x, [axis]) > -np.inf
    else:  # as torch defines it
        has_keys = arrays.reduce("ReduceMax", (x > -np.inf).cast(site.dtype), [axis]) > 0
    # No finite bound would do for all rows: float32's lowest number is -inf in 16 bits.
    least = has_keys.where(site.promote(-np.inf), site.promote(0))
    return softmax(site, x.apply("Max", least), axis, False) * has_keys.cast(site.dtype)


@lowers(aten._log_softmax)
def log_softmax(site: Site, x: Value, axis: int, half_to_float: bool) -> Value:
    return site.promote(x).apply("LogSoftmax", axis=axis)


@lowers(aten.mm.default, aten.bmm.default)
def matrix_product(site: Site, x: Value, y: Value) -> Value:
    return _gemm(x, y) if x.rank == 2 and x.dtype.kind == "f" else x.apply("MatMul", y)


@lowers(aten.addmm.default)
def add_product(site: Site, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    if x.dtype.kind != "f":  # for which runtimes lack Gemm
        return x.apply("MatMul", y) * int(alpha) + bias * int(beta)
    return _gemm(x, y, bias if beta else None, alpha=float(alpha), beta=float(beta))


def _gemm(x: Value, y: Value, bias: Value | None = None, **scales: float) -> Value:
    """With the operands' transpositions as attributes. ONNX Runtime folds only some of them by itself."""
    (x, x_flipped), (y, y_flipped) = _before_transposing(x), _before_transposing(y)
    if y_flipped and not x_flipped and set(scales.values()) <= {1.0} and (product := quantized_product(x, y)):
        return product + bias if bias else product
    return x.apply("Gemm", y, bias, transA=x_flipped, transB=y_flipped, **scales)


def _before_transposing(matrix: Value) -> tuple[Value, int]:
    node = matrix.graph.producers.get(matrix)
    if node and node.operator == "Transpose" and node.inputs[0]:
        source, flipped = _before_transposing(node.inputs[0])
        return source, 1 - flipped
    return matrix, 0
