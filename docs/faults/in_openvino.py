"""Faults of OpenVINO 2026.5 on the CPU. Needs openvino, onnx and torch. Prints FAILS for each that is there."""

import importlib
import os
import sys

import numpy as np
import onnx
import torch

os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so that a newer CPU takes the same kernels
sys.modules["openvino_telemetry"] = None  # or the import would send telemetry
core = importlib.import_module("openvino").Core()


def check(name, graph, inputs, expected):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {graph}')
    onnx.checker.check_model(model, full_check=True)
    try:
        read = core.read_model(model.SerializeToString())
        actual = core.compile_model(read, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]
    except Exception as error:
        print(f"{name}: FAILS: {str(error).strip().splitlines()[-1]}")
        return
    outcome = "no fault" if np.array_equal(actual, expected) else "FAILS"
    print(f"{name}: {outcome}: {actual.tolist()}, expected {expected.tolist()}")


x, d = np.array([100_000_001], np.int32), np.array([7], np.int32)
check("integer_remainder", "(int32[1] x, int32[1] d) => (int32[1] y) { y = Mod (x, d) }", [x, d], x % d)

x, bits = np.array([1 << 31], np.uint32), np.array([16], np.uint32)
shift = '(uint32[1] x, uint32[1] bits) => (uint32[1] y) { y = BitShift <direction = "RIGHT"> (x, bits) }'
check("unsigned_shift", shift, [x, bits], x >> bits)

x, d = np.array([5], np.uint8), np.array([10], np.uint8)
check("saturated_bytes", "(uint8[1] x, uint8[1] d) => (uint8[1] y) { y = Sub (x, d) }", [x, d], x - d)

x = np.full([2, 8], -np.inf, np.float32)
maximum = "(float[2,8] x) => (float[2,1] y) <int64[1] last = {-1}> { y = ReduceMax (x, last) }"
check("maximum_of_infinities", maximum, [x], x.max(-1, keepdims=True))

x = np.array([2, np.nan, -1], np.float32)
replaced = "(float[3] x) => (float[3] y) <float c = {7}> { a = Add (x, x) n = IsNaN (a) y = Where (n, c, a) }"
check("replaced_nan", replaced, [x], np.where(np.isnan(x), 7, x + x))

x, indices = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([[2, 0]])
gather = "(float[2,3] x, int64[1,2] indices) => (float[1,2] y) { y = GatherElements <axis = 1> (x, indices) }"
check("fewer_indices", gather, [x, indices], x[:1, [2, 0]])

# The larger of a and b, beside the gradients of their logaddexp and an update.
fused = """(float[5,10,5] p, float[5,10,5] q, float[5,10,5] u, float[5,10,5] v, float rate, float[5,10,5] g)
    => (float[5,10,5] larger, float[5,10,5] next_u, float[5,10,5] step_v) <float one = {1}> {
    a = Add (p, u)  b = Add (q, v)  first = GreaterOrEqual (a, b)  larger = Where (first, a, b)
    d = Sub (a, b)  e = Exp (d)  s = Add (e, one)  of_b = Div (g, s)
    c = Sub (b, a)  f = Exp (c)  t = Add (f, one)  of_a = Div (g, t)
    step_u = Mul (of_a, rate)  next_u = Sub (u, step_u)  step_v = Mul (of_b, rate) }"""
x = np.ones([5, 10, 5], np.float32)
check("out_of_registers", fused, [x, x, x, x, np.float32(1), x], 2 * x)

importlib.import_module("openvino.torch")
compiled = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), backend="openvino")
try:
    with torch.no_grad():
        for shape in ((2, 6, 8), (2, 7, 8), (3, 10, 8), (2, 6, 8)):
            compiled(torch.ones(shape))
    print("earlier_shape: no fault")
except RuntimeError as error:
    print(f"earlier_shape: FAILS: {error}")
