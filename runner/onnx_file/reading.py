"""Reading the file and its external data, and nothing outside its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx import external_data_helper, inliner

from runner.errors import InvalidInput, raising

LARGEST = 2**31 - 2**24  # bytes. One protobuf holds no more
Part = TypeVar("Part")


def read(path: Path) -> onnx.ModelProto:
    """With all its tensors inside. The runtime gets a copy of that, so it has no path to follow."""
    with raising(InvalidInput, f"device.file: cannot read {path} as ONNX"):
        _require_small(path, [])
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it holds no graph")
        if any(node.op_type == "EPContext" for node in parts(model, onnx.NodeProto)):
            raise ValueError("it has an EPContext node, which loads compiled code. Give the graph that it was made of")
        external = [x for x in parts(model, onnx.TensorProto) if x.external_data or x.data_location]
        _require_small(path, [_data_file(x, path.parent) for x in external])
        for tensor in external:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return inliner.inline_local_functions(model) if model.functions else model


def parts(message: Any, kind: type[Part]) -> Iterator[Part]:
    """At any depth: in attributes, branches, functions and sparse tensors too."""
    if isinstance(message, kind):
        yield message
    if not isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        for field, value in message.ListFields():
            if field.message_type:
                for each in [value] if hasattr(value, "ListFields") else value:
                    yield from parts(each, kind)


def _data_file(tensor: onnx.TensorProto, folder: Path) -> Path:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    file = (folder / location).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise ValueError(f"the data of {tensor.name} is in {location}, which lies or leads outside the file's folder")
    if not file.is_file():
        raise ValueError(f"the data of {tensor.name} is in {location}, which is not beside it")
    return file


def _require_small(path: Path, data: list[Path]) -> None:
    if (size := sum(file.stat().st_size for file in {path, *data})) > LARGEST:
        raise ValueError(f"it has {size / 1e9:.1f} GB with its data, and the limit is {LARGEST / 1e9:.1f} GB")
