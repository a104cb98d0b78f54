"""Copy torch's forward graph into a Program: shapes made static, randomness and BatchNorm's updates made explicit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from runner.export import arrays, normalization
from runner.export.graph import LARGEST_SHAPE_OPERAND, OPSET, Unsupported, Value
from runner.export.legacy.torchscript import Call, Forward, marked_call
from runner.export.program import BATCH, NEXT, OUTPUT, Program, cannot_export
from runner.origins import Origin


class Importer:
    def __init__(self, program: Program, forward: Forward) -> None:
        self._program, self._graph, self._forward = program, program.graph, forward
        self._values: dict[str, Any] = {BATCH + key: value for key, value in program.batch.items()}
        self._values |= {key: program.weights[name] for key, name in forward.weights.items()}
        self._running: dict[Value, Value] = {}  # BatchNorm's statistics, which change unseen by the tracer
        self._call = Call("", Origin())
        self.detached: set[Value] = set()  # what no gradient passes through

    def run(self) -> tuple[dict[str, Value], dict[str, Value]]:
        """The model's outputs, and the final value of each buffer."""
        results = dict(zip(self._forward.outputs, self._copy(self._forward.graph), strict=True))
        outputs = {key.removeprefix(OUTPUT): value for key, value in results.items() if key.startswith(OUTPUT)}
        buffers = {key.removeprefix(NEXT): value for key, value in results.items() if key.startswith(NEXT)}
        return outputs, {name: self._running.get(value, value) for name, value in buffers.items()}

    def _copy(self, graph: onnx.GraphProto) -> list[Value]:
        for node in graph.node:
            # The few nodes that torch adds outside any scope go with the call before them.
            self._call = marked_call(node.name, self._forward.calls) or Call(self._call.function, self._call.origin)
            inputs = [self._values[name] if name else None for name in node.input]
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            try:
                with self._graph.at(self._call.origin):
                    outputs = self._copy_node(node, inputs, attributes)
            except Unsupported as error:
                operator = f"{node.op_type} (from {self._call.function})"
                raise cannot_export("legacy", operator, self._call.origin, str(error)) from error
            if not self._call.tracked:
                self.detached.update(output for output in outputs if output not in inputs)
            self._values.update(zip(node.output, outputs, strict=False))
        return [self._values[output.name] for output in graph.output]

    def _copy_node(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> Sequence[Value]:
        graph, randomness = self._graph, self._program.randomness
        match node.op_type:
            case "Constant" if "value" in attributes:
                return [graph.constant(numpy_helper.to_array(attributes["value"]))]
            case "Identity":
                return inputs
            case "Reshape" if tuple(inputs[1].static()) == inputs[0].shape:
                return inputs[:1]
            case "Shape":
                return [graph.constant(inputs[0].shape[attributes.get("start") : attributes.get("end")], np.int64)]
            case "If":
                return self._copy(attributes["then_branch" if inputs[0].static().item() else "else_branch"])
            case "BatchNormalization" if attributes.get("training_mode"):
                return [self._batch_norm(*inputs, eps=attributes["epsilon"], momentum=1 - attributes["momentum"])]
            case "MaxPool" | "AveragePool" if attributes.get("ceil_mode"):
                inputs, attributes = _without_empty_windows(inputs[0], attributes)
            case "ConvTranspose" if any(attributes.get("output_padding", [])):
                return [_padded_transposed_convolution(*inputs, **attributes)]
            case "Dropout":  # torch writes one only where it is active, though in attention without training_mode
                keep = 1 - inputs[1].static().item()
                return [inputs[0] * (randomness.bernoulli(inputs[0].shape, keep) / (keep or 1))]
            case "Less" if self._call.function.startswith("bernoulli"):  # torch compares with a uniform draw
                return [randomness.bernoulli(inputs[0].shape, inputs[1].cast(np.float32))]
            case "RandomUniform" | "RandomUniformLike":
                low, high = attributes.get("low", 0), attributes.get("high", 1)
                return [randomness.uniform(_drawn_shape(inputs, attributes)) * (high - low) + low]
            case "RandomNormal" | "RandomNormalLike":
                drawn = randomness.normal(_drawn_shape(inputs, attributes))
                return [drawn * attributes.get("scale", 1) + attributes.get("mean", 0)]
            case "Bernoulli":
                return [randomness.bernoulli(inputs[0].shape, inputs[0])]
            case "Multinomial":
                raise Unsupported("its draws would restart with each load")
        return self._folded(node, inputs, graph.multi(node.op_type, len(node.output), *inputs, **attributes))

    def _folded(self, node: onnx.NodeProto, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        """torch computes shapes in the graph. As constants they make the shapes after them static."""
        constants = self._graph.constants
        if any(x and x not in constants for x in inputs) or any(y.size > LARGEST_SHAPE_OPERAND for y in outputs):
            return outputs
        feeds = {name: constants[x] for name, x in zip(node.input, inputs, strict=True) if x}
        results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feeds)
        return [self._graph.constant(np.reshape(r, y.shape), y.dtype) for r, y in zip(results, outputs, strict=True)]

    def _batch_norm(self, x: Value, weight: Value, bias: Value, *running: Value, eps: float, momentum: float) -> Value:
        """ONNX's training mode keeps a biased running variance, so the statistics are written out."""
        moments = normalization.channel_moments(x)
        so_far = [self._running.get(buffer, buffer) for buffer in running]
        updated = normalization.running_moments(so_far, moments, x.size // x.shape[1], momentum)
        self._running.update((old, new) for old, new in zip(running, updated, strict=True) if old in self._graph.inputs)
        return x.apply("BatchNormalization", weight, bias, *moments, epsilon=eps)


def _drawn_shape(inputs: list[Value], attributes: dict[str, Any]) -> tuple[int, ...]:
    return inputs[0].shape if inputs else tuple(attributes["shape"])


def _without_empty_windows(x: Value, options: dict[str, Any]) -> tuple[list[Value], dict[str, Any]]:
    """With ceil_mode, ONNX counts a last window that starts in the padding and torch does not. So trim the end."""
    before, after = np.reshape(options["pads"], (2, -1))
    span = np.multiply(options.get("dilations", 1), np.subtract(options["kernel_shape"], 1)) + 1
    last_start = (x.shape[2:] + before - 1) // options["strides"] * options["strides"]
    after = np.minimum(after, last_start + span - before - x.shape[2:])
    cropped = arrays.pad(x, [0] * len(after), np.minimum(after, 0).tolist())
    return [cropped], options | {"pads": [*before.tolist(), *np.maximum(after, 0).tolist()]}


def _padded_transposed_convolution(x: Value, weight: Value, bias: Value | None = None, **options: Any) -> Value:
    """ONNX Runtime refuses some output paddings that torch allows."""
    before, after = np.reshape(options.pop("pads"), (2, -1))
    extra = options.pop("output_padding")
    y = arrays.pad(x.apply("ConvTranspose", weight, **options), (-before).tolist(), (extra - after).tolist())
    return y + arrays.along(bias, 1, y.rank) if bias else y
