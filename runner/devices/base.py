"""The plug-in type of a device. Modes and checks know devices through this file alone."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Literal, Sequence

from runner.data import BatchSource
from runner.errors import InvalidInput
from runner.job import DeviceSettings
from runner.optimizer import Schedule
from runner.step import State, Step, Tensors

# The format to which the operands of convolutions and matrix products are rounded.
Arithmetic = Literal["fp32", "tf32", "fp16", "bf16", "mncore_half"]

Feature = Literal[
    "warmup",  # the learning rate can change with every step
    "max_grad_norm",
    "accumulation",  # Step.micro_batches
    "device_iterations",
    "recompute",  # torch.utils.checkpoint saves memory
    "fp8",  # it computes the emulation in runner/fp8.py exactly, custom gradients included
    "randomness_switch",  # a compiled program can run with its randomness off
]


@dataclass(frozen=True)
class Outcome:
    outputs: Tensors  # on the host
    seconds: float  # until the device had finished; without loading the data


class Executable(ABC):
    fallbacks: Sequence[str] = ()  # what the compiler left to something other than the device

    @abstractmethod
    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        """Take `steps` steps. `schedule` replaces the Step's; `randomness` is read given "randomness_switch"."""

    @abstractmethod
    def read_state(self) -> State:
        """A copy of the state, without the tensors that the device cannot read back."""

    @abstractmethod
    def write_state(self, state: State) -> None:
        """Set the step number and the tensors that `state` holds. The others keep their values."""


class HostDriven(Executable):
    """An executable that the host calls once for each step."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.step_number = 0

    @abstractmethod
    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        """Take one step, wait for the device, and return outputs that later steps do not overwrite."""

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        schedule = schedule or self.step.schedule
        expected = _signature(self.step.sample)
        for batch in itertools.islice(source.open(), steps):
            if _signature(batch) != expected:
                raise InvalidInput(f"the step was compiled for {expected}, but a batch has {_signature(batch)}")
            started = time.perf_counter()
            outputs = self.call(batch, schedule.rate(self.step_number), randomness)
            self.step_number += 1
            yield Outcome(outputs, time.perf_counter() - started)


class Device(ABC):
    """Built from the shared settings and the keys of its YAML file.

    The constructor raises DeviceUnavailable if the device cannot be used. Only `open` takes hold of it.
    """

    arithmetic: Arithmetic = "fp32"
    features: frozenset[Feature] = frozenset()
    is_reference = False  # eager float32 PyTorch on the CPU, which cannot be checked against itself

    def __init__(self, settings: DeviceSettings) -> None:
        self.settings = settings

    def open(self) -> None:  # noqa: B027
        """Called once for each worker, before any step is compiled."""

    @abstractmethod
    def compile(self, step: Step, folder: Path) -> Executable:
        """The step's module is the device's to keep or alter. `folder`, new and empty, is for the compiler's files."""

    def close(self) -> None:  # noqa: B027
        """Release the device and its executables."""

    def versions(self) -> dict[str, str]:
        return {}

    def details(self) -> dict[str, str]:
        """What else a reader of the result needs to know, such as the board and the exporter."""
        return {}

    def choose_precision(self, *supported: str) -> str:
        """The precision that the user asked for, or the first of those supported."""
        precision = self.settings.precision or supported[0]
        if precision not in supported:
            raise InvalidInput(f"device.precision={precision} is not one of this device's: {', '.join(supported)}")
        return precision


def _signature(batch: Tensors) -> dict[str, tuple[object, ...]]:
    return {key: (tensor.dtype, *tensor.shape) for key, tensor in batch.items()}
