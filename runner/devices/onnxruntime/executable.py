"""An exported step in a session, with its state in buffers that the session reads and writes in place."""

import dataclasses
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from runner.data import BatchSource
from runner.devices.base import HostDriven, Span
from runner.devices.onnxruntime import profile
from runner.devices.onnxruntime.sessions import CPU, OPTIMIZED, Runtime
from runner.export import program
from runner.export.graph import Array
from runner.export.program import BATCH, NEXT, OUTPUT, STATE
from runner.step import GRADIENT_NORM, State, Step, Tensors, merged

PROGRAM = "step.onnx"
LARGEST_COPY = 64 << 20  # bytes of outputs. Beyond that their buffers are handed over, and new ones bound


class OnnxExecutable(HostDriven):
    """Keeps two copies of the state that changes: each step reads one and writes the other.

    On a GPU both stay there, and the host's arrays are brought up to date when they are read.
    """

    def __init__(self, runtime: Runtime, step: Step, model: onnx.ModelProto, folder: Path) -> None:
        super().__init__(dataclasses.replace(step, module=torch.nn.Module()))  # which frees a copy of the weights
        self._runtime, self._model, self._path = runtime, model, folder / PROGRAM
        initial = step.initial_state()
        self._weight_names = set(initial.weights)
        self._state = {name: tensor.numpy() for name, tensor in (initial.weights | initial.slots).items()}
        self._sums = _named(model.graph.input, STATE).keys() - self._state.keys()
        self._state |= {name: np.zeros_like(self._state[name.rpartition(":")[0]]) for name in self._sums}
        # Buffers of its own, because binding a small step's tensors takes longer than copying them.
        self._batch = {key: _allocate(info) for key, info in _named(model.graph.input, BATCH).items()}
        self._outputs = {key: _allocate(info) for key, info in _named(model.graph.output, OUTPUT).items()}
        self._changing = _named(model.graph.output, NEXT).keys()
        self._following = self._state | {name: np.empty_like(self._state[name]) for name in self._changing}
        # In inference the weights are constants, so that the runtime can fold and repack them.
        self._frozen = set() if step.training else self._state.keys() - self._changing
        variable = {name: self._state[name] for name in _named(model.graph.input, STATE).keys() - self._frozen}
        self._resident = runtime.resident(variable)
        self._resident_next = self._resident | runtime.resident({name: self._state[name] for name in self._changing})
        self._scalars: dict[str, Array] = {
            "learning_rate": np.zeros((), np.float32),
            "step": np.zeros((), np.int64),
            "seed": np.array(step.seed, np.int64),
            "randomness": np.ones((), bool),
        }
        if step.micro_batches > 1:
            self._scalars["micro_batch"] = np.zeros((), np.int64)
        self._load()

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        for name, value in (("learning_rate", rate), ("step", self.step_number), ("randomness", randomness)):
            self._scalars[name][()] = value
        # A check runs the reference next, which has better use for the memory of the activations.
        options = _releasing_memory() if self.step.training and not randomness else None
        if self.step.micro_batches == 1:
            return self._run_graph(batch, options)
        outputs = []
        for number, part in enumerate(self.step.split(batch)):
            self._scalars["micro_batch"][()] = number
            outputs.append(self._run_graph(part, options))
        return merged(outputs) | {key: x for key, x in outputs[-1].items() if key == GRADIENT_NORM}

    def _run_graph(self, batch: Tensors, options: onnxruntime.RunOptions | None) -> Tensors:
        for key, array in self._batch.items():
            array[...] = batch[key].numpy()
        if self._runtime.providers != [CPU]:  # one with memory of its own copies an input when it is bound
            self._bindings[0] = self._bind(self._resident or self._state, self._resident_next or self._following)
            self._bindings[0].synchronize_inputs()
        self._session.run_with_iobinding(self._bindings[0], options)
        self._bindings.reverse()
        self._state, self._following = self._following, self._state
        self._resident, self._resident_next = self._resident_next, self._resident
        if sum(array.nbytes for array in self._outputs.values()) < LARGEST_COPY:
            return {key: torch.from_numpy(array.copy()) for key, array in self._outputs.items()}
        filled, self._outputs = self._outputs, {key: np.empty_like(array) for key, array in self._outputs.items()}
        self._bind_both()
        return {key: torch.from_numpy(array) for key, array in filled.items()}

    def read_state(self) -> State:
        for name in self._resident.keys() & self._changing:
            self._state[name][...] = self._resident[name].numpy()
        tensors = {name: torch.tensor(array) for name, array in self._state.items() if name not in self._sums}
        weights = {name: tensors.pop(name) for name in self._state if name in self._weight_names}
        return State(weights, tensors, self.step_number)

    def write_state(self, state: State) -> None:
        arrays = {name: tensor.numpy() for name, tensor in (state.weights | state.slots).items()}
        stale = any(not np.array_equal(self._state[name], arrays[name]) for name in self._frozen & arrays.keys())
        for name, array in arrays.items():
            self._state[name][...] = array
            if name in self._resident:
                self._resident[name].update_inplace(self._state[name])
        self.step_number = state.step
        if stale:
            self._load()

    def save(self, folder: Path, *, alone: bool) -> None:
        program.save(self._model, folder / PROGRAM, {})

    def operators(self) -> list[Span]:
        return profile.operators(self._model)

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """In a session of its own, whose first step is left out: it allocates."""
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            self._open(profile_in=Path(temporary))
            deque(self.run(source, 1 + steps), 0)
            events = Path(self._session.end_profiling()).replace(folder / "onnxruntime.json")
            optimized = onnx.load(Path(temporary, OPTIMIZED), load_external_data=False)
        return profile.timed_operators(self._model, optimized, events, skipped_runs=self.step.micro_batches)

    def close(self) -> None:
        del self._bindings, self._session

    def _load(self) -> None:
        program.save(self._model, self._path, {STATE + name: self._state[name] for name in sorted(self._frozen)})
        self._open()

    def _open(self, profile_in: Path | None = None) -> None:
        self._session = self._runtime.open(self._path, profile_in)
        self.fallbacks = self._runtime.left_to_cpu(self._session)
        self._bind_both()

    def _bind_both(self) -> None:
        now, following = self._resident or self._state, self._resident_next or self._following
        self._bindings = [self._bind(now, following), self._bind(following, now)]

    def _bind(self, now: dict[str, Any], following: dict[str, Any]) -> onnxruntime.IOBinding:
        variable = _named(self._model.graph.input, STATE).keys() - self._frozen
        inputs = self._scalars | _prefixed(BATCH, self._batch) | {STATE + name: now[name] for name in variable}
        outputs = _prefixed(OUTPUT, self._outputs) | {NEXT + name: following[name] for name in self._changing}
        binding = self._session.io_binding()
        for side, values in (("input", inputs), ("output", outputs)):
            for name, value in values.items():
                if isinstance(value, np.ndarray):
                    getattr(binding, f"bind_{side}")(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
                else:
                    getattr(binding, f"bind_ortvalue_{side}")(name, value)
        return binding


def _releasing_memory() -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _named(values: Sequence[onnx.ValueInfoProto], prefix: str) -> dict[str, onnx.ValueInfoProto]:
    return {value.name.removeprefix(prefix): value for value in values if value.name.startswith(prefix)}


def _allocate(info: onnx.ValueInfoProto) -> Array:
    tensor = info.type.tensor_type
    return np.empty([dim.dim_value for dim in tensor.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def _prefixed(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}
