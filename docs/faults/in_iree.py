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
    "constant_power": """(int32[2] x) => (int32[2] y) <int32 three = {3}> {
        y = Pow (x, three) }""",
    "scattered_maximum": """(float[3] x, int64[2] at, float[2] new) => (float[3] y) {
        y = ScatterElements <reduction = "max"> (x, at, new) }""",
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


def run(graph, x):
    return iree.runtime.load_vm_flatbuffer(compile_graph(graph), driver="local-task").main(x).to_host()


def check(name, graph, x, expected):
    actual = run(graph, x)
    actual = actual.view(np.uint8) if actual.dtype == np.int8 else actual  # IREE's integers have no sign
    tolerance = 1e-5 if actual.dtype.kind == "f" else 0
    outcome = "no fault" if np.allclose(actual, expected, rtol=tolerance, atol=0) else "FAILS"
    print(f"{name}: {outcome}: {actual.tolist()}, expected {np.asarray(expected).tolist()}")


try:
    run("(float[2] x) => (double[2] y) { y = Cast <to = 11> (x) }", np.ones(2, np.float32))
    print("float64_output: no fault")
except IndexError as error:
    print(f"float64_output: FAILS: {str(error).split('; ')[1]}")

x = np.float32([9000, -1e-8])
check("sine", "(float[2] x) => (float[2] y) { y = Sin (x) }", x, np.sin(x.astype(np.float64)))

x = np.float32([-500, -1e4])
check("inverse_sinh", "(float[2] x) => (float[2] y) { y = Asinh (x) }", x, np.arcsinh(x.astype(np.float64)))

x = np.int32([9])
check("integer_power", "(int32[1] x) => (int32[1] y) { y = Pow (x, x) }", x, x**x)

x = np.linspace(0, 255, 16, dtype=np.float32)
check("cast_to_bytes", "(float[16] x) => (uint8[16] y) { y = Cast <to = 2> (x) }", x, x.astype(np.uint8))

x = np.float32([1, np.nan])
check("equal_to_itself", "(float[2] x) => (bool[2] y) { y = Equal (x, x) }", x, [True, False])

# Each element is its own position in the flattened tensor, so the right positions are the maxima themselves.
POOL = """(float[1,{channels},1,{width}] x) => (int64[1,{channels},1,2] at) {{
    y, at = MaxPool <kernel_shape = [1, 3], strides = [1, 2], pads = {pads}> (x) }}"""
x = np.arange(10, dtype=np.float32).reshape(1, 2, 1, 5)
check("position_in_channel", POOL.format(channels=2, width=5, pads=[0, 0, 0, 0]), x, [[[[2, 4]], [[7, 9]]]])

x = np.arange(4, dtype=np.float32).reshape(1, 1, 1, 4)
check("position_after_padding", POOL.format(channels=1, width=4, pads=[0, 1, 0, 0]), x, [[[[1, 3]]]])
