"""What a wrong device does to a layer."""

import numpy as np

from benchmarks.quantization.device import Layer

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
SCALE, ZERO_POINT = 1, 2  # among the inputs of those two


def weight_scale(layer: Layer, factor: float = 1.02) -> None:
    layer.store("weight_scale", layer.stored("weight_scale") * factor)


def one_channels_scale(layer: Layer) -> None:
    scale = layer.stored("weight_scale").copy()
    scale[0] *= 1.02
    layer.store("weight_scale", scale)


def input_scale(layer: Layer) -> None:
    """Only where the codes are made."""
    node = layer.nodes(QUANTIZE)[0]
    node.input[SCALE] = layer.before(node, "Mul", node.input[SCALE], 1.02)


def output_scale(layer: Layer) -> None:
    """Also where the codes are read, so the values move by less than a step."""
    layer.store("output_scale", layer.stored("output_scale") * 1.02)


def measured_range(layer: Layer) -> None:
    """As `output_scale`, for a scale that is found at run time."""
    for node in (*layer.nodes("ReduceMin"), *layer.nodes("ReduceMax")):
        layer.after(node, "Mul", 1.02)


def shared_weight_scale(layer: Layer, other: str) -> None:
    layer.store("weight_scale", layer.stored("weight_scale", other))


def shared_output_scale(layer: Layer, other: str) -> None:
    layer.store("output_scale", layer.stored("output_scale", other))


def weight_zero_point(layer: Layer) -> None:
    layer.store("weight_zero_point", layer.stored("weight_zero_point") + 1)


def zero_point_of_codes(layer: Layer, operator: str) -> None:
    """Of the layer's first quantized activation, only where its codes are made or only where they are read."""
    node = layer.nodes(operator)[0]
    wide = layer.before(node, "Add", layer.before(node, "Cast", node.input[ZERO_POINT], to=1), 1.0)
    node.input[ZERO_POINT] = layer.before(node, "CastLike", wide, node.input[ZERO_POINT])


def weight_axis(layer: Layer) -> None:
    """The scales of a square weight run along its inputs."""
    node = next(node for node in reversed(layer.nodes(DEQUANTIZE)) if "bias" not in node.input[0])
    if layer.nodes("Conv"):  # whose fused kernel ignores the attribute
        scale = layer.stored("weight_scale")
        layer.after(node, "Mul", scale.swapaxes(0, 1) / scale)
        return
    [axis] = node.attribute
    axis.i = 1 - axis.i


def block_axis(layer: Layer) -> None:
    """The scales of the blocks are read by columns."""
    scale = layer.stored("weight_scale")
    layer.store("weight_scale", scale.T.reshape(scale.shape))


def range_axis(layer: Layer) -> None:
    """The range is taken over the columns too, so all rows of the input get the same."""
    for node in (*layer.nodes("ReduceMin"), *layer.nodes("ReduceMax")):
        shape = layer.before(node, "Shape", node.input[0])
        of_columns = layer.before(node, node.op_type, node.input[0], np.array([0]))
        node.input[0] = layer.before(node, "Expand", of_columns, shape)


def rounding(layer: Layer, *, to_zero: bool = False) -> None:
    """Down, or towards zero: the values first move by half a step."""
    node = layer.nodes(QUANTIZE)[0]
    step = layer.before(node, "Reshape", node.input[SCALE], np.array([-1, 1]))
    half = layer.before(node, "Mul", step, 0.5)
    if to_zero:
        half = layer.before(node, "Mul", half, layer.before(node, "Sign", node.input[0]))
    node.input[0] = layer.before(node, "Sub", node.input[0], half)


def swapped_nibbles(layer: Layer, rows: int | None = None) -> None:
    """Two codes of 4 bits share a byte."""
    codes = layer.stored("weight_codes").copy()
    codes[:rows] = codes[:rows, np.arange(codes.shape[1]) ^ 1]
    layer.store("weight_codes", codes)


def saturating(layer: Layer, bits: int) -> None:
    """The finished sum is clipped to so many bits."""
    largest = 2 ** (bits - 1) - 1
    if layer.nodes("MatMulInteger"):
        layer.after(layer.nodes("Sub")[-1], "Clip", np.int32(-largest - 1), np.int32(largest))
        return
    [node] = layer.nodes("Conv") or layer.nodes("Gemm")
    limit = largest * layer.stored("bias_scale").reshape((-1, 1, 1) if node.op_type == "Conv" else -1)
    layer.after(node, "Min", limit)
    layer.after(node, "Max", -limit)
