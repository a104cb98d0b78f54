"""Operators that work element by element."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from runner.export.fx2onnx.rules.table import RULES, Rule, Site, aten, lowers, prims
from runner.export.graph import Value
from runner.export.program import numpy_dtype

Number = Value | float


def _direct(operator: str) -> Rule:
    return lambda site, *operands: site.graph.op(operator, *map(site.promote, operands))


def _rounding(operator: str) -> Rule:
    return lambda site, x: x.apply(operator) if x.dtype.kind == "f" else x


def _compare(operator: str, site: Site, *operands: Number) -> Value:
    common = numpy_dtype(torch.result_type(*site.traced_arguments()))
    common = np.dtype(np.int32) if common.kind == "b" else common
    return site.graph.op(operator, *(x.cast(common) if isinstance(x, Value) else x for x in operands))


def _bitwise(operator: str) -> Rule:
    return lambda site, *operands: _direct(operator if site.dtype == bool else f"Bitwise{operator}")(site, *operands)


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Neg Reciprocal Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
for _name in _SAME_NAME.split():
    RULES[getattr(aten, _name.lower()).default] = _direct(_name)
for _name in ("Ceil", "Floor", "Round"):
    RULES[getattr(aten, _name.lower()).default] = _rounding(_name)
for _name in ("And", "Not", "Or", "Xor"):
    RULES[getattr(aten, f"logical_{_name.lower()}")] = _direct(_name)
    RULES[getattr(aten, f"bitwise_{_name.lower()}")] = _bitwise(_name)
RULES |= {
    aten._neg_view: _direct("Neg"),
    aten.maximum: _direct("Max"),
    aten.minimum: _direct("Min"),
    aten.eq: partial(_compare, "Equal"),
    aten.lt: partial(_compare, "Less"),
    aten.le: partial(_compare, "LessOrEqual"),
    aten.gt: partial(_compare, "Greater"),
    aten.ge: partial(_compare, "GreaterOrEqual"),
}


@lowers(aten.ne)
def not_equal(site: Site, x: Value, y: Number) -> Value:
    return ~_compare("Equal", site, x, y)


@lowers(aten.add)
def add(site: Site, x: Number, y: Number, alpha: float) -> Value:
    x, y = site.promote(x), site.promote(y)
    return x | y if site.dtype == bool else x + y * alpha


@lowers(aten.sub)
def subtract(site: Site, x: Number, y: Number, alpha: float) -> Value:
    return site.promote(x) - site.promote(y) * alpha


@lowers(aten.mul)
def multiply(site: Site, x: Number, y: Number) -> Value:
    x, y = site.promote(x), site.promote(y)
    return x & y if site.dtype == bool else x * y


@lowers(aten.div, aten.true_divide)
def divide(site: Site, x: Number, y: Number, rounding: str | None = None) -> Value:
    x, y = site.promote(x), site.promote(y)
    if rounding is None:
        return x / y
    if site.dtype.kind != "f":
        return (x - x.apply("Mod", y)) / y if rounding == "floor" else x / y
    return (x / y).apply("Floor") if rounding == "floor" else truncate(site, x / y)


@lowers(aten.floor_divide)
def floor_divide(site: Site, x: Number, y: Number) -> Value:
    return divide(site, x, y, "floor")


@lowers(aten.remainder)
def remainder(site: Site, x: Number, y: Number) -> Value:
    return site.promote(x) - floor_divide(site, x, y) * site.promote(y)


@lowers(aten.fmod)
def fmod(site: Site, x: Number, y: Number) -> Value:
    return site.promote(x).apply("Mod", site.promote(y), fmod=1)


@lowers(aten.trunc)
def truncate(site: Site, x: Value) -> Value:
    return x.apply("Abs").apply("Floor") * x.apply("Sign") if x.dtype.kind == "f" else x


@lowers(aten.pow)
def power(site: Site, x: Number, exponent: Number) -> Value:
    x = site.promote(x)
    if exponent in (1, 2):
        return x * x if exponent == 2 else x
    result = x.apply("Pow", site.promote(exponent))
    if x.dtype.kind == "i" and isinstance(exponent, Value):  # torch gives zero for a negative power of zero
        return x.apply("Equal", 0).where(exponent.apply("Equal", 0).cast(x.dtype), result)
    return result


@lowers(aten.rsqrt)
def reciprocal_root(site: Site, x: Value) -> Value:
    return 1 / site.promote(x).apply("Sqrt")


@lowers(aten.log2)
def log2(site: Site, x: Value) -> Value:
    return site.promote(x).apply("Log") / math.log(2)


@lowers(aten.log1p)
def log1p(site: Site, x: Value) -> Value:
    # In float64, where 1 + x keeps the digits of a small x.
    return (x.cast(np.float64) + 1).apply("Log").cast(site.dtype)


@lowers(aten.expm1)
def expm1(site: Site, x: Value) -> Value:
    return (x.cast(np.float64).apply("Exp") - 1).cast(site.dtype)


@lowers(aten.isnan)
def is_nan(site: Site, x: Value) -> Value:
    return x.cast(np.float32).apply("IsNaN")


@lowers(aten.clamp)
def clamp(site: Site, x: Value, low: Number | None, high: Number | None) -> Value:
    x = site.promote(x)
    bounds = [None if bound is None else site.promote(bound) for bound in (low, high)]
    if all(bound is None or bound.rank == 0 for bound in bounds):
        return x.apply("Clip", *bounds)
    for operator, bound in zip(("Max", "Min"), bounds, strict=True):
        x = x.apply(operator, bound) if bound else x
    return x


@lowers(aten.where.self)
def where(site: Site, condition: Value, x: Number, y: Number) -> Value:
    x, y = site.promote(x), site.promote(y)
    return (condition & x) | (~condition & y) if site.dtype == bool else condition.where(x, y)


@lowers(aten._to_copy, prims.convert_element_type)
def convert(site: Site, x: Value, *_: Any) -> Value:
    return site.promote(x)
