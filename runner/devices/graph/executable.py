"""An exported step in a compiler's session. Each step's `next/` outputs become the next one's `state/` inputs."""

import dataclasses
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch

from runner.devices.base import HostDriven, Span
from runner.export import program
from runner.export.graph import Array, origin_of
from runner.export.program import BATCH, NEXT, OUTPUT, STATE, SUM, as_array
from runner.step import GRADIENT_NORM, OnDemand, State, Step, Tensors, merged, slot_name

if TYPE_CHECKING:
    from runner.devices.graph import GraphDevice

PROGRAM = "step.onnx"


class Session(ABC):
    """A compiled graph. Values are NumPy arrays, unless `to_device` and `to_host` say otherwise."""

    fallbacks: Sequence[str] = ()  # what the compiler left to something other than the device
    is_lean = False  # while it is set, `run` may free whatever only makes the next call quicker

    @abstractmethod
    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """All outputs by name. A `next/` output must stay valid through the following call, whose input it is."""

    def to_device(self, array: Array) -> Any:
        """A `state/` input in the form that `run` takes without copying it."""
        return array

    def to_host(self, value: Any) -> Array:
        """An output or a state, once the device has computed it. Later calls must not overwrite an `output/`."""
        return np.asarray(value)

    def release(self) -> None:  # noqa: B027
        """Let go of the state and of any buffers. The next call brings another state."""


class GraphExecutable(HostDriven):
    def __init__(self, device: "GraphDevice", step: Step, model: onnx.ModelProto, folder: Path) -> None:
        super().__init__(dataclasses.replace(step, module=torch.nn.Module()))  # which frees a copy of the weights
        self._device, self._model, self._path = device, model, folder / PROGRAM
        self._weight_names = set(step.weights())
        self._complex = {name for name, x in step.weights().items() if x.is_complex()}
        self._changing = list(named(model.graph.output, NEXT))
        self._outputs = list(named(model.graph.output, OUTPUT))
        self._frozen = frozen_names(device, step, model)
        self._variable = [name for name in named(model.graph.input, STATE) if name not in self._frozen]
        self._scalars = scalar_inputs(step, 0.0, 0, True)
        self._state: dict[str, Any] = {}
        self._unsent: set[str] = set()  # sent only when a step runs, since compiling needs no device
        self._is_large = step.is_large
        self._replace(initial_arrays(step, model))
        self._open()

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        if self._unsent:
            self._send()
        scalars = self._scalars
        scalars["learning_rate"][()] = rate
        scalars["step"][()] = self.step_number
        scalars["randomness"][()] = randomness
        self._session.is_lean = self._is_large and not randomness  # a check, which runs the reference next
        if self.step.micro_batches == 1:
            return self._run_graph(batch, scalars)
        outputs = [
            self._run_graph(part, scalars | {"micro_batch": np.array(number, np.int64)})
            for number, part in enumerate(self.step.split(batch))
        ]
        return merged(outputs) | {key: x for key, x in outputs[-1].items() if key == GRADIENT_NORM}

    def _send(self) -> None:
        for name in self._unsent:
            self._state[name] = self._session.to_device(self._state[name])
        self._unsent.clear()

    def _run_graph(self, batch: Tensors, scalars: dict[str, Array]) -> Tensors:
        inputs, state, outputs = dict(scalars), self._state, {}
        for key, x in batch.items():
            inputs[BATCH + key] = as_array(x.contiguous())
        for name in self._variable:
            inputs[STATE + name] = state[name]
        results = self._session.run(inputs)
        for name in self._changing:
            state[name] = results[NEXT + name]
        for key in self._outputs:
            outputs[key] = as_tensor(self._session.to_host(results[OUTPUT + key]))
        return outputs

    def read_state(self) -> State:
        return self._fetched_state().copy()

    def live_state(self) -> State:
        return self._fetched_state()

    def write_state(self, state: State) -> None:
        given = {**state.weights, **state.slots}
        stale = any(
            not np.array_equal(self._state[name], as_array(given[name])) for name in self._frozen & given.keys()
        )
        if self._is_large:  # its buffers then take no memory while another program runs
            self._session.release()
        else:
            for name in (given.keys() & self._variable) - self._unsent:
                if isinstance(own := self._state[name], np.ndarray) and own.flags.writeable:
                    own[...] = as_array(given.pop(name))
        self._state |= dict.fromkeys(given)  # frees the old values first
        self._replace({name: as_array(x) for name, x in State(given).copy().weights.items()})
        self.step_number = state.step
        if stale:
            self._open()

    def save(self, folder: Path, *, alone: bool) -> None:
        program.save(self._model, folder / PROGRAM, {})
        for file in () if self._device.freezes_weights else compiled_files(self._path.parent):
            shutil.copyfile(file, folder / file.name)

    def operators(self) -> list[Span]:
        return [Span(node.op_type, origin_of(node)) for node in self._model.graph.node if node.op_type != "Identity"]

    def close(self) -> None:
        self._state.clear()
        del self._session

    def _replace(self, arrays: Mapping[str, Array]) -> None:
        """The session may write to them."""
        self._state |= {name: np.asarray(array, order="C") for name, array in arrays.items()}
        self._unsent |= arrays.keys() & self._variable

    def _fetched_state(self) -> State:
        weights = [name for name in self._state if name in self._weight_names]
        slots = [name for name in self._state if name not in self._weight_names and not name.endswith(f":{SUM}")]
        return State(OnDemand(weights, self._fetch), OnDemand(slots, self._fetch), self.step_number)

    def _fetch(self, name: str) -> torch.Tensor:
        value = self._state[name]
        tensor = as_tensor(value if isinstance(value, np.ndarray) else self._session.to_host(value))
        return torch.view_as_complex(tensor) if name in self._complex else tensor

    def _open(self) -> None:
        program.save(self._model, self._path, {STATE + name: self._state[name] for name in sorted(self._frozen)})
        self._session = self._device.session(self._path)
        self.fallbacks = self._session.fallbacks


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == program.FLOAT8:
        return as_tensor(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def initial_arrays(step: Step, model: onnx.ModelProto) -> dict[str, Array]:
    """The step's own weights, and zeros for the slots, those that only the graph has included."""
    weights = {name: as_array(x.detach()) for name, x in step.weights().items()}
    slots = step.optimizer.slots if step.optimizer else ()
    likes = {name: empty(info) for name, info in named(model.graph.input, STATE).items() if name not in weights}
    likes |= {slot_name(name, slot): weights[name] for name in step.trainable() for slot in slots}
    return weights | {name: np.zeros(x.shape, x.dtype) for name, x in likes.items()}


def frozen_names(device: "GraphDevice", step: Step, model: onnx.ModelProto) -> set[str]:
    """The weights that become constants of the graph."""
    if step.training or step.graph or not device.freezes_weights:
        return set()
    return step.weights().keys() - named(model.graph.output, NEXT).keys()


def scalar_inputs(step: Step, rate: float, number: int, randomness: bool) -> dict[str, Array]:
    integers = {"step": np.array(number, np.int64), "seed": np.array(step.seed, np.int64)}
    return {"learning_rate": np.array(rate, np.float32), "randomness": np.array(randomness), **integers}


def compiled_files(folder: Path) -> list[Path]:
    """The files that a compiler wrote beside the graph."""
    return [file for file in folder.glob("step.*") if file.name != PROGRAM and file.is_file()]


def named(values: Sequence[onnx.ValueInfoProto], prefix: str = "") -> dict[str, onnx.ValueInfoProto]:
    return {value.name.removeprefix(prefix): value for value in values if value.name.startswith(prefix)}


def empty(info: onnx.ValueInfoProto) -> Array:
    tensor = info.type.tensor_type
    return np.empty([dim.dim_value for dim in tensor.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
