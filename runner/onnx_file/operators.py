"""Operators for ONNX's reference evaluator. They are written in torch, which is quicker and can imitate rounding."""

from typing import Any

import numpy as np
import torch
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op, op_conv, op_matmul, op_max_pool
from torch import Tensor
from torch.nn import functional

from runner.export.graph import Array
from runner.quantization.activations import along
from runner.quantization.operators import Grid

DOMAIN = "runner"


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(array))


def _padded(x: Array, pads: list[int] | None, value: float) -> Tensor:
    top, left, bottom, right = pads or [0] * 4
    return functional.pad(_tensor(x), [int(each) for each in (left, right, top, bottom)], value=value)


def _is_usual(x: Array, attributes: dict[str, Any]) -> bool:
    return x.ndim == 4 and x.dtype == np.float32 and attributes["auto_pad"] == "NOTSET"


class Conv(op_conv.Conv):
    def _run(self, x: Array, weight: Array, bias: Array | None = None, **keys: Any) -> Any:  # type: ignore[override]
        if not _is_usual(x, keys):
            return super()._run(x, weight, bias, **keys)
        operands = _padded(x, keys["pads"], 0), _tensor(weight), None if bias is None else _tensor(bias)
        return (functional.conv2d(*operands, keys["strides"] or 1, 0, keys["dilations"] or 1, keys["group"]).numpy(),)


class MaxPool(op_max_pool.MaxPool):
    def _run(self, x: Array, **keys: Any) -> Any:  # type: ignore[override]
        if not _is_usual(x, keys) or keys["ceil_mode"] or len(self.onnx_node.output) > 1:
            return super()._run(x, **keys)
        window = keys["kernel_shape"], keys["strides"] or 1, 0, keys["dilations"] or 1
        return (functional.max_pool2d(_padded(x, keys["pads"], -np.inf), *window).numpy(),)


class MatMul(op_matmul.MatMul):
    def _run(self, x: Array, y: Array) -> Any:
        return ((_tensor(x) @ _tensor(y)).numpy(),)


class DequantizeLinear(load_op("", "DequantizeLinear")):  # type: ignore[misc]
    """The evaluator has none for opsets before 19. Later ones only add types and blocks."""


class Codes(OpRun):
    """QuantizeLinear. Given a device's codes, it passes those on, and adds two outputs to judge them by.

    These are the values before rounding, and the values nearest to them that round to the device's codes.
    """

    op_domain = DOMAIN

    def _run(self, x: Array, scale: Array, zero_point: Array, codes: Array | None = None, axis: int = 1) -> Any:
        values, ends = _tensor(x), np.iinfo(zero_point.dtype)
        step, zero = (_tensor(each.astype(np.float32)) for each in (scale, zero_point))
        step, zero = (along(each, axis, values) if each.numel() > 1 else each.reshape(()) for each in (step, zero))
        scaled = Grid(step, zero, ends.min, ends.max).scaled(values)
        if codes is None:
            return ((scaled.round() + zero).numpy().astype(zero_point.dtype),)
        own = _tensor(codes.astype(np.float32)) - zero
        return codes, scaled.numpy(), scaled.clamp(own - 0.5, own + 0.5).numpy()


OPERATORS: list[type[OpRun]] = [Conv, MaxPool, MatMul, DequantizeLinear, Codes]
