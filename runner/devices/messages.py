"""What replicas send each other: JSON and safetensors. torch's own collectives for objects would unpickle it."""

from __future__ import annotations

import json
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from runner.step import Tensors, snapshot


def send(header: Any, tensors: Tensors, place: torch.device) -> None:
    """To all other replicas. `place` is where the process group takes its tensors."""
    parts = [json.dumps(header).encode(), safetensors.torch.save(snapshot(tensors))]
    dist.broadcast(torch.tensor([len(part) for part in parts], device=place), dist.get_rank())
    content = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
    dist.broadcast(content.to(place), dist.get_rank())


def receive(sender: int, place: torch.device) -> tuple[Any, Tensors]:
    """The header, and the tensors on the host."""
    dist.broadcast(lengths := torch.empty(2, dtype=torch.int64, device=place), sender)
    dist.broadcast(content := torch.empty(int(lengths.sum()), dtype=torch.uint8, device=place), sender)
    header, tensors = (part.numpy().tobytes() for part in content.cpu().split(lengths.tolist()))
    return json.loads(header), safetensors.torch.load(tensors)
