"""ONNX Runtime: the whole step as one graph, with no torch arithmetic at run time."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from runner.devices.base import Device, Executable
from runner.devices.onnxruntime.executable import PROGRAM, OnnxExecutable
from runner.devices.onnxruntime.sessions import CPU, CUDA, TENSORRT, Runtime
from runner.errors import DeviceUnavailable, ExportError, InvalidInput, suggest
from runner.host.imports import resolve
from runner.protocol.job import DeviceSettings
from runner.protocol.result import flattened
from runner.step import Step


class OnnxRuntime(Device):
    features = Device.features | {"warmup", "max_grad_norm", "accumulation", "fp8", "randomness_switch"}
    features |= {"executables", "profile", "threads"}
    run_time_keys = ("providers", "options")

    def __init__(self, settings: DeviceSettings, providers: Sequence[str] = (CPU,)) -> None:
        super().__init__(settings)
        self.choose_precision("fp32")
        onnxruntime.disable_telemetry_events()
        known, built_in = onnxruntime.get_all_providers(), onnxruntime.get_available_providers()
        for provider in providers:
            if provider not in known:
                raise InvalidInput(f"device.providers: there is no {provider}. {suggest(provider, known)}")
            if provider not in built_in and not settings.offline:
                advice = "; install onnxruntime-gpu in place of onnxruntime" if provider in (CUDA, TENSORRT) else ""
                raise DeviceUnavailable(f"this ONNX Runtime lacks {provider}. It has {', '.join(built_in)}{advice}")
        if TENSORRT in providers:  # which has no option to turn it off
            self.arithmetic = "tf32"
        # The graph is the same for every provider, so the CPU's can vouch for one that is not to run here.
        usable = [CPU] if settings.offline else list(providers)
        entries = dict(flattened(settings.options))  # their names have dots, at which Hydra nests them
        self._runtime = Runtime(usable, settings.index, settings.threads or torch.get_num_threads(), entries)

    def compile(self, step: Step, folder: Path) -> Executable:
        one_pass = dataclasses.replace(step, sample=step.split(step.sample)[0])
        try:
            model = _export(self.settings.exporter, one_pass)
        except ExportError as error:
            error.args = (f"{error} {_advice(self.settings.exporter, one_pass)}",)
            raise
        return OnnxExecutable(self._runtime, step, model, folder)

    def load(self, step: Step, saved: Path, folder: Path) -> Executable:
        return OnnxExecutable(self._runtime, step, onnx.load(saved / PROGRAM, load_external_data=False), folder)

    def compiled_in(self, step: Step) -> None:
        """Weights, rate and seed are inputs of the graph."""

    def versions(self) -> dict[str, str]:
        return {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}

    def details(self) -> dict[str, Any]:
        return {"exporter": self.settings.exporter, "providers": ", ".join(self._runtime.providers)}


def _export(exporter: str, step: Step) -> onnx.ModelProto:
    return resolve(f"runner.export.{exporter}.export")(step)  # a slow import, which loading does not need


def _advice(exporter: str, step: Step) -> str:
    other = "legacy" if exporter == "fx2onnx" else "fx2onnx"
    try:
        _export(other, step)
    except Exception:
        return "The other exporter fails too, so the model's code has to change."
    return f"Try mode.exporter={other}, which exports it."
