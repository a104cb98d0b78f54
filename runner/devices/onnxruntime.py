"""ONNX Runtime: the whole step as one graph, with no torch arithmetic at run time."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from runner.devices.base import Device, Executable, HostDriven
from runner.errors import DeviceUnavailable, InvalidInput, suggest
from runner.export import fx2onnx, legacy, program
from runner.export.graph import Array
from runner.export.program import BATCH, NEXT, OUTPUT, STATE
from runner.job import DeviceSettings
from runner.step import GRADIENT_NORM, State, Step, Tensors, merged

CPU = "CPUExecutionProvider"
ERRORS_ONLY = 3
EXPORTERS = {"fx2onnx": fx2onnx.export, "legacy": legacy.export}


class OnnxRuntime(Device):
    features = frozenset({"warmup", "max_grad_norm", "accumulation", "fp8", "randomness_switch"})

    def __init__(self, settings: DeviceSettings, providers: Sequence[str] = (CPU,)) -> None:
        super().__init__(settings)
        self.choose_precision("fp32")
        onnxruntime.disable_telemetry_events()
        self.providers = list(providers)
        for provider in self.providers:
            if provider not in (known := onnxruntime.get_all_providers()):
                raise InvalidInput(f"device.providers: there is no {provider}. {suggest(provider, known)}")
            if provider not in (built_in := onnxruntime.get_available_providers()):
                raise DeviceUnavailable(f"this build of ONNX Runtime lacks {provider}; it has {', '.join(built_in)}")

    def compile(self, step: Step, folder: Path) -> Executable:
        model = EXPORTERS[self.settings.exporter](dataclasses.replace(step, sample=step.split(step.sample)[0]))
        return OnnxExecutable(self, step, model, folder / "step.onnx")

    def versions(self) -> dict[str, str]:
        return {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}

    def details(self) -> dict[str, str]:
        return {"exporter": self.settings.exporter, "providers": ", ".join(self.providers)}

    def load(self, path: Path) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = ERRORS_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin on after a run would compete with the reference's.
        entries = {"session.force_spinning_stop": 1, "session.record_ep_graph_assignment_info": 1}
        entries |= self.settings.options
        for key, value in entries.items():
            options.add_session_config_entry(key, str(int(value) if isinstance(value, bool) else value))
        board = {} if self.settings.index is None else {"device_id": self.settings.index}
        own_options = {CPU: {}, "CUDAExecutionProvider": {**board, "use_tf32": 0}}
        providers = [(name, own_options.get(name, board)) for name in self.providers]
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
        # A provider that fails to start is dropped with no more than a line in the log.
        if dropped := set(self.providers) - set(session.get_providers()):
            raise DeviceUnavailable(f"{', '.join(sorted(dropped))} did not start; the worker's log says why")
        return session

    def left_to_cpu(self, session: onnxruntime.InferenceSession) -> list[str]:
        """The kinds of nodes that no provider of the user's would take."""
        if self.providers[0] == CPU:
            return []
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
        counts = Counter(node.op_type for part in parts for node in part.get_nodes())
        return [f"{operator} on the CPU ({count} nodes)" for operator, count in sorted(counts.items())]


class OnnxExecutable(HostDriven):
    """Keeps two copies of the state that changes: each step reads one and writes the other."""

    def __init__(self, device: OnnxRuntime, step: Step, model: onnx.ModelProto, path: Path) -> None:
        super().__init__(dataclasses.replace(step, module=torch.nn.Module()))  # which frees a copy of the weights
        self._device, self._model, self._path = device, model, path
        initial = step.initial_state()
        self._weight_names = set(initial.weights)
        self._state = {name: tensor.numpy() for name, tensor in (initial.weights | initial.slots).items()}
        self._sums = _named(model.graph.input, STATE).keys() - self._state.keys()
        self._state |= {name: np.zeros_like(self._state[name.rpartition(":")[0]]) for name in self._sums}
        self._outputs = _named(model.graph.output, OUTPUT)
        self._spare = {name: np.empty_like(self._state[name]) for name in _named(model.graph.output, NEXT)}
        # In inference the weights are constants, so that the runtime can fold and repack them.
        self._frozen = set() if step.training else self._state.keys() - self._spare.keys()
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
        binding = next(self._bindings)
        inputs = {BATCH + key: tensor.contiguous().numpy() for key, tensor in batch.items()}
        outputs = {key: _allocate(info) for key, info in self._outputs.items()}
        _bind(binding, inputs, {OUTPUT + key: array for key, array in outputs.items()})
        self._session.run_with_iobinding(binding, options)
        self._state, self._spare = self._state | self._spare, {name: self._state[name] for name in self._spare}
        return {key: torch.from_numpy(array) for key, array in outputs.items()}

    def read_state(self) -> State:
        tensors = {name: torch.tensor(array) for name, array in self._state.items() if name not in self._sums}
        weights = {name: tensors.pop(name) for name in self._state if name in self._weight_names}
        return State(weights, tensors, self.step_number)

    def write_state(self, state: State) -> None:
        for name, tensor in (state.weights | state.slots).items():
            self._state[name][...] = tensor.numpy()
        self.step_number = state.step
        if self._frozen & state.weights.keys():
            self._load()

    def _load(self) -> None:
        program.save(self._model, self._path, {STATE + name: self._state[name] for name in sorted(self._frozen)})
        self._session = self._device.load(self._path)
        self.fallbacks = self._device.left_to_cpu(self._session)
        variable = [name for name in _named(self._model.graph.input, STATE) if name not in self._frozen]
        bindings = []
        for now, following in ((self._state, self._spare), (self._state | self._spare, self._state)):
            bindings.append(self._session.io_binding())
            inputs = self._scalars | {STATE + name: now[name] for name in variable}
            _bind(bindings[-1], inputs, {NEXT + name: following[name] for name in self._spare})
        self._bindings = itertools.cycle(bindings)


def _releasing_memory() -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _named(values: Sequence[onnx.ValueInfoProto], prefix: str) -> dict[str, onnx.ValueInfoProto]:
    return {value.name.removeprefix(prefix): value for value in values if value.name.startswith(prefix)}


def _allocate(info: onnx.ValueInfoProto) -> Array:
    tensor = info.type.tensor_type
    return np.empty([dim.dim_value for dim in tensor.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def _bind(binding: Any, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
