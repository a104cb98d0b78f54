"""A builder of ONNX graphs in which every value has a static shape and every node knows its origin."""

import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from runner import __version__
from runner.origins import Origin

OPSET = 20
IR_VERSION = 10  # the first with metadata on nodes
NODE_NAME = re.compile(r"[A-Z][A-Za-z0-9]*_\d+")  # of a node and, with a suffix, of its outputs
LARGEST_SHAPE_OPERAND = 4096  # shape inference reads the constants that are no larger

Shape = tuple[int, ...]
Array = NDArray[Any]
# Other ways to write the same thing, which a device may ask for. Without any, the graph is plain.
Rewrite = Literal[
    "convolution_gradients",  # a weight's gradient as matrix products
    "grouped_gradients",  # that of a grouped convolution's weight as a sum over the samples
    "pooling_positions",  # max pooling finds its positions by comparisons, and not by MaxPool's second output
    "winograd",  # the gradients of 3x3 convolutions in Winograd's form
    "sums",  # long sums, and sums over a mix of axes, in several nodes
    "unsigned_hash",  # random numbers from a hash in uint32, which is quicker
    "masked_rows",  # a row of attention without keys is found by its maximum, in one pass
    "broadcasts",  # a scalar gets the rank of a tensor whose last axis has length 1
    "quantized_products",  # a product with a quantized weight as MatMulInteger or MatMul, and not as Gemm
]


class Unsupported(Exception):
    """This operator, or this use of it, cannot be written in ONNX."""


@dataclass(frozen=True, eq=False)
class Value:
    graph: "Graph"
    name: str
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def static(self) -> Array:
        """The content of a value that must be known at export."""
        if self not in self.graph.constants:
            raise Unsupported("it takes a shape or an option from a tensor's values")
        return self.graph.constants[self]

    def apply(self, operator: str, *operands: "Operand", **attributes: Any) -> "Value":
        return self.graph.op(operator, self, *operands, **attributes)

    def cast(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Value":
        return self if shape == self.shape else self.apply("Reshape", shape, allowzero=int(0 in shape))

    def transpose(self, *order: int) -> "Value":
        return self if order == tuple(range(self.rank)) else self.apply("Transpose", perm=order)

    def expand(self, *shape: int) -> "Value":
        return self if shape == self.shape else self.apply("Expand", shape)

    def where(self, if_true: "Operand", if_false: "Operand") -> "Value":
        return self.apply("Where", if_true, if_false)

    def _aligned(self, other: "Operand") -> "Operand":
        """Along a last axis of length 1, ONNX Runtime applies a number of lower rank to one element at a time."""
        if "broadcasts" not in self.graph.rewrites or self.shape[-1:] != (1,) or self.dtype.kind != "f":
            return other
        ones = [1] * self.rank
        if isinstance(other, int | float):
            return self.graph.constant(np.full(ones, other), self.dtype)
        return other.reshape(*ones) if isinstance(other, Value) and not other.rank else other

    def __add__(self, other: "Operand") -> "Value":
        return self.apply("Add", self._aligned(other))

    def __rsub__(self, other: "Operand") -> "Value":
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self if isinstance(other, int | float) and other == 1 else self.apply("Mul", self._aligned(other))

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("Div", self._aligned(other))

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self.graph.op("Div", other, self)

    __sub__ = functools.partialmethod(apply, "Sub")
    __neg__ = functools.partialmethod(apply, "Neg")
    __lt__ = functools.partialmethod(apply, "Less")
    __gt__ = functools.partialmethod(apply, "Greater")
    __and__ = functools.partialmethod(apply, "And")
    __or__ = functools.partialmethod(apply, "Or")
    __invert__ = functools.partialmethod(apply, "Not")
    __radd__ = __add__
    __rmul__ = __mul__


# A number takes the type of the values beside it, a sequence is int64, and None omits an optional operand.
Operand = Value | float | Sequence[int] | Array | None


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]
    origin: Origin
    proto: onnx.NodeProto


class Graph:
    def __init__(self, rewrites: Collection[Rewrite] = ()) -> None:
        self.rewrites = rewrites
        self.opset = OPSET  # a rule may raise it, as far as no other operator changes
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.inputs: list[Value] = []
        self.constants: dict[Value, Array] = {}
        self.origin = Origin()
        self._constants_by_content: dict[tuple[str, Shape, bytes], Value] = {}

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        """Attribute the nodes that the block adds to `origin`."""
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Value:
        self.inputs.append(Value(self, name, tuple(shape), np.dtype(dtype)))
        return self.inputs[-1]

    def constant(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(over="ignore"):  # a number beyond float32 becomes infinite, as in torch
            array = np.asarray(content).astype(dtype) if dtype is not None else np.asarray(content)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants_by_content:
            value = Value(self, f"constant_{len(self.constants)}", array.shape, array.dtype)
            self._constants_by_content[key] = value
            self.constants[value] = array
        return self._constants_by_content[key]

    def full(self, shape: Sequence[int], number: float, dtype: DTypeLike) -> Value:
        return self.constant(number, dtype).expand(*shape)

    def op(self, operator: str, *operands: Operand, **attributes: Any) -> Value:
        return self.multi(operator, 1, *operands, **attributes)[0]

    def multi(self, operator: str, count: int, *operands: Operand, **attributes: Any) -> list[Value]:
        """Add a node with `count` outputs. ONNX validates it and infers their shapes."""
        inputs = self._as_values(operands)
        while inputs[-1] is None:  # ONNX Runtime's fusions crash on an empty last input
            inputs.pop()
        name = f"{operator}_{len(self.nodes)}"
        names = [f"{name}.{index}" for index in range(count)]
        proto = helper.make_node(operator, [x.name if x else "" for x in inputs], names, name, **attributes)
        outputs = self._infer_outputs(proto, [x for x in inputs if x])
        self.nodes.append(Node(operator, inputs, outputs, attributes, self.origin, proto))
        self.producers |= dict.fromkeys(outputs, self.nodes[-1])
        return outputs

    def to_model(self, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """The model that computes `outputs`, without the nodes and constants that they do not need."""
        needed = set(outputs.values())
        protos = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(x for x in node.inputs if x)
                protos.append(_with_origin(node.proto, node.origin))
        protos.reverse()
        for name, value in outputs.items():
            rename = helper.make_node("Identity", [value.name], [name], name)
            protos.append(_with_origin(rename, self.producers[value].origin if value in self.producers else Origin()))
        graph = helper.make_graph(
            protos,
            "step",
            [helper.make_value_info(x.name, _type(x.shape, x.dtype)) for x in self.inputs],
            [helper.make_value_info(name, _type(x.shape, x.dtype)) for name, x in outputs.items()],
            [numpy_helper.from_array(array, x.name) for x, array in self.constants.items() if x in needed],
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=IR_VERSION,
            producer_name="runner",
            producer_version=__version__,
        )

    def _as_values(self, operands: Sequence[Operand]) -> list[Value | None]:
        number_type = next((x.dtype for x in operands if isinstance(x, Value) and x.dtype != bool), None)

        def convert(operand: Operand) -> Value | None:
            if operand is None or isinstance(operand, Value):
                return operand
            if isinstance(operand, np.ndarray | np.generic):
                return self.constant(operand)
            return self.constant(operand, np.int64 if isinstance(operand, Sequence) else number_type)

        return [convert(operand) for operand in operands]

    def _infer_outputs(self, proto: onnx.NodeProto, inputs: list[Value]) -> list[Value]:
        types = {x.name: _type(x.shape, x.dtype) for x in inputs}
        small = [x for x in inputs if x in self.constants and x.size <= LARGEST_SHAPE_OPERAND]
        known = {x.name: numpy_helper.from_array(self.constants[x]) for x in small}
        try:
            schema = onnx.defs.get_schema(proto.op_type, self.opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, known)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise Unsupported(str(error)) from error
        outputs = []
        for name in proto.output:
            tensor = inferred.get(name, onnx.TypeProto()).tensor_type
            if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
                raise Unsupported("the shape of its result is not static")
            shape = tuple(dim.dim_value for dim in tensor.shape.dim)
            outputs.append(Value(self, name, shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type)))
        return outputs


@functools.cache
def _type(shape: Shape, dtype: np.dtype[Any]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def origin_of(node: onnx.NodeProto) -> Origin:
    return Origin(**{entry.key: entry.value for entry in node.metadata_props})


def _with_origin(proto: onnx.NodeProto, origin: Origin) -> onnx.NodeProto:
    helper.set_metadata_props(proto, vars(origin))
    return proto
