"""The plug-in type of a device. Modes and checks use devices only through this file."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Literal, Sequence

import torch

from runner.data import BatchSource
from runner.devices.effects import Effects
from runner.errors import InvalidInput
from runner.host.marks import marked_axes
from runner.origins import Origin
from runner.protocol.job import DeviceSettings
from runner.protocol.optimizer import Schedule, UpdateSite
from runner.step import State, Step, Tensors, signature
from runner.storage.weights import fingerprint

# The coarsest format to which a device rounds. The checks' limits follow it.
Arithmetic = Literal["fp32", "tf32", "fp16", "bf16", "mncore_half", "mncore_single"]
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16, "mncore_half": torch.float16}

Feature = Literal[
    "adamw",
    "custom_optimizer",  # it runs any torch optimizer, and calls Executable.gradient_hook
    "compile_update",  # DeviceSettings.compile_update
    "gradients",  # it takes KEEPS_GRADIENTS as a step's optimizer, with any number of micro-batches
    "warmup",  # the learning rate can change with every step
    "max_grad_norm",
    "accumulation",  # Step.micro_batches
    "replicas",
    "parallel",  # it is the torch device, which then runs its replicas as processes
    "device_iterations",
    "resume",  # the optimizer's state can be read and written
    "recompute",  # it takes torch.utils.checkpoint. Its compiler may merge the two passes, and save no memory
    "fp8",  # it computes the emulation in runner/workload/fp8.py exactly, custom gradients included
    "randomness_switch",  # a compiled program can run with its randomness off
    "dynamic_shapes",  # Step.takes_any_shape. Without it, each further shape gets a program of its own
    "executables",  # Executable.save and Device.load
    "file",  # Step.graph
    "profile",  # Executable.profile
    "threads",  # DeviceSettings.threads
]


@dataclass(frozen=True)
class Outcome:
    outputs: Tensors  # on the host
    seconds: float  # until the device had finished; without loading the data


@dataclass(frozen=True)
class Span:
    """One operator of a program and, in a profile, one execution of it."""

    operator: str
    origin: Origin
    start: float | None = None  # seconds on any one clock
    seconds: float | None = None


class Executable(ABC):
    fallbacks: Sequence[str] = ()  # what the compiler left to something other than the device
    takes_views = False  # it keeps a batch's strides and overlap, and may change its own copy of an argument in place
    effects: Effects | None = None  # of the latest forward pass, given `takes_views`
    recompiles = 0  # how many of its steps have compiled again
    update_site: UpdateSite = "device"
    gradient_hook: Callable[[Tensors], None] | None = None  # see `showing_gradients`

    @abstractmethod
    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        """Take `steps` steps. `schedule` replaces the Step's; `randomness` is read given "randomness_switch"."""

    @abstractmethod
    def read_state(self) -> State:
        """Between runs: a copy of the state, without the tensors that the device cannot read back."""

    @abstractmethod
    def write_state(self, state: State) -> None:
        """Between runs: set the step number and the tensors that `state` holds. The others keep their values."""

    def live_state(self) -> State:
        """As `read_state`, but only until the next run or write, and never written to.

        A device overrides it to spare the host a copy of a large state: it may return its own tensors where they lie,
        or mappings that fetch a tensor when it is asked for.
        """
        return self.read_state()

    def last_output_types(self) -> dict[str, torch.dtype] | None:
        """Those of the latest step, if they are known. That spares the checks a step."""
        return None

    def save(self, folder: Path, *, alone: bool) -> None:
        """Write what `Device.load` needs, except the state. `alone`: it may be loaded without the model's code."""
        raise NotImplementedError

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """Take `steps` steps and time their operators. The vendor's own profile goes into `folder`."""
        raise NotImplementedError

    def operators(self) -> list[Span]:
        """The program's operators, without times, if the device knows where they come from."""
        return []

    def close(self) -> None:  # noqa: B027
        """Free what it holds on the device."""

    @contextmanager
    def showing_gradients(self, hook: Callable[[Tensors], None]) -> Iterator[None]:
        """Where a torch optimizer updates: `hook` gets the clipped gradients before it does, and may write to them."""
        self.gradient_hook = hook
        try:
            yield
        finally:
            self.gradient_hook = None

    @contextmanager
    def restoring_state(self, like: Step | None = None) -> Iterator[State]:
        """Yields a copy of the state, as `State.copy` makes it, and writes that back after the block."""
        original = self.live_state().copy(like)
        yield original
        self.write_state(original)


class HostDriven(Executable):
    """An executable that the host calls once for each step."""

    _output_types: dict[str, torch.dtype] | None = None

    def __init__(self, step: Step) -> None:
        self.step = step
        self.step_number = 0

    @abstractmethod
    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        """Take one step, wait for the device, and return outputs that later steps do not overwrite.

        It must not write to `batch`.
        """

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        schedule = schedule or self.step.schedule
        sample = None if self.step.takes_any_shape else self.step.sample
        for batch in static_batches(source, steps, sample, as_views=self.takes_views):
            started = time.perf_counter()
            outputs = self.call(batch, schedule.rate(self.step_number), randomness)
            seconds = time.perf_counter() - started
            self.step_number += 1
            self._output_types = {key: x.dtype for key, x in outputs.items()}
            yield Outcome(outputs, seconds)

    def last_output_types(self) -> dict[str, torch.dtype] | None:
        """Another `run` may yield other tensors than `call` has returned."""
        return self._output_types if getattr(self.run, "__func__", None) is HostDriven.run else None


class Device(ABC):
    """Built from the shared settings and the keys of its YAML file.

    The constructor raises DeviceUnavailable if the device cannot be used. It must not acquire it: `open` does.
    """

    arithmetic: Arithmetic = "fp32"
    features: frozenset[Feature] = frozenset({"adamw", "resume"})
    eager_on: str | None = None  # the type of torch device, if it is plain float32 PyTorch, as the reference is
    eager_place = torch.device("cpu")  # where a replacement's kernels can run in eager PyTorch
    computes_on: torch.device | None = None  # its hardware, if eager PyTorch can be timed there too
    runs_torch_kernels = True  # false if it has none of the reference's kernels, and so none of their faults
    updates_on: str | None = None  # the type of torch device, if the update is torch's own eager optimizer there
    host_can_update = True  # it can be given new weights before each step, so the host makes an update that it lacks
    trains_with_loss_alone = False  # a training step returns its loss, and none of the model's other outputs
    keeps_inference_state = True  # an inference step can update its buffers, and they can be read back
    dynamic: bool | None = None  # true if it makes every shape symbolic, also in a job that has only one
    only_lowers = False  # `compile` stops short of a program, so nothing can run
    compiles_elsewhere = False  # the program stays with a cluster, so `mode=compile` writes no file
    lacks_dtypes: Collection[torch.dtype] = ()  # a model's weights and batch of these types are cast to float32
    has_64_bits = True  # false if it returns int64 and float64 in 32 bits
    run_time_keys: Sequence[str] = ()  # those under `device.` that leave the program as it is, and may change at load

    def __init__(self, settings: DeviceSettings) -> None:
        self.settings = settings

    def open(self) -> None:  # noqa: B027
        """Called once for each worker, before any step is compiled."""

    @abstractmethod
    def compile(self, step: Step, folder: Path) -> Executable:
        """The device may keep or change the step's module. `folder` is new and empty, for the compiler's files."""

    def load(self, step: Step, saved: Path, folder: Path) -> Executable:
        """As `compile`, from the files that `Executable.save` wrote into `saved`. The weights are the step's."""
        raise NotImplementedError

    def compiled_in(self, step: Step) -> Any:
        """The values that are compiled into a program, as JSON, for the cache's key. The default assumes all are."""
        return [fingerprint({name: x.detach() for name, x in step.weights().items()}), step.seed, vars(step.schedule)]

    def int8_caveat(self) -> str | None:
        """A known reason why products of 8 bits may be wrong on this machine. It is shown after a failure."""
        return None

    def plain_twins(self) -> dict[str, Device]:
        """Devices that run what runner exports for this one, without optimizing it, each under a name for people.

        After a failed comparison they tell a fault of the exporter from one of the device. They need no `open`.
        """
        return {}

    def close(self) -> None:  # noqa: B027
        """Release the device and its executables."""

    def versions(self) -> dict[str, str]:
        return {}

    def details(self) -> dict[str, Any]:
        """What else a reader of the result needs to know, such as the board and the exporter."""
        return {}

    def output_types(self, dtype: torch.dtype) -> set[torch.dtype]:
        """The types in which it may return an output that has `dtype` in eager PyTorch."""
        types = {dtype}
        if dtype in self.lacks_dtypes:
            types.add(torch.float32)
        if self.arithmetic in _HALVES and dtype in (torch.float32, torch.float16, torch.bfloat16):
            types |= {torch.float32, _HALVES[self.arithmetic]}
        if not self.has_64_bits:
            types.add({torch.int64: torch.int32, torch.float64: torch.float32}.get(dtype, dtype))
        return types

    def is_dynamic_for(self, sample: Tensors, *, others_follow: bool = False) -> bool:
        """The value of `Step.takes_any_shape`."""
        is_asked = others_follow or self.dynamic or any(map(marked_axes, sample.values()))
        return bool(is_asked) and "dynamic_shapes" in self.features

    def choose_precision(self, *supported: str) -> str:
        """The precision that the user asked for, or the first of those supported."""
        precision = self.settings.precision or supported[0]
        if precision not in supported:
            raise InvalidInput(f"device.precision={precision} is not one of this device's: {', '.join(supported)}")
        return precision


def static_batches(
    source: BatchSource, steps: int, sample: Tensors | None, *, as_views: bool = False
) -> Iterator[Tensors]:
    """The batches of a run, contiguous unless `as_views`. Given a sample, one of other shapes is refused."""
    expected = {key: (x.dtype, x.shape) for key, x in (sample or {}).items()}
    for batch in itertools.islice(source.open(), steps):
        if sample and batch is not sample and {key: (x.dtype, x.shape) for key, x in batch.items()} != expected:
            raise InvalidInput(f"the step was compiled for {signature(sample)}, but a batch has {signature(batch)}")
        yield batch if as_views else {key: _contiguous(x) for key, x in batch.items()}


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() if x.layout == torch.strided else x
