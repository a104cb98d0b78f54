"""ONNX Runtime, with an edit to one module's nodes in each graph that it compiles."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from runner.devices.onnxruntime import OnnxRuntime
from runner.devices.onnxruntime.sessions import BoundSession
from runner.export.graph import Array, origin_of
from runner.export.program import STATE


class Layer:
    """One module's part of a graph."""

    def __init__(self, graph: onnx.GraphProto, name: str) -> None:
        self._graph, self._name = graph, name

    def stored(self, tensor: str, owner: str | None = None) -> Array:
        return numpy_helper.to_array(self._initializer(tensor, owner or self._name))

    def store(self, tensor: str, values: Array) -> None:
        old = self._initializer(tensor, self._name)
        old.CopyFrom(numpy_helper.from_array(np.asarray(values, self.stored(tensor).dtype), old.name))

    def nodes(self, operator: str) -> list[onnx.NodeProto]:
        """In the graph's order, in which a layer's input comes before its weight."""
        return [node for node in self._graph.node if (node.op_type, origin_of(node).module) == (operator, self._name)]

    def before(self, node: onnx.NodeProto, operator: str, *operands: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An operand is a name or a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in operands]
        added = helper.make_node(operator, names, [f"planted_{len(self._graph.node)}"], **attributes)
        self._graph.node.insert(list(self._graph.node).index(node), added)
        return added.output[0]

    def after(self, node: onnx.NodeProto, operator: str, *operands: Any) -> None:
        """Passes the node's output through one more operator."""
        result, node.output[0] = node.output[0], f"planted_{len(self._graph.node)}"
        added = helper.make_node(operator, [node.output[0], *map(self._constant, operands)], [result])
        self._graph.node.insert(list(self._graph.node).index(node) + 1, added)

    def _constant(self, x: Any) -> str:
        array = np.asarray(x, np.float32 if isinstance(x, float) else None)
        self._graph.initializer.append(
            numpy_helper.from_array(array, f"constant_{len(self._graph.initializer)}_planted")
        )
        return self._graph.initializer[-1].name

    def _initializer(self, tensor: str, owner: str) -> onnx.TensorProto:
        return next(each for each in self._graph.initializer if each.name == f"{STATE}{owner}.{tensor}")


def with_fault(edit: Callable[[Layer], None], layer: str, *, in_checks: bool = True) -> type[OnnxRuntime]:
    """Without `in_checks`, the copies of the program that return each layer's tensors are right."""

    class WithFault(OnnxRuntime):
        def open_graph(self, path: Path, profile_in: Path | None = None) -> BoundSession:
            model, edited = onnx.load(path), path.with_name("edited.onnx")
            if in_checks or len(model.graph.output) == 1:
                edit(Layer(model.graph, layer))
            onnx.save(model, edited)
            return super().open_graph(edited, profile_in)

    return WithFault
