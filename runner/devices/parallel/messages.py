"""What a job and its ranks send each other: JSON and safetensors. A pickle from the network could run any code."""

from __future__ import annotations

import json
from multiprocessing.connection import Connection
from typing import Any, Mapping, NamedTuple

import safetensors.torch
from torch import Tensor

from runner.step import Tensors, snapshot


class Message(NamedTuple):
    fields: dict[str, Any]
    tensors: Tensors  # on the host


def encode(fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> tuple[bytes, bytes]:
    # safetensors sorts the names, and a model may depend on the order of its arguments.
    return json.dumps([fields, list(tensors)]).encode(), safetensors.torch.save(snapshot(tensors))


def send(connection: Connection, encoded: tuple[bytes, bytes]) -> None:
    for part in encoded:
        connection.send_bytes(part)


def receive(connection: Connection) -> Message:
    fields, names = json.loads(connection.recv_bytes())
    tensors = safetensors.torch.load(connection.recv_bytes())
    return Message(fields, {name: tensors[name] for name in names})
