"""A graph in ONNX Runtime, with its inputs and outputs bound to buffers that it reads and writes in place."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from runner.devices.graph.executable import Session, empty, named
from runner.export.graph import Array
from runner.export.program import NEXT, STATE

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
MEMORIES = {CUDA: "cuda", TENSORRT: "cuda"}  # of the providers that can keep the state between steps
OPTIMIZED = "optimized.onnx"
LARGEST_COPY = 64 << 20  # bytes of outputs. Beyond that their buffers are handed over, and new ones bound


class BoundSession(Session):
    """Keeps two buffers for each state that changes: a step reads one and writes the other."""

    def __init__(self, session: onnxruntime.InferenceSession, path: Path, index: int | None) -> None:
        self._session, self._index = session, index or 0
        first = session.get_providers()[0]
        self._on_cpu, self._memory = first == CPU, MEMORIES.get(first)
        graph = onnx.load(path, load_external_data=False).graph
        inputs, outputs = named(graph.input), named(graph.output)
        self._state: dict[str, Any] = dict.fromkeys(name for name in inputs if name.startswith(STATE))
        # Buffers of its own, because binding a small step's tensors takes longer than copying them.
        self._inputs = {name: empty(info) for name, info in inputs.items() if name not in self._state}
        changing = {name: STATE + name.removeprefix(NEXT) for name in outputs if name.startswith(NEXT)}
        self._changing = {name: state for name, state in changing.items() if state in self._state}
        self._declared, self._in_place = outputs, set[str]()
        self._outputs: dict[str, Array] = {}
        self._next: dict[str, Any] = {}
        self._bindings: list[onnxruntime.IOBinding | None] = [None, None]  # of this step and the following one
        if not self._on_cpu:
            parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
            counts = Counter(node.op_type for part in parts for node in part.get_nodes())
            self.fallbacks = [f"{operator} on the CPU ({count} nodes)" for operator, count in sorted(counts.items())]

    def update_in_place(self, names: Collection[str]) -> None:
        """One buffer serves a state that is read only on the way to its own next value."""
        self._in_place = {STATE + name for name in names if self._on_cpu}

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, array in self._inputs.items():
            array[...] = inputs[name]
        # A provider with a memory of its own copies an input when it is bound.
        if not self._on_cpu or any(inputs[name] is not bound for name, bound in self._state.items()):
            self._state, self._bindings = {name: inputs[name] for name in self._state}, [None, None]
        binding = self._bindings[0] or self._bind()
        self._session.run_with_iobinding(binding, _releasing_memory() if self.is_lean else None)

        results, self._bindings = self._next, [self._bindings[1], binding]
        self._next = {}
        for name, state in self._changing.items():
            self._next[name], self._state[state] = self._state[state], results[name]
        if self.is_lean:
            self.release()
        if self._copies_outputs:
            return results | {name: array.copy() for name, array in self._outputs.items()}
        filled, self._outputs, self._bindings = self._outputs, {}, [None, None]
        return results | filled

    def release(self) -> None:
        self._state, self._next, self._bindings = dict.fromkeys(self._state), {}, [None, None]

    def to_device(self, array: Array) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array, self._memory, self._index) if self._memory else array

    def to_host(self, value: Any) -> Array:
        return value if isinstance(value, np.ndarray) else value.numpy()

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def _bind(self) -> onnxruntime.IOBinding:
        for name, info in self._declared.items():
            if name not in self._changing:
                self._outputs[name] = self._outputs[name] if name in self._outputs else empty(info)
            elif self._changing[name] in self._in_place:
                self._next[name] = self._state[self._changing[name]]
            elif name not in self._next:
                self._next[name] = self.to_device(empty(info))
        self._copies_outputs = sum(array.nbytes for array in self._outputs.values()) < LARGEST_COPY
        binding = self._session.io_binding()
        for side, values in (("input", self._inputs | self._state), ("output", self._outputs | self._next)):
            for name, value in values.items():
                if isinstance(value, np.ndarray):
                    getattr(binding, f"bind_{side}")(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
                else:
                    getattr(binding, f"bind_ortvalue_{side}")(name, value)
        binding.synchronize_inputs()
        return binding


def _releasing_memory() -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options
