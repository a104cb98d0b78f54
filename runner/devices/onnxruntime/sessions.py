"""Opening a graph in ONNX Runtime."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from runner.errors import DeviceUnavailable

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
MEMORIES = {CUDA: "cuda", TENSORRT: "cuda"}  # of the providers that can keep the state between steps
ERRORS_ONLY = 3
OPTIMIZED = "optimized.onnx"


@dataclass(frozen=True)
class Runtime:
    providers: list[str]
    index: int | None
    threads: int
    entries: dict[str, Any]  # of the session's config

    def open(self, path: Path, profile_in: Path | None = None) -> onnxruntime.InferenceSession:
        """A session that profiles leaves the graph as it runs it in `profile_in` too."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = ERRORS_ONLY
        options.intra_op_num_threads = self.threads
        options.enable_mem_pattern = False  # it would allocate all activations once more in the second step
        # Threads that spin on after a run would compete with the reference's.
        entries = {"session.force_spinning_stop": 1, "session.record_ep_graph_assignment_info": 1, **self.entries}
        if profile_in:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "onnxruntime")
            options.optimized_model_filepath = str(profile_in / OPTIMIZED)
            entries["session.optimized_model_external_initializers_file_name"] = "optimized.weights"
        for key, value in entries.items():
            options.add_session_config_entry(key, str(int(value) if isinstance(value, bool) else value))
        board = {} if self.index is None else {"device_id": self.index}
        own_options = {CPU: {}, CUDA: {**board, "use_tf32": 0}}
        providers = [(name, own_options.get(name, board)) for name in self.providers]
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
        # A provider that fails to start is dropped with no more than a line in the log.
        if dropped := set(self.providers) - set(session.get_providers()):
            raise DeviceUnavailable(f"{', '.join(sorted(dropped))} did not start; the worker's log says why")
        return session

    def resident(self, arrays: dict[str, Any]) -> dict[str, onnxruntime.OrtValue]:
        """The arrays in the first provider's own memory. Nothing if it has none that can be bound."""
        if not (memory := MEMORIES.get(self.providers[0])):
            return {}
        place = onnxruntime.OrtValue.ortvalue_from_numpy
        return {name: place(array.copy(), memory, self.index or 0) for name, array in arrays.items()}

    def left_to_cpu(self, session: onnxruntime.InferenceSession) -> list[str]:
        """The kinds of nodes that no provider of the user's would take."""
        if self.providers[0] == CPU:
            return []
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
        counts = Counter(node.op_type for part in parts for node in part.get_nodes())
        return [f"{operator} on the CPU ({count} nodes)" for operator, count in sorted(counts.items())]
