"""Intel's OpenVINO, which reads the step's ONNX graph."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import onnx
import torch

from runner.devices.base import Arithmetic
from runner.devices.graph import GraphDevice, Session
from runner.devices.graph.executable import empty, named
from runner.errors import DeviceUnavailable
from runner.host.imports import block_openvino_telemetry, import_sdk
from runner.protocol.job import DeviceSettings

log = logging.getLogger(__name__)

PRECISIONS = {"fp32": "f32", "bf16": "bf16"}
SCRIPT = """
import sys

sys.modules["openvino_telemetry"] = None  # or the import would send telemetry
import openvino

def run(path, inputs):
    compiled = openvino.Core().compile_model(path, {target!r}, {config!r})
    return {{name: value for port, value in compiled(inputs).items() for name in port.names}}
"""


class OpenVino(GraphDevice):
    features = GraphDevice.features | {"threads"}
    run_time_keys = ("target", "options")
    rewrites = ("convolution_gradients", "grouped_gradients", "pooling_positions")

    def __init__(self, settings: DeviceSettings, target: str | None = None) -> None:
        super().__init__(settings)
        self.arithmetic = cast(Arithmetic, self.choose_precision(*PRECISIONS))
        block_openvino_telemetry()
        self._openvino = import_sdk("openvino", "pip install openvino")
        self._core = self._openvino.Core()
        self._target = (target or "CPU") + ("" if settings.index is None else f".{settings.index}")
        if settings.offline:  # the file is the same for every target
            self._target = "CPU"
        try:
            self._name = self._core.get_property(self._target, "FULL_DEVICE_NAME").strip()
            capabilities = self._core.get_property(self._target, "OPTIMIZATION_CAPABILITIES")
        except RuntimeError:
            found = ", ".join(self._core.available_devices)
            raise DeviceUnavailable(f"OpenVINO finds no device {self._target}. It has {found}") from None
        if self.arithmetic == "bf16" and "BF16" not in capabilities and not settings.offline:
            if not self._emulates_bfloat16():
                raise DeviceUnavailable(f"this {self._target} has no bfloat16, so OpenVINO would use float32")
            log.warning("This CPU has no bfloat16 instructions. OpenVINO emulates them, so its timings mean little.")

    def open_graph(self, path: Path) -> Session:
        graph, model = onnx.load(path, load_external_data=False).graph, self._core.read_model(path)
        config = self._config(self.settings.options)
        if self._target == "CPU":
            config = {"INFERENCE_NUM_THREADS": self.settings.threads or torch.get_num_threads(), **config}
        return OpenVinoSession(self._openvino, self._core.compile_model(model, self._target, config), graph)

    def cause_of(self, error: Exception) -> str:
        """Its message starts with one line for each source file that passed the exception on."""
        lines = [line for line in str(error).splitlines() if not re.match(r"Exception from |Check '.*' failed", line)]
        return " ".join(" ".join(lines).split())[:400]

    def script(self, options: dict[str, Any]) -> str:
        return SCRIPT.format(target=self._target, config=self._config(options))

    def versions(self) -> dict[str, str]:
        return super().versions() | {"openvino": self._openvino.__version__.partition("-")[0]}

    def details(self) -> dict[str, Any]:
        return super().details() | {"accelerator": self._name}

    def _emulates_bfloat16(self) -> bool:
        """It does on CPUs with AVX-512. Only a compiled model tells which format it has chosen."""
        if self._target != "CPU":
            return False
        x = self._openvino.opset13.parameter([1], self._openvino.Type.f32)
        compiled = self._core.compile_model(self._openvino.Model([x], [x]), "CPU", self._config({}))
        return bool(compiled.get_property("INFERENCE_PRECISION_HINT") == self._openvino.Type.bf16)

    def _config(self, options: dict[str, Any]) -> dict[str, Any]:
        # By default OpenVINO picks the narrowest format that the hardware has.
        return {"INFERENCE_PRECISION_HINT": PRECISIONS[self.arithmetic], **options}


class OpenVinoSession(Session):
    """OpenVINO reads and writes the arrays in place, so on a CPU the state is never copied."""

    def __init__(self, openvino: Any, compiled: Any, graph: onnx.GraphProto) -> None:
        self._tensor, self._request = openvino.Tensor, compiled.create_infer_request()
        self._inputs = list(zip(named(graph.input), compiled.inputs, strict=True))
        self._outputs = list(zip(graph.output, compiled.outputs, strict=True))

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        results = {info.name: empty(info) for info, _ in self._outputs}
        for name, port in self._inputs:
            self._request.set_tensor(port, self._shared(inputs[name]))
        for info, port in self._outputs:
            self._request.set_tensor(port, self._shared(results[info.name]))
        self._request.infer(share_outputs=True)
        return results

    def _shared(self, array: Any) -> Any:
        return self._tensor(array, shared_memory=True)
