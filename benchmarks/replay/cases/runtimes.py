"""Faults of ONNX Runtime and OpenVINO, on files without quantization."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.replay.parts import Apply, graph
from benchmarks.replay.programs import Case, File


def idle_transpose(first: str = "Transpose<perm=[0, 1]>") -> File:
    model = nn.Linear(8, 5).requires_grad_(False)
    text = f"""(float[8, 8] x) => (float[8, 5] y) {{
        same = {first}(x)
        product = MatMul(same, weight)
        y = Add(product, bias)
    }}"""
    return File(model, (torch.randn(8, 8),), graph(text, 18, weight=model.weight.T, bias=model.bias), "onnxruntime")


def pooled_past_the_edge() -> File:
    text = """(float[2, 3, 10, 10] x) => (float[2, 3, 6, 6] y) {
        y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)
    }"""
    return File(nn.AvgPool2d(3, 2, 1, ceil_mode=True), (torch.randn(2, 3, 10, 10),), graph(text, 18), "onnxruntime")


def nearest_at_a_tie(device: str = "openvino") -> File:
    text = """(float[1, 2, 4, 20] x) => (float[1, 2, 4, 6] y) {
        y = Resize<mode="nearest", nearest_mode="round_prefer_ceil">(x, , , sizes)
    }"""
    model = Apply(lambda x: x[..., (2 * torch.arange(6) + 1) * 20 // 12])
    return File(model, (torch.randn(1, 2, 4, 20),), graph(text, 18, sizes=[1, 2, 4, 6]), device)


def integer_power(device: str = "openvino") -> File:
    """A hash of token ids."""
    text = """(int64[4, 8] x) => (float[4, 8] y) {
        power = Pow(x, seven)
        bucket = BitwiseAnd(power, mask)
        y = Cast<to=1>(bucket)
    }"""
    model = Apply(lambda x: (x**7 & 63).float())
    return File(model, (torch.randint(2, 21, (4, 8)),), graph(text, 18, seven=np.int64(7), mask=np.int64(63)), device)


def softplus_far_below_zero(device: str = "openvino") -> File:
    text = "(float[4, 32] x) => (float[4, 32] y) { y = Softplus(x) }"
    return File(Apply(functional.softplus), (-75 + torch.randn(4, 32),), graph(text, 18), device)


OLD = "onnxruntime-1.24.1"
CASES = [
    Case(
        "microsoft/onnxruntime/issues/32228",
        "ONNX Runtime folds a `Transpose` that moves nothing into `Gemm` as a real one",
        idle_transpose,
        library=OLD,
        twin=partial(idle_transpose, "Identity"),
    ),
    Case(
        "microsoft/onnxruntime/pull/29629",
        "ONNX Runtime's `AveragePool` counts cells beyond the padding",
        pooled_past_the_edge,
        library=OLD,
    ),
    Case(
        "openvinotoolkit/openvino/issues/36023",
        "OpenVINO's `Resize` takes the wrong neighbour at a tie",
        nearest_at_a_tie,
        twin=partial(nearest_at_a_tie, "onnxruntime"),
    ),
    Case(
        "openvinotoolkit/openvino/issues/35838",
        "OpenVINO's `Pow` of integers is not exact",
        integer_power,
        twin=partial(integer_power, "onnxruntime"),
    ),
    Case(
        "openvinotoolkit/openvino/issues/35931",
        "OpenVINO's `Softplus` loses all digits far below zero",
        softplus_far_below_zero,
        twin=partial(softplus_far_below_zero, "onnxruntime"),
    ),
]
