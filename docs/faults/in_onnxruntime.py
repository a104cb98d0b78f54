"""A fault of ONNX Runtime 1.32. Needs onnxruntime and onnx. Prints FAILS if it is there."""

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
