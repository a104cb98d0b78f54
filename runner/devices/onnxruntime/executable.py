"""The executable of ONNX Runtime, which adds a profile."""

import tempfile
from collections import deque
from pathlib import Path
from typing import Any, cast

import onnx

from runner.data import BatchSource
from runner.devices.base import Span
from runner.devices.graph.executable import GraphExecutable
from runner.devices.onnxruntime import profile
from runner.devices.onnxruntime.sessions import OPTIMIZED, BoundSession


class OnnxExecutable(GraphExecutable):
    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """In a session of its own. The first step is left out, because it allocates."""
        device: Any = self._device
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            self._session = session = device.open_graph(self._path, profile_in=Path(temporary))
            deque(self.run(source, 1 + steps), 0)
            events = Path(session.end_profiling()).replace(folder / "onnxruntime.json")
            optimized = onnx.load(Path(temporary, OPTIMIZED), load_external_data=False)
        return profile.timed_operators(self._model, optimized, events, skipped_runs=self.step.micro_batches)

    def _open(self) -> None:
        super()._open()
        cast(BoundSession, self._session).update_in_place(self._state.keys() - self._weight_names)
