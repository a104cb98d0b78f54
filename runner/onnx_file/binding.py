"""Giving a file's graph the inputs and outputs of the job's step."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from onnx import helper
from torch import Tensor

from runner.errors import InvalidInput, listing, raising
from runner.export.program import BATCH, OUTPUT, numpy_dtype
from runner.step import Tensors, signature

log = logging.getLogger(__name__)

TARGETS = ("label", "labels", "label_weights")  # they are in a batch for the scores, and no network takes them


def bind(model: onnx.ModelProto, sample: Tensors, outputs: Tensors) -> onnx.ModelProto:
    """`outputs` are the model's. The result has static shapes, and the names that an exported step has."""
    graph = model.graph
    constants = {x.name for x in graph.initializer}
    given = {key: x for key, x in sample.items() if key not in TARGETS}
    inputs = _paired("input", [x for x in graph.input if x.name not in constants], given)
    for key, info in inputs.items():
        _require_fit("input", info, key, sample[key], sample[key].shape)
    nodes = [helper.make_node("Identity", [BATCH + key], [info.name]) for key, info in inputs.items()]
    _replace(graph.input, [_declared(BATCH + key, sample[key]) for key in inputs])
    for node in reversed(nodes):
        graph.node.insert(0, node)
    for node in graph.node:
        node.ClearField("metadata_props")  # ours say where a node comes from, and these would be read as such
    graph.ClearField("value_info")  # which may be for another batch size
    with raising(InvalidInput, "device.file: its nodes do not fit together, or do not take the job's inputs"):
        model = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    _bind_outputs(model.graph, outputs)
    return model


def _bind_outputs(graph: onnx.GraphProto, outputs: Tensors) -> None:
    paired = _paired("output", graph.output, outputs)
    if others := {x.name for x in graph.output} - {x.name for x in paired.values()}:
        log.warning(f"The job does not compute, and so does not check, these outputs of the file: {listing(others)}")
    for key, info in paired.items():
        x, lengths = outputs[key], _lengths(info)
        if key == "logits" and x.ndim == 2 and len(lengths) == 3:  # the job has a row for each token
            rows = next(iter(graph.input)).type.tensor_type.shape.dim[0].dim_value
            _require_fit("output", info, key, x, [rows, len(x) // rows, x.shape[1]])
            graph.initializer.append(helper.make_tensor(f"{OUTPUT}shape", onnx.TensorProto.INT64, [2], x.shape))
            graph.node.append(helper.make_node("Reshape", [info.name, f"{OUTPUT}shape"], [OUTPUT + key]))
        else:
            _require_fit("output", info, key, x, x.shape)
            graph.node.append(helper.make_node("Identity", [info.name], [OUTPUT + key]))
    _replace(graph.output, [_declared(OUTPUT + key, x) for key, x in outputs.items()])


def _paired(what: str, infos: Sequence[onnx.ValueInfoProto], tensors: Tensors) -> dict[str, onnx.ValueInfoProto]:
    """By name or, if no name agrees, by position."""
    by_name = {info.name: info for info in infos}
    paired = {key: by_name[key] for key in tensors if key in by_name} or dict(zip(tensors, infos, strict=False))
    unused = [info.name for info in infos if info not in paired.values()]
    if unused and what == "input":
        raise InvalidInput(f"device.file takes the input {listing(unused)}, but the job has only {listing(tensors)}")
    if missing := tensors.keys() - paired.keys():
        raise InvalidInput(f"device.file lacks the model's {what} {listing(missing)}. It has {listing(by_name)}")
    return paired


def _require_fit(what: str, info: onnx.ValueInfoProto, key: str, x: Tensor, shape: Sequence[int]) -> None:
    tensor, lengths = info.type.tensor_type, _lengths(info)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else "no tensor"
    wrong = [axis for axis, (own, job) in enumerate(zip(lengths, shape, strict=False)) if own not in (job, "?")]
    has_rank = len(lengths) == len(shape) or not tensor.HasField("shape")
    if wrong or not has_rank or str(dtype) != numpy_dtype(x.dtype).name:
        found = f"{dtype}[{', '.join(map(str, lengths))}]"
        advice = f". Try batch_size={lengths[0]}" if what == "input" and wrong == [0] and has_rank else ""
        expected = signature({key: x})[key]
        raise InvalidInput(
            f"device.file: its {what} {info.name} is {found}, but the model's {key} is {expected}{advice}"
        )


def _lengths(info: onnx.ValueInfoProto) -> list[int | str]:
    return [dim.dim_value if dim.dim_value > 0 else "?" for dim in info.type.tensor_type.shape.dim]


def _declared(name: str, like: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(numpy_dtype(like.dtype)), like.shape)


def _replace(field: Any, values: Iterable[onnx.ValueInfoProto]) -> None:
    del field[:]
    field.extend(values)
