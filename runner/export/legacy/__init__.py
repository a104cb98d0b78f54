"""The older route: TorchScript writes the forward pass, and the backward pass is derived on the ONNX graph."""

import dataclasses
from collections.abc import Collection, Mapping

import onnx

from runner.export.graph import Node, Rewrite, Unsupported, Value
from runner.export.legacy.gradients import GRADIENTS
from runner.export.legacy.importer import Importer
from runner.export.legacy.torchscript import export_forward
from runner.export.program import Program, cannot_export
from runner.step import Step


def export(step: Step, rewrites: Collection[Rewrite] = ()) -> onnx.ModelProto:
    program = Program(step, rewrites)
    importer = Importer(program, export_forward(step))
    outputs, buffers = importer.run()
    parameters = {name: program.weights[name] for name in step.trainable()}
    gradients = backpropagate(outputs["loss"], parameters, importer.detached) if step.training else {}
    return program.finish(outputs, buffers, gradients)


def backpropagate(loss: Value, parameters: Mapping[str, Value], detached: set[Value]) -> dict[str, Value]:
    """Add the nodes that compute the gradient of each parameter that the loss depends on."""
    graph = loss.graph
    forward = list(graph.nodes)
    varying = set(parameters.values())
    for node in forward:
        if varying.intersection(node.inputs):
            varying.update(y for y in node.outputs if y.dtype.kind == "f" and y not in detached)

    gradients = {loss: graph.full(loss.shape, 1, loss.dtype)}
    for node in reversed(forward):
        if not any(output in gradients and output in varying for output in node.outputs):
            continue
        origin = dataclasses.replace(node.origin, phase="backward")
        try:
            with graph.at(origin):
                for x, dx in zip(node.inputs, _differentiate(node, gradients), strict=False):
                    if x in varying and dx:
                        gradients[x] = gradients[x] + dx if x in gradients else dx
        except Unsupported as error:
            raise cannot_export("legacy", node.operator, origin, str(error)) from error
    return {name: gradients[parameter] for name, parameter in parameters.items() if parameter in gradients}


def _differentiate(node: Node, gradients: Mapping[Value, Value]) -> list[Value | None]:
    if node.operator not in GRADIENTS:
        raise Unsupported("there is no rule for its gradient")
    incoming = [gradients.get(y) or y.graph.full(y.shape, 0, y.dtype) for y in node.outputs]
    outgoing = list(GRADIENTS[node.operator](node, *incoming))
    for x, dx in zip(node.inputs, outgoing, strict=False):
        if x and dx and dx.shape != x.shape:
            raise Unsupported(f"its rule gives a gradient of shape {list(dx.shape)} for an input of {list(x.shape)}")
    return outgoing
