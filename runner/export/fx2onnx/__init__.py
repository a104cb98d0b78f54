"""The default exporter: torch's autograd traces the backward pass, and a table of rules lowers the result."""

import dataclasses
import functools
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.definitions import custom_name
from runner.export.constants import ADVICE, frozen_tensor
from runner.export.fx2onnx.rules import Site, find_rule
from runner.export.fx2onnx.rules.complex_numbers import Complex, lower_complex
from runner.export.fx2onnx.trace import draw_of, label_of, trace
from runner.export.graph import Rewrite, Unsupported, Value
from runner.export.program import DATA_DEPENDENT, Program, as_array, cannot_export, numpy_dtype
from runner.origins import Origin
from runner.step import Step


def export(step: Step, rewrites: Collection[Rewrite] = ()) -> onnx.ModelProto:
    program = Program(step, rewrites)
    outputs, buffers, gradients = lower(trace(step), program)
    return program.finish(outputs, buffers, gradients)


def lower(traced: fx.GraphModule, program: Program) -> list[dict[str, Value]]:
    """It goes on after an operator that it cannot lower, so that the error can list them all."""
    traced.graph.eliminate_dead_code(is_impure_node=_must_stay)
    inputs = [*program.weights.values(), *program.batch.values()]
    placeholders = zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True)
    values: dict[fx.Node, Any] = {node: _taken(x, node.meta["val"]) for node, x in placeholders}
    refused: dict[str, tuple[Origin, str]] = {}
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            tensor = _constant(traced, node, program.step)
            values[node] = _taken(program.graph.constant(as_array(tensor)), tensor)
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            called, origin = label_of(node)
            if any(isinstance(x, torch.SymInt | torch.SymFloat) for x in _sizes_and_numbers(node.meta.get("val"))):
                raise cannot_export("fx2onnx", called, origin, DATA_DEPENDENT)
            program.randomness.draw = draw_of(node)
            try:
                with program.graph.at(origin):
                    values[node] = _lower_call(node, program, values)
            except Unsupported as error:
                refused.setdefault(called, (origin, str(error)))
                values[node] = tree_map_only(torch.Tensor, functools.partial(_placeholder, program), node.meta["val"])
    if refused:
        (first, (origin, cause)), *others = refused.items()
        also = "; ".join(f"{called} in {origin}" for called, (origin, _) in others)
        remark = f". Nor can it export {also}" if also else ""
        raise cannot_export("fx2onnx", first, origin, cause.rstrip(".") + remark)
    results = fx.map_arg(traced.graph.find_nodes(op="output")[0].args[0], values.__getitem__)
    return tree_map_only(Complex, Complex.stacked, results)


def _constant(traced: fx.GraphModule, node: fx.Node, step: Step) -> torch.Tensor:
    tensor = getattr(traced, str(node.target))
    if name := frozen_tensor(step, tensor):
        called, origin = label_of(next(iter(node.users)))
        raise cannot_export("fx2onnx", called, origin, f"{name} would become a constant. {ADVICE}")
    return tensor.detach()


def _sizes_and_numbers(traced: Any) -> list[Any]:
    return [each for x in tree_leaves(traced) for each in (x.shape if isinstance(x, torch.Tensor) else [x])]


def _taken(value: Value, like: torch.Tensor) -> Value | Complex:
    return Complex.of(value) if like.is_complex() else value


def _placeholder(program: Program, like: torch.Tensor) -> Value | Complex:
    shape, dtype = (*like.shape, *[2] * like.is_complex()), numpy_dtype(like.dtype.to_real())
    return _taken(program.graph.input(f"refused_{len(program.graph.inputs)}", shape, dtype), like)


def _must_stay(node: fx.Node) -> bool:
    # A few of torch's decompositions write in place. Nothing uses such a node, but to drop it would lose the write.
    writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return writes or node.op in ("placeholder", "output")


def _lower_call(node: fx.Node, program: Program, values: dict[fx.Node, Any]) -> Any:
    rule = find_rule(node.target)
    if rule is None:
        is_custom = custom_name(node.target) or (node.args and custom_name(node.args[0]))  # as one that writes is
        advice = "; define it in other operators with runner.register_export" if is_custom else ""
        raise Unsupported(f"there is no rule for {node.target}{advice}")
    # Rules take every argument of the schema by position, defaults filled in.
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    omitted = schema[len(node.args) :]
    arguments = [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in omitted)]
    expected, operands = _as_list(node.meta["val"]), fx.map_arg(arguments, values.__getitem__)
    first = next(tensor for tensor in expected if tensor is not None)
    site = Site(program.graph, program.randomness, node, tuple(first.shape), numpy_dtype(first.dtype.to_real()))
    if all(tensor is not None and not tensor.numel() and not tensor.is_complex() for tensor in expected):
        # ONNX's operators differ in what they accept of empty tensors.
        result: Any = [program.graph.constant(np.empty(x.shape), numpy_dtype(x.dtype)) for x in expected]
        return result if isinstance(node.meta["val"], list | tuple) else result[0]
    if first.is_complex() or any(isinstance(x, Complex) for x in tree_leaves(operands)):
        result = lower_complex(rule, site, operands)
    elif isinstance(operands[0], Value) and not operands[0].rank and "dim" in (each.name for each in schema):
        # torch lets a single number have an axis 0, and ONNX does not.
        vectors = tree_map_only(Value, lambda x: x.reshape(*x.shape or [1]), operands)
        found = _as_list(rule(dataclasses.replace(site, shape=site.shape or (1,)), *vectors))
        result = [value.reshape(*tensor.shape) for value, tensor in zip(found, expected, strict=True)]
        result = result if isinstance(node.meta["val"], list | tuple) else result[0]
    else:
        result = rule(site, *operands)
    used = {user.args[1] if user.target is operator.getitem else 0 for user in node.users}
    for index, (value, tensor) in enumerate(zip(_as_list(result), expected, strict=False)):
        if index in used:
            _require_match(value, tensor)
    return result


def _require_match(value: Value | Complex, tensor: torch.Tensor) -> None:
    real = value.real if isinstance(value, Complex) else value
    found = (real.shape, real.dtype, real is not value)
    if found != (tuple(tensor.shape), numpy_dtype(tensor.dtype.to_real()), tensor.is_complex()):
        expected = f"{tensor.dtype}{list(tensor.shape)}"
        raise Unsupported(f"its rule gives {real.dtype}{list(real.shape)} where torch gives {expected}")


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
