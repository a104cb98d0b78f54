"""Faults of ONNX Runtime 1.32. Needs onnxruntime and onnx. Prints FAILS for each that is there."""

import os

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

# Without keepdims the means broadcast along the other axis, so this is not a LayerNorm.
model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
    main (float[4,4] x) => (float[4,4] y)
    <float two = {2}, float eps = {1e-5}, int64[1] last = {-1}, float[4] gain = {1, 1, 1, 1}> {
        squares = Pow (x, two)
        mean = ReduceMean <keepdims = 0> (squares, last)
        padded = Add (mean, eps)
        root = Sqrt (padded)
        scaled = Div (x, root)
        y = Mul (scaled, gain)
    }""")
x = np.arange(16.0).reshape(4, 4)
[y] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.astype(np.float32)})
error = np.abs(y - x / np.sqrt((x**2).mean(-1) + 1e-5)).max()
print(f"norm_fusion: {'FAILS' if error > 1e-4 else 'no fault'}: off by {error:.2g}")

# The first pair rounds to quarters. The optimizer merges the two pairs into one, which rounds to fiftieths.
model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
    main (float[16] x) => (float[16] y)
    <float coarse = {0.25}, float fine = {0.02}, uint8 zero = {128}> {
        first = QuantizeLinear (x, coarse, zero)
        rounded = DequantizeLinear (first, coarse, zero)
        second = QuantizeLinear (rounded, fine, zero)
        y = DequantizeLinear (second, fine, zero)
    }""")
x = np.linspace(-1, 1, 16)
[y] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.astype(np.float32)})
error = np.abs(y - np.round(x * 4) / 4).max()
print(f"merged_quantizers: {'FAILS' if error > 0.02 else 'no fault'}: off by {error:.2g}")

# Only the activations are quantized. The optimizer quantizes the weight too, which here loses its small elements.
model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
    main (float[1,2] x) => (float[1,2] y)
    <float scale = {0.01}, uint8 zero = {128}, float[2,2] weight = {1000, 0, 0, 1}, float[2] bias = {0, 0}> {
        before = QuantizeLinear (x, scale, zero)
        rounded = DequantizeLinear (before, scale, zero)
        product = Gemm (rounded, weight, bias)
        after = QuantizeLinear (product, scale, zero)
        y = DequantizeLinear (after, scale, zero)
    }""")
[y] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.float32([[0, 1]])})
error = np.abs(y - [0, 1]).max()
print(f"quantized_weight: {'FAILS' if error > 0.02 else 'no fault'}: off by {error:.2g}")
