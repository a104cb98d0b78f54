"""Faults of OpenVINO 2026.5 on the CPU. Needs openvino and onnx. Prints FAILS for each that is there."""

import importlib
import sys

import numpy as np
import onnx

sys.modules["openvino_telemetry"] = None  # or the import would send telemetry
core = importlib.import_module("openvino").Core()


def check(name, graph, inputs, expected):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {graph}')
    onnx.checker.check_model(model, full_check=True)
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    actual = compiled(inputs)[0]
    outcome = "no fault" if np.array_equal(actual, expected) else "FAILS"
    print(f"{name}: {outcome}: {actual.tolist()}, expected {expected.tolist()}")


x, d = np.array([100_000_001], np.int32), np.array([7], np.int32)
check("integer_remainder", "(int32[1] x, int32[1] d) => (int32[1] y) { y = Mod (x, d) }", [x, d], x % d)

x, bits = np.array([1 << 31], np.uint32), np.array([16], np.uint32)
shift = '(uint32[1] x, uint32[1] bits) => (uint32[1] y) { y = BitShift <direction = "RIGHT"> (x, bits) }'
check("unsigned_shift", shift, [x, bits], x >> bits)

x = np.full([2, 8], -np.inf, np.float32)
maximum = "(float[2,8] x) => (float[2,1] y) <int64[1] last = {-1}> { y = ReduceMax (x, last) }"
check("maximum_of_infinities", maximum, [x], x.max(-1, keepdims=True))
