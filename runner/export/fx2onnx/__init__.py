"""The default exporter: torch's autograd traces the backward pass, and a table of rules lowers the result."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import onnx
import torch
from torch import fx

from runner.export.fx2onnx.rules import Site, find_rule
from runner.export.fx2onnx.trace import label_of, trace
from runner.export.graph import Rewrite, Unsupported, Value
from runner.export.program import Computed, Program, cannot_export, numpy_dtype
from runner.step import Step


def export(step: Step, rewrites: Collection[Rewrite] = ()) -> onnx.ModelProto:
    program = Program(step, rewrites)
    traced = trace(step)
    results = iter(lower(traced.module, program, [*program.weights.values(), *program.batch.values()]))
    groups = (traced.outputs, traced.buffers, traced.gradients)
    outputs, buffers, gradients = ({name: next(results) for name in names} for names in groups)
    changed = {name: value for name, value in buffers.items() if value is not program.weights[name]}
    return program.finish(Computed(outputs, changed, gradients))


def lower(traced: fx.GraphModule, program: Program, inputs: Sequence[Value]) -> list[Value]:
    traced.graph.eliminate_dead_code(is_impure_node=_must_stay)
    values: dict[fx.Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            values[node] = program.graph.constant(getattr(traced, node.target).detach().numpy())
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            called, origin = label_of(node)
            try:
                with program.graph.at(origin):
                    values[node] = _lower_call(node, program, values)
            except Unsupported as error:
                raise cannot_export("fx2onnx", called, origin, str(error)) from error
    return [values[result] for result in traced.graph.find_nodes(op="output")[0].args[0]]


def _must_stay(node: fx.Node) -> bool:
    # A few of torch's decompositions write in place. Nothing uses such a node, but to drop it would lose the write.
    writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return writes or node.op in ("placeholder", "output")


def _lower_call(node: fx.Node, program: Program, values: dict[fx.Node, Any]) -> Any:
    rule = find_rule(node.target)
    if rule is None:
        raise Unsupported(f"there is no rule for {node.target}")
    # Rules take every argument of the schema by position, defaults filled in.
    omitted = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    arguments = [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in omitted)]
    expected = _as_list(node.meta["val"])
    first = next(tensor for tensor in expected if tensor is not None)
    site = Site(program.graph, program.randomness, node, tuple(first.shape), numpy_dtype(first.dtype))
    result = rule(site, *fx.map_arg(arguments, values.__getitem__))
    used = {user.args[1] if user.target is operator.getitem else 0 for user in node.users}
    for index, (value, tensor) in enumerate(zip(_as_list(result), expected, strict=False)):
        if index in used:
            _require_match(value, tensor)
    return result


def _require_match(value: Value, tensor: torch.Tensor) -> None:
    if (value.shape, value.dtype) != (tuple(tensor.shape), numpy_dtype(tensor.dtype)):
        expected = f"{tensor.dtype}{list(tensor.shape)}"
        raise Unsupported(f"its rule gives {value.dtype}{list(value.shape)} where torch gives {expected}")


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
