"""Quantized tensors, as QuantizeLinear and DequantizeLinear. Runtimes find their integer kernels by these nodes."""

from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # which defines torch.ops.quantized_decomposed
from onnx import TensorProto

from runner.export.fx2onnx.rules.table import Site, aten, lowers
from runner.export.graph import Unsupported, Value
from runner.export.program import FLOAT8
from runner.quantization import operators
from runner.recomputation import RecomputedMode

BLOCKS_OPSET = 21  # the first with blocks, and with codes of 4 bits
decomposed = torch.ops.quantized_decomposed

# Twins of our operators that torch does not take apart. They are only ever traced.
_library = torch.library.Library("runner", "FRAGMENT")
for _name, _schema in operators.SCHEMAS.items():
    _library.define(_name + _schema)
torch.library.register_fake("runner::fake_quantize", lambda x, *_: torch.empty_like(x), lib=_library)
torch.library.register_fake(
    "runner::dequantize", lambda codes, *_: codes.new_empty(codes.shape, dtype=torch.float32), lib=_library
)
_TWINS = {operators.fake_quantize: torch.ops.runner.fake_quantize, operators.dequantize: torch.ops.runner.dequantize}


class WholeQuantizers(RecomputedMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _TWINS.get(func, func)(*args, **(kwargs or {}))


@lowers(torch.ops.runner.fake_quantize)
def fake_quantize(site: Site, x: Value, scale: Value, zero_point: Value | None, low: int, high: int, *_: Any) -> Value:
    zero_point = zero_point or site.graph.constant(np.zeros(_flat_shape(scale)), FLOAT8)
    return _there_and_back(x, scale, zero_point, low, high)


@lowers(torch.ops.runner.dequantize)
def dequantize(site: Site, codes: Value, scale: Value, zero_point: Value | None, bits: int) -> Value:
    return dequantized(codes, scale, zero_point, bits)


@lowers(aten.fake_quantize_per_tensor_affine_cachemask)
def fake_quantize_per_tensor(site: Site, x: Value, scale: Any, zero_point: Any, low: int, high: int) -> list[Value]:
    scale, zero_point = site.promote(scale).reshape(), _as_codes(site, zero_point, low, high).reshape()
    return [_there_and_back(x, scale, zero_point, low, high), _is_in_range(x, scale, zero_point, low, high)]


@lowers(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def fake_quantize_by_tensors(site: Site, x: Value, scale: Value, zero_point: Value, _: Value, *ends: int) -> Any:
    return fake_quantize_per_tensor(site, x, scale, zero_point, *ends)


@lowers(aten.fake_quantize_per_channel_affine_cachemask)
def fake_quantize_per_channel(site: Site, x: Value, scale: Value, zero_point: Value, axis: int, *ends: int) -> Any:
    scale, zero_point = _along(site.promote(scale), axis, x), _along(_as_codes(site, zero_point, *ends), axis, x)
    return [_there_and_back(x, scale, zero_point, *ends), _is_in_range(x, scale, zero_point, *ends)]


@lowers(decomposed.quantize_per_tensor)
def quantize_per_tensor(site: Site, x: Value, scale: Any, zero_point: Any, low: int, high: int, *_: Any) -> Value:
    return _quantized(x, _number(site, scale, np.float32), _number(site, zero_point, site.dtype), low, high)


@lowers(decomposed.dequantize_per_tensor)
def dequantize_per_tensor(site: Site, codes: Value, scale: Any, zero_point: Any, *_: Any) -> Value:
    return codes.apply("DequantizeLinear", _number(site, scale, np.float32), _number(site, zero_point, codes.dtype))


@lowers(decomposed.dequantize_per_channel)
def dequantize_per_channel(
    site: Site, codes: Value, scale: Value, zero_point: Value | None, axis: int, *_: Any
) -> Value:
    zero_point = zero_point and _along(zero_point.cast(codes.dtype), axis, codes)
    return dequantized(codes, _along(scale, axis, codes), zero_point, 8 * codes.dtype.itemsize)


def dequantized(codes: Value, scale: Value, zero_point: Value | None, bits: int) -> Value:
    """`scale` has the rank of `codes`, and one number for each block."""
    scale, axes = scale.cast(np.float32), [axis for axis, count in enumerate(scale.shape) if count > 1]
    blocked = [axis for axis in axes if scale.shape[axis] != codes.shape[axis]]
    if not blocked and len(axes) < 2:
        return codes.apply("DequantizeLinear", *_per_axis(scale, zero_point), **_axis(scale))
    others = [axis for axis in range(codes.rank) if scale.shape[axis] != codes.shape[axis]]
    if len(others) != 1:
        raise Unsupported("its blocks span several axes")
    codes.graph.opset = BLOCKS_OPSET
    if bits <= 4 and codes.dtype == np.int8 and zero_point:
        codes, zero_point = (x.apply("Cast", to=TensorProto.INT4) for x in (codes, zero_point))
    block = codes.shape[others[0]] // scale.shape[others[0]]
    return codes.apply("DequantizeLinear", scale, zero_point, axis=others[0], block_size=block)


def _there_and_back(x: Value, scale: Value, zero_point: Value, low: int, high: int) -> Value:
    if x.dtype != np.float32:
        raise Unsupported(f"QuantizeLinear takes float32, and not {x.dtype}")
    codes = _quantized(x, scale, zero_point, low, high)
    return codes.apply("DequantizeLinear", *_per_axis(scale, zero_point), **_axis(scale))


def _quantized(x: Value, scale: Value, zero_point: Value, low: int, high: int) -> Value:
    """QuantizeLinear knows only the whole range of its type."""
    if zero_point.dtype != FLOAT8 and high - low < 255:
        lowest, highest = ((end - zero_point.cast(np.float32)) * scale for end in (low, high))
        x = x.apply("Max", lowest).apply("Min", highest)
    return x.apply("QuantizeLinear", *_per_axis(scale, zero_point), **_axis(scale))


def _is_in_range(x: Value, scale: Value, zero_point: Value, low: int, high: int) -> Value:
    """Where a gradient passes."""
    codes = (x / scale).apply("Round") + zero_point.cast(x.dtype)
    return ~((codes < low) | (codes > high))


def _per_axis(scale: Value, zero_point: Value | None) -> list[Value | None]:
    return [scale.reshape(*_flat_shape(scale)), zero_point and zero_point.reshape(*_flat_shape(scale))]


def _flat_shape(scale: Value) -> list[int]:
    return [scale.size] if scale.size > 1 else []


def _axis(scale: Value) -> dict[str, int]:
    return {"axis": scale.shape.index(scale.size)} if scale.size > 1 else {}


def _along(vector: Value, axis: int, like: Value) -> Value:
    return vector.reshape(*(vector.size if each == axis % like.rank else 1 for each in range(like.rank)))


def _number(site: Site, number: Any, dtype: Any) -> Value:
    return number.cast(dtype).reshape() if isinstance(number, Value) else site.graph.constant(number, dtype)


def _as_codes(site: Site, zero_point: Any, low: int, high: int) -> Value:
    if not (0 <= low <= high <= 255 or -128 <= low <= high <= 127):
        raise Unsupported(f"codes from {low} to {high} do not fit into 8 bits")
    dtype = np.int8 if low < 0 else np.uint8
    return zero_point.cast(dtype) if isinstance(zero_point, Value) else site.graph.constant(zero_point, dtype)
