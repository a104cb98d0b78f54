"""Cerebras through `cerebras.pytorch`: a CSX cluster, and the SDK's CPU backend.

Run against the real package without a cluster: on its CPU backend, through its lowering, and up to a mock cluster's
version check. Nothing has compiled or run on a wafer.
"""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any, cast

from runner.data import BatchSource
from runner.devices.base import Arithmetic, Device, Executable
from runner.devices.cerebras import cluster
from runner.devices.cerebras.executable import CerebrasExecutable
from runner.errors import DeviceUnavailable, InvalidInput, raising
from runner.host.imports import import_sdk
from runner.protocol.job import DeviceSettings
from runner.protocol.optimizer import Schedule
from runner.step import Step

SET_UP = (
    "install cerebras-pytorch in a Python 3.11 environment of its own (in a checkout: make .venvs/cerebras), "
    "and set RUNNER_CEREBRAS_PYTHON to that environment's python"
)


class CpuBackend(Device):
    keeps_inference_state = False
    has_64_bits = False
    host_can_update = False  # a cluster would start a run for each step
    features = Device.features | {"warmup", "max_grad_norm"}
    kind = "CPU"
    precisions: tuple[str, ...] = ("fp32", "bf16")
    runs = True  # its programs, and does not only lower or compile them

    def __init__(self, settings: DeviceSettings) -> None:
        super().__init__(settings)
        self.arithmetic = cast(Arithmetic, self.choose_precision(*self.precisions))
        self.cstorch = import_sdk("cerebras.pytorch", SET_UP)

    def compile(self, step: Step, folder: Path) -> Executable:
        if step.schedule.fall != "linear":
            raise InvalidInput(
                f"Cerebras computes its schedule itself, and lacks optimizer.schedule={step.schedule.fall}"
            )
        if self.arithmetic == "bf16":
            self.cstorch.amp.set_half_dtype("bfloat16")
            self.cstorch.amp.enable_mixed_precision()
        executable = CerebrasExecutable(self.cstorch, self._backend(folder), step, folder, self.arithmetic == "bf16")
        # The SDK traces and compiles in an executor's first step.
        if self.runs:
            with executable.restoring_state():
                list(executable.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(0.0)))
        else:
            list(executable.run(BatchSource.repeating(step.sample), 1))
        return executable

    def backend_keywords(self) -> dict[str, Any]:
        return {}

    def versions(self) -> dict[str, str]:
        return {"cerebras-pytorch": metadata.version("cerebras-pytorch")}

    def details(self) -> dict[str, Any]:
        return {"accelerator": "none: the SDK's CPU backend"}

    def _backend(self, folder: Path) -> Any:
        """The SDK allows one backend for each process, which cannot be replaced."""
        live = self.cstorch.current_backend(raise_exception=False, raise_warning=False)
        if live is None:
            with cluster.translating_errors():
                return self.cstorch.backend(self.kind, artifact_dir=str(folder), **self.backend_keywords())
        if live.is_csx != (self.kind == "CSX"):
            raise DeviceUnavailable("cerebras.pytorch has its other backend open in this process, and allows only one")
        return live


class Cluster(CpuBackend):
    kind = "CSX"
    precisions = ("bf16",)  # the SDK always casts to 16 bits there
    compiles_elsewhere = True

    def __init__(
        self,
        settings: DeviceSettings,
        mgmt_address: str | None = None,
        mgmt_namespace: str | None = None,
        validate_only: bool = False,
    ) -> None:
        self._address = None if mgmt_address is None else cluster.checked_address(str(mgmt_address))
        self._namespace = None if mgmt_namespace is None else cluster.checked_namespace(str(mgmt_namespace))
        if {"mgmt_address", "mgmt_namespace"} & settings.options.keys():
            raise InvalidInput("set device.mgmt_address and device.mgmt_namespace, not those under device.options")
        if settings.options.get("num_csx", 1) != 1:
            raise InvalidInput("device.options.num_csx must be 1: batches are not divided among several systems")
        super().__init__(settings)
        self.only_lowers = validate_only
        self.runs = not (validate_only or settings.compile_only)

    def open(self) -> None:
        if not self.only_lowers:
            cluster.require_reachable(self._address)

    def backend_keywords(self) -> dict[str, Any]:
        named = {"mgmt_address": self._address, "mgmt_namespace": self._namespace}
        given = {key: value for key, value in named.items() if value}
        with raising(InvalidInput, "device.options does not fit the SDK's ClusterConfig", TypeError, ValueError):
            config = self.cstorch.distributed.ClusterConfig(**given, **self.settings.options)
        compile_only = self.settings.compile_only and not self.only_lowers
        return {"cluster_config": config, "compile_only": compile_only, "validate_only": self.only_lowers}

    def _backend(self, folder: Path) -> Any:
        backend = super()._backend(folder)
        # Before it runs a job, the SDK asks the cluster for volumes and an image, and only then for its version.
        if self.runs and not backend.cluster_config.disable_version_check:
            with cluster.translating_errors():
                if backend.cluster.client.is_cluster_semver_available():
                    backend.cluster.client.assert_compatible_cluster_software()
        return backend

    def details(self) -> dict[str, Any]:
        place = f"the cluster at {self._address}" if self._address else "the cluster of the SDK's own config"
        return {"accelerator": "none: lowering alone" if self.only_lowers else place, "namespace": self._namespace}
