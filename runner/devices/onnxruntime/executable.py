"""The executable of ONNX Runtime, which adds a profile with the origin of each node."""

import json
import tempfile
from collections import deque
from pathlib import Path
from typing import Any, cast

import onnx

from runner.data import BatchSource
from runner.devices.base import Span
from runner.devices.graph.executable import GraphExecutable
from runner.devices.onnxruntime.sessions import OPTIMIZED, BoundSession
from runner.export.graph import NODE_NAME, origin_of
from runner.origins import Origin

KERNEL_TIME = "_kernel_time"


class OnnxExecutable(GraphExecutable):
    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """In a session of its own. The first step is left out, because it allocates."""
        device: Any = self._device
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            self._session = session = device.open_graph(self._path, profile_in=Path(temporary))
            deque(self.run(source, 1 + steps), 0)
            profile = Path(session.end_profiling()).replace(folder / "onnxruntime.json")
            optimized = onnx.load(Path(temporary, OPTIMIZED), load_external_data=False)
        origins = _origins_after_fusion(self._model, optimized)
        events = json.loads(profile.read_text())
        start = [event["ts"] for event in events if event["name"] == "model_run"][self.step.micro_batches]
        return [
            Span(event["args"]["op_name"], origins.get(name, Origin()), event["ts"] / 1e6, event["dur"] / 1e6)
            for event in events
            if (name := event["name"].removesuffix(KERNEL_TIME)) != event["name"] and event["ts"] >= start
        ]

    def _open(self) -> None:
        super()._open()
        cast(BoundSession, self._session).update_in_place(self._state.keys() - self._weight_names)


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
