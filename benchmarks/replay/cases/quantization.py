"""Faults of ONNX Runtime on quantized files, and of torchao."""

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.replay.parts import Apply, graph
from benchmarks.replay.programs import Case, File, Quantized

# Powers of two, so that the codes of a correct runtime are those of float64.
STEP, WEIGHT_STEP, OUT_STEP = 2.0**-5, 2.0**-8, 2.0**-4
SCALES = {"step": np.float32(STEP), "weight_step": np.float32(WEIGHT_STEP), "out_step": np.float32(OUT_STEP)}
ZEROS = {"middle": np.uint8(128), "zero": np.int8(0)}
INPUT = "codes = QuantizeLinear(x, step, middle)  rounded = DequantizeLinear(codes, step, middle)"
OUTPUT = "out = QuantizeLinear(result, out_step, middle)  y = DequantizeLinear(out, out_step, middle)"


def _rounded(x: Tensor, step: float) -> Tensor:
    return (x / step).round().clamp(-128, 127) * step


def _codes(largest: int, *shape: int) -> Tensor:
    return torch.randint(-largest, largest + 1, shape, dtype=torch.int8)


def scaled_bias() -> File:
    weight, bias = _codes(60, 16, 8), torch.randint(-4000, 4000, (8,), dtype=torch.int32)
    text = f"""(float[4, 16] x) => (float[4, 8] y) {{
        {INPUT}
        w = DequantizeLinear(weight, weight_step, zero)
        b = DequantizeLinear(bias, bias_step)
        result = Gemm<alpha=0.5>(rounded, w, b)
        {OUTPUT}
    }}"""

    def simulated(x: Tensor) -> Tensor:
        return _rounded((0.5 * _rounded(x, STEP) @ weight.to(x.dtype) + bias * STEP) * WEIGHT_STEP, OUT_STEP)

    file = graph(text, 19, weight=weight, bias=bias, bias_step=np.float32(STEP * WEIGHT_STEP), **SCALES, **ZEROS)
    return File(Apply(simulated), (torch.randn(4, 16),), file, "onnxruntime")


def saturated_pairs(largest: int = 127) -> File:
    """It needs an x86 CPU without VNNI. Weights of 7 bits cannot saturate."""
    weight = _codes(largest, 32, 8)
    text = f"""(float[4, 32] x) => (float[4, 8] y) {{
        {INPUT}
        w = DequantizeLinear(weight, weight_step, zero)
        result = MatMul(rounded, w)
        {OUTPUT}
    }}"""
    model = Apply(lambda x: _rounded(_rounded(x, STEP) @ weight.to(x.dtype) * WEIGHT_STEP, OUT_STEP))
    return File(model, (torch.randn(4, 32),), graph(text, 19, weight=weight, **SCALES, **ZEROS), "onnxruntime")


def resized_codes(out_step: float = STEP) -> File:
    """The runtime resizes the codes themselves if the scale stays the same."""
    text = f"""(float[1, 2, 8, 8] x) => (float[1, 2, 16, 16] y) {{
        {INPUT}
        result = Resize<mode="linear">(rounded, , , sizes)
        {OUTPUT}
    }}"""

    def simulated(x: Tensor) -> Tensor:
        return _rounded(functional.interpolate(_rounded(x, STEP), scale_factor=2, mode="bilinear"), out_step)

    scales = SCALES | {"out_step": np.float32(out_step)}
    file = graph(text, 19, sizes=[1, 2, 16, 16], **scales, **ZEROS)
    return File(Apply(simulated), (torch.randn(1, 2, 8, 8),), file, "onnxruntime")


def reshaped_weight(zero_point: str = "") -> File:
    weight = _codes(127, 64)
    text = f"""(float[4, 8] x) => (float[4, 8] y) {{
        flat = DequantizeLinear(weight, weight_step{zero_point})
        w = Reshape(flat, shape)
        y = MatMul(x, w)
    }}"""
    model = Apply(lambda x: x @ weight.view(8, 8).to(x.dtype) * WEIGHT_STEP)
    file = graph(text, 21, weight=weight, shape=[8, 8], **SCALES, **ZEROS)
    return File(model, (torch.randn(4, 8),), file, "onnxruntime")


def _int8_weights(model: nn.Module) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


def _dequantized(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for own, quantized in zip(model.parameters(), _int8_weights(copy.deepcopy(model)).parameters(), strict=True):
            own.copy_(quantized.dequantize())
    return model


def overflow_before_the_scale(dtype: torch.dtype = torch.float16) -> Quantized:
    """The inputs are as large as the outliers in a language model."""
    model = nn.Sequential(nn.Linear(256, 16, bias=False)).to(dtype)
    return Quantized(model, ((40 * torch.randn(4, 256)).to(dtype),), _int8_weights, _dequantized)


OLD = "onnxruntime-1.24.1"
CASES = [
    Case(
        "microsoft/onnxruntime/issues/28130",
        "ONNX Runtime's quantized `Gemm` multiplies the bias by `alpha` too",
        scaled_bias,
        library=OLD,
    ),
    Case(
        "microsoft/onnxruntime/issues/19109",
        "ONNX Runtime's 8-bit product saturates on a CPU without VNNI",
        saturated_pairs,
        twin=partial(saturated_pairs, largest=63),
        known=True,
    ),
    Case(
        "microsoft/onnxruntime/issues/28448",
        "ONNX Runtime's linear `Resize` of codes rounds them down",
        resized_codes,
        library=OLD,
        twin=partial(resized_codes, OUT_STEP),
    ),
    Case(
        "microsoft/onnxruntime/issues/28491",
        "ONNX Runtime loses the negative codes of a weight that is reshaped",
        reshaped_weight,
        library=OLD,
        twin=partial(reshaped_weight, ", zero"),
    ),
    Case(
        "pytorch/ao/issues/1662",
        "torchao's product with int8 weights overflows in float16, since it scales last",
        overflow_before_the_scale,
        twin=partial(overflow_before_the_scale, torch.bfloat16),
    ),
]
