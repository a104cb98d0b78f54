"""ONNX Runtime's profile, with each node traced back through its fusions to the origin that the exporter gave it."""

import json
from pathlib import Path

import onnx

from runner.devices.base import Span
from runner.export.graph import NODE_NAME, origin_of
from runner.origins import Origin

KERNEL_TIME = "_kernel_time"


def timed_operators(model: onnx.ModelProto, optimized: onnx.ModelProto, profile: Path, skipped_runs: int) -> list[Span]:
    origins = _origins_after_fusion(model, optimized)
    events = json.loads(profile.read_text())
    start = [event["ts"] for event in events if event["name"] == "model_run"][skipped_runs]
    return [
        Span(event["args"]["op_name"], origins.get(name, Origin()), event["ts"] / 1e6, event["dur"] / 1e6)
        for event in events
        if (name := event["name"].removesuffix(KERNEL_TIME)) != event["name"] and event["ts"] >= start
    ]


def _origins_after_fusion(model: onnx.ModelProto, optimized: onnx.ModelProto) -> dict[str, Origin]:
    """A fused node keeps the name or an output of one that it replaces. One that is inserted follows its input."""
    exported = {node.name: origin_of(node) for node in model.graph.node}
    of_node: dict[str, Origin] = {}
    of_value: dict[str, Origin] = {}
    for node in optimized.graph.node:
        names = [node.name, *NODE_NAME.findall(" ".join([node.name, *node.output])), *node.output]
        candidates = [*map(exported.get, names), *map(of_value.get, node.input), Origin()]
        of_node[node.name] = next(filter(None, candidates))
        of_value |= dict.fromkeys(node.output, of_node[node.name])
    return of_node
