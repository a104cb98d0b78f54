"""A quantized file as a module that computes its nodes plainly, one after the other. It is the file's reference."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from runner.errors import InvalidInput, listing, raising
from runner.export.program import BATCH, OUTPUT
from runner.onnx_file.operators import DOMAIN, OPERATORS
from runner.onnx_file.reading import parts
from runner.step import Tensors

CODES, EXACT, NEAREST = "codes/", "exact/", "nearest/"
SIGNS_OF_QUANTIZATION = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
CODE_TYPES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(sign in node.op_type for node in parts(model, onnx.NodeProto) for sign in SIGNS_OF_QUANTIZATION)


class Plainly(nn.Module):
    """With `takes_codes`, it goes on from a device's codes, and returns the values by which to judge them."""

    def __init__(self, model: onnx.ModelProto, *, takes_codes: bool = False) -> None:
        super().__init__()
        if others := {node.op_type for node in parts(model, onnx.NodeProto) if node.domain not in ("", "ai.onnx")}:
            raise InvalidInput(
                f"device.file has the operator {listing(others)}, which ONNX does not define. So there is nothing to "
                "judge it by. Quantize the model in the QDQ format"
            )
        with raising(InvalidInput, "device.file: its nodes cannot be computed plainly"):
            self._graph = _Graph(model, takes_codes)

    @property
    def makers(self) -> dict[str, str]:
        """For each tensor of codes, in the graph's order: the node that computes its values."""
        return self._graph.makers

    def with_codes(self) -> tuple[onnx.ModelProto, "Plainly"]:
        """The file with its codes as further outputs, and the module that takes them."""
        tapped = copy.deepcopy(self._graph.model)
        for name in self.makers:
            if not all(dim.HasField("dim_value") for dim in self._graph.types[name].tensor_type.shape.dim):
                raise LookupError(f"the shape of {name} is not known")
            tapped.graph.node.append(helper.make_node("Identity", [name], [OUTPUT + CODES + name]))
            tapped.graph.output.append(helper.make_value_info(OUTPUT + CODES + name, self._graph.types[name]))
        return tapped, Plainly(self._graph.model, takes_codes=True)

    def forward(self, **batch: Tensor) -> Tensors:
        evaluator, place = self._graph.evaluator, next(iter(batch.values())).device
        with np.errstate(all="ignore"):
            values = evaluator.run(None, {BATCH + key: x.cpu().numpy() for key, x in batch.items()})
        names = [name.removeprefix(OUTPUT) for name in evaluator.output_names]
        return {name: torch.from_numpy(np.array(x)).to(place) for name, x in zip(names, values, strict=True)}


class _Graph:
    """All codes that depend on the input come from our operator Codes."""

    def __init__(self, model: onnx.ModelProto, takes_codes: bool) -> None:
        self.model, self._takes_codes = model, takes_codes
        self.types = {info.name: info.type for info in model.graph.value_info}
        self.makers: dict[str, str] = {}
        plain = copy.deepcopy(model)
        self._own, self._producers = plain.graph, dict[str, str]()
        varying, nodes = {info.name for info in model.graph.input}, []
        for node in (each for whole in model.graph.node for each in _taken_apart(whole)):
            if varying.intersection(node.input):
                varying.update(node.output)
            nodes += self._with_codes(node) if varying.intersection(node.input[:1]) else [node]
            self._producers |= dict.fromkeys(node.output, node.name or f"{node.op_type} of {node.output[0]}")
        del plain.graph.node[:]
        plain.graph.node.extend(nodes)
        plain.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        self.evaluator = ReferenceEvaluator(plain, new_ops=OPERATORS)

    def __deepcopy__(self, memo: Any) -> "_Graph":
        return self

    def _with_codes(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type not in ("QuantizeLinear", "DynamicQuantizeLinear"):
            return [node]
        name, x, before = node.output[0], node.input[0], []
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kind = self.types[name].tensor_type.elem_type if name in self.types else TensorProto.UNDEFINED
        if kind not in CODE_TYPES or attributes.get("block_size"):
            raise ValueError(f"the codes {name} are not integers of 8 or 16 bits, with a scale per tensor or axis")
        if node.op_type == "DynamicQuantizeLinear":
            grid = list(node.output[1:])
            before = [helper.make_node(node.op_type, [x], [f"unused/{name}", *grid])]
        elif len(grid := [each for each in node.input[1:] if each]) == 1:
            grid.append(f"zero/{name}")
            zero = np.zeros((), helper.tensor_dtype_to_np_dtype(kind))
            self._own.initializer.append(numpy_helper.from_array(zero, grid[1]))
        self.makers[name] = self._producers.get(x, x)
        given, judged = ([BATCH + CODES + name], [EXACT + name, NEAREST + name]) if self._takes_codes else ([], [])
        self._own.input.extend(map(helper.make_empty_tensor_value_info, given))
        self._own.output.extend(map(helper.make_empty_tensor_value_info, judged))
        axis = attributes.get("axis", 1)
        return [*before, helper.make_node("Codes", [x, *grid, *given], [name, *judged], domain=DOMAIN, axis=axis)]


def _taken_apart(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """QLinearConv and QLinearMatMul, as the nodes that define them."""
    if node.op_type not in ("QLinearConv", "QLinearMatMul"):
        yield node
        return
    inputs, name, is_conv = list(node.input), node.output[0], node.op_type == "QLinearConv"
    operands = [f"{each}/{name}" for each in ("input", "weight", "bias")][: 3 if any(inputs[8:]) else 2]
    yield helper.make_node("DequantizeLinear", inputs[0:3], operands[:1], axis=-2)
    yield helper.make_node("DequantizeLinear", inputs[3:6], operands[1:2], axis=0 if is_conv else -1)
    if operands[2:]:
        yield helper.make_node("Mul", [inputs[1], inputs[4]], [f"bias_scale/{name}"])
        yield helper.make_node("DequantizeLinear", [inputs[8], f"bias_scale/{name}"], operands[2:], axis=0)
    product = helper.make_node(node.op_type.removeprefix("QLinear"), operands, [f"sums/{name}"], node.name)
    product.attribute.extend(node.attribute)
    yield product
    yield helper.make_node("QuantizeLinear", [f"sums/{name}", *inputs[6:8]], [name])
