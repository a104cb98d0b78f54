"""Products with a quantized weight, in the forms for which ONNX Runtime has kernels that read the codes."""

import numpy as np

from runner.export.graph import Node, Value


def quantized_product(x: Value, weight: Value) -> Value | None:
    """`x` times the transposed `weight`. None where Gemm serves, as it does for an input with one scale."""
    of_x, of_weight = _dequantizing(x), _dequantizing(weight)
    if of_weight is None or "quantized_products" not in x.graph.rewrites:
        return None
    if of_x is None:
        return x.apply("MatMul", _transposed(of_weight))
    if of_x.attributes == {"axis": 0} and of_weight.attributes in ({}, {"axis": 0}):
        return _in_integers(of_x, of_weight)
    return None


def _dequantizing(x: Value) -> Node | None:
    """The node that makes `x` from integer codes with a zero point."""
    node = x.graph.producers.get(x)
    is_one = node and node.operator == "DequantizeLinear" and len(node.inputs) == 3
    return node if is_one and not _operands(node)[0].dtype.name.startswith("float") else None  # type: ignore[arg-type]


def _operands(node: Node) -> list[Value]:
    return [x for x in node.inputs if x]


def _transposed(node: Node) -> Value:
    codes, *others = (x.transpose(1, 0) if x.rank == 2 else x for x in _operands(node))
    axis = {"axis": 1 - node.attributes["axis"]} if "axis" in node.attributes else {}
    return codes.apply("DequantizeLinear", *others, **node.attributes | axis)


def _in_integers(of_x: Node, of_weight: Node) -> Value:
    """MatMulInteger wants unsigned rows, and has no zero point for each. So theirs is taken out of the sums."""
    (rows, row_scale, row_zero), (codes, scale, zero) = _operands(of_x), _operands(of_weight)
    shift, columns = -int(np.iinfo(rows.dtype).min), codes.transpose(1, 0)
    sums = (rows.cast(np.int32) + shift).cast(np.uint8).apply("MatMulInteger", columns, 0, zero)
    column_sums = (columns.cast(np.int32) - zero.cast(np.int32)).apply("ReduceSum", [0])
    sums = sums - (row_zero.cast(np.int32) + shift).reshape(rows.shape[0], 1) * column_sums
    return sums.cast(np.float32) * row_scale.reshape(rows.shape[0], 1) * scale
