"""Graphcore's IPU through PopTorch: hardware, and the SDK's simulator.

Written from PopTorch's published source and tested against a double. It has not run on the real SDK.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from abc import abstractmethod
from pathlib import Path
from typing import Any

from runner.devices.base import Device, Executable
from runner.devices.ipu.executable import PROGRAM, IpuExecutable, Ipus, Positional, sdk_optimizer
from runner.errors import DeviceUnavailable, InvalidInput
from runner.host.imports import import_sdk
from runner.protocol.job import DeviceSettings
from runner.step import Step, assign, snapshot
from runner.storage.weights import fingerprint

SET_UP = (
    "install the Poplar SDK's PopTorch wheel under Python 3.8, set RUNNER_IPU_PYTHON to that python, "
    "and RUNNER_IPU_ACTIVATE to the SDK's enable script"
)
OFFLINE_VERSION = 2
COMPILER_VARIABLES = ("POPLAR_", "POPLIBS_", "POPART_", "POPTORCH_")  # by their prefixes


class PopTorch(Device):
    keeps_inference_state = False
    has_64_bits = False
    features = frozenset({"adamw", "warmup", "max_grad_norm", "accumulation", "device_iterations", "profile"})

    def __init__(self, settings: DeviceSettings) -> None:
        super().__init__(settings)
        self.choose_precision("fp32")
        self.poptorch = import_sdk("poptorch", SET_UP)
        self._ipus = Ipus()

    @abstractmethod
    def place(self, options: Any) -> None:
        """Say in the options where the program runs."""

    def compile(self, step: Step, folder: Path) -> Executable:
        executable = self._wrap(step, folder)
        executable.executor.compile(executable.stacked([snapshot(step.sample)] * step.device_iterations))
        return executable

    def load(self, step: Step, saved: Path, folder: Path) -> Executable:
        file = str(saved / PROGRAM)
        if step.has_code:
            executable = self._wrap(step, folder)
            executable.executor.loadExecutable(file)
            return executable
        self._ipus.release()
        # This unpickles the model, whose classes must be importable.
        executor = self.poptorch.load(file, functools.partial(self._set_run_time_options, folder=folder))
        unpickled = dataclasses.replace(step, module=executor.model.module)
        assign(unpickled.weights(), snapshot(step.weights()))
        optimizer = sdk_optimizer(self.poptorch, unpickled)
        executable = IpuExecutable(self._ipus, executor, optimizer, unpickled, folder)
        executor.copyWeightsToDevice()
        return executable

    def compiled_in(self, step: Step) -> Any:
        """The weights and the rate are sent to the program, but integer buffers are constants of it."""
        integers = {name: x for name, x in step.weights().items() if not x.is_floating_point()}
        variables = {name: value for name, value in os.environ.items() if name.startswith(COMPILER_VARIABLES)}
        return [fingerprint(integers), step.seed, self.settings.offline, self.details(), variables]

    def close(self) -> None:
        self._ipus.close()

    def versions(self) -> dict[str, str]:
        return {"poptorch": str(self.poptorch.__version__)}

    def _wrap(self, step: Step, folder: Path) -> IpuExecutable:
        poptorch, options = self.poptorch, self.poptorch.Options()
        options.deviceIterations(step.device_iterations)
        options.replicationFactor(step.replicas)
        options.broadcastBuffers(False)  # or replicas cannot update a buffer
        options.Training.gradientAccumulation(step.micro_batches // step.replicas)
        options.outputMode(poptorch.OutputMode.All)  # training's default is the last micro-batch's alone
        options.randomSeed(step.seed)
        options.showCompilationProgressBar(False)
        _call_setters(options, self.settings.options, "device.options")
        self._set_run_time_options(options, folder)
        module = Positional(step).train(step.training)
        optimizer = sdk_optimizer(poptorch, step)
        if optimizer:
            executor = poptorch.trainingModel(module, options=options, optimizer=optimizer)
        else:
            executor = poptorch.inferenceModel(module, options=options)
        self._ipus.release()
        return IpuExecutable(self._ipus, executor, optimizer, step, folder)

    def _set_run_time_options(self, options: Any, folder: Path) -> None:
        self.place(options)
        if self.settings.profile:
            options.enableProfiling(str(folder / "popvision"))


class Hardware(PopTorch):
    features = PopTorch.features | {"replicas", "executables"}  # PopART saves no program of the simulator

    def __init__(self, settings: DeviceSettings, ipu_version: int | None = None) -> None:
        super().__init__(settings)
        self._present = bool(self.poptorch.ipuHardwareIsAvailable())
        if not (self._present or settings.offline):
            raise DeviceUnavailable("PopTorch finds no IPU. mode=compile needs none; device=ipu_model simulates one")
        own_version = self.poptorch.ipuHardwareVersion() if self._present else OFFLINE_VERSION
        self._version = ipu_version if ipu_version and settings.offline else own_version

    def compile(self, step: Step, folder: Path) -> Executable:
        if step.replicas & (step.replicas - 1):
            raise InvalidInput(f"mode.replicas={step.replicas}: PopTorch reserves IPUs in powers of two")
        if not (self.settings.offline or self.poptorch.ipuHardwareIsAvailable(step.replicas)):
            raise DeviceUnavailable(f"mode.replicas={step.replicas} takes more IPUs than this machine has")
        return super().compile(step, folder)

    def place(self, options: Any) -> None:
        if self.settings.offline:
            options.useOfflineIpuTarget(ipu_version=self._version)
        elif self.settings.index is not None:
            options.useIpuId(self.settings.index)

    def details(self) -> dict[str, Any]:
        return {"accelerator": f"IPU version {self._version}" + (", as an offline target" * self.settings.offline)}


class Simulator(PopTorch):
    def place(self, options: Any) -> None:
        options.useIpuModel(True)

    def details(self) -> dict[str, Any]:
        return {"accelerator": "none: PopTorch's simulator"}


def _call_setters(owner: Any, settings: dict[str, Any], key: str) -> None:
    """`Precision.enableStochasticRounding: true` calls that method of the options."""
    for name, value in settings.items():
        if name.startswith("_") or not hasattr(owner, name):
            raise InvalidInput(f"{key}.{name}: poptorch.Options has no such setting")
        if callable(setter := getattr(owner, name)):
            setter(value)
        elif isinstance(value, dict):
            _call_setters(setter, value, f"{key}.{name}")
        else:
            raise InvalidInput(f"{key}.{name} is a group of settings; name one of them")
