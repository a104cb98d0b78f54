"""Faults of IREE 3.14. Needs iree-base-compiler, iree-base-runtime and onnx. Prints FAILS for each that is there."""

import iree.compiler
import iree.runtime
import numpy as np
import onnx
from iree.compiler.extras import onnx_importer

FLAGS = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
DO_NOT_COMPILE = {
    "unequal_padding": """(float[1,1,2,2] x, float[1,1,3,3] w) => (float[1,1,4,4] y) {
        y = ConvTranspose <strides = [2, 2], pads = [1, 1, 0, 0]> (x, w) }""",
    "depthwise_transposed": """(float[2,2,2,2] x, float[2,1,3,3] w) => (float[2,2,2,2] y) {
        y = ConvTranspose <group = 2, pads = [1, 1, 1, 1]> (x, w) }""",
    "grouped_3d": """(float[1,2,4,4,4] x, float[2,1,3,3,3] w) => (float[1,2,2,2,2] y) {
        y = Conv <group = 2> (x, w) }""",
    "negative_padding": """(float[4] x) => (float[3] y) <int64[2] widths = {-1, 0}> {
        y = Pad (x, widths) }""",
    "slice_into_scatter": """(float[3,4,4,4] x, int64[3,4,4,1] at) => (float[3,4,4,4] y)
        <int64[1] three = {3}, int64[1] four = {4}> {
        column = Slice (x, three, four, three)
        y = ScatterElements <axis = 3> (x, at, column) }""",
    "unsigned": """(int64[2] x) => (uint32[2] y) {
        y = Cast <to = 12> (x) }""",
}


def compile_graph(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {text}')
    onnx.checker.check_model(model, full_check=True)
    info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model))
    module = info.create_module(context=onnx_importer.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    return iree.compiler.compile_str(module.get_asm(), extra_args=[*FLAGS, "--iree-llvmcpu-target-cpu=host"])


for name, graph in DO_NOT_COMPILE.items():
    try:
        compile_graph(graph)
        print(f"{name}: no fault")
    except iree.compiler.CompilerToolError as error:
        print(f"{name}: FAILS: {str(error).partition('error: ')[2].splitlines()[0][:120]}")

x = np.arange(10_000, dtype=np.float32)
binary = compile_graph("(float[10000] x) => (float[10000] y) { y = Sin (x) }")
y = iree.runtime.load_vm_flatbuffer(binary, driver="local-task").main(x).to_host()
error = np.abs(y - np.sin(x.astype(np.float64))).max()
print(f"sine: {'FAILS' if error > 1e-5 else 'no fault'}: off by {error:.2g}, NumPy's float32 by", end=" ")
print(f"{np.abs(np.sin(x) - np.sin(x.astype(np.float64))).max():.2g}")
