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
from runner.devices.pytorch.places import HOST
from runner.errors import DeviceUnavailable, InvalidInput
from runner.host import machine
from runner.host.imports import import_sdk
from runner.protocol.job import DeviceSettings

log = logging.getLogger(__name__)

PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
HINT = "INFERENCE_PRECISION_HINT"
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
    lacks_dtypes = (*GraphDevice.lacks_dtypes, torch.float64)  # which it takes, but computes in float32
    run_time_keys = ("precision", "target", "options")
    rewrites = ("convolution_gradients", "grouped_gradients", "pooling_positions")

    def __init__(self, settings: DeviceSettings, target: str | None = None) -> None:
        super().__init__(settings)
        self._openvino = import_sdk("openvino", "pip install openvino")
        self._core = self._openvino.Core()
        self._target = self._board(target or "CPU", settings.index)
        self.computes_on = HOST if self._target == "CPU" else None
        try:
            self._name = self._core.get_property(self._target, "FULL_DEVICE_NAME").strip()
            capabilities = self._core.get_property(self._target, "OPTIMIZATION_CAPABILITIES")
        except RuntimeError:
            raise self._absent(self._target) from None
        native = [name for name in PRECISIONS if name.upper() in capabilities]  # an NPU has no float32
        self.arithmetic = cast(Arithmetic, self.choose_precision(*dict.fromkeys([*native, *PRECISIONS])))
        if (hint := settings.options.get(HINT)) not in (None, PRECISIONS[self.arithmetic]):
            raise InvalidInput(
                f"device.options.{HINT}={hint} would be judged as {self.arithmetic}. Set device.precision"
            )
        if self.arithmetic not in native:
            if not self._emulates_precision():
                raise DeviceUnavailable(f"this {self._target} has no {self.arithmetic}. It has {', '.join(native)}")
            log.warning(f"This CPU lacks {self.arithmetic}. OpenVINO emulates it, so its timings mean little.")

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

    def int8_caveat(self) -> str | None:
        if self._target != "CPU" or not machine.lacks_vnni():
            return None
        return "This CPU lacks VNNI, so OpenVINO's 8-bit sums can saturate. Try a CPU that has it."

    def script(self, options: dict[str, Any]) -> str:
        return SCRIPT.format(target=self._target, config=self._config(options))

    def versions(self) -> dict[str, str]:
        return super().versions() | {"openvino": self._openvino.__version__.partition("-")[0]}

    def details(self) -> dict[str, Any]:
        return super().details() | {"accelerator": self._name}

    def _board(self, target: str, index: int | None) -> str:
        """OpenVINO numbers the devices of a kind, as in GPU.1, only if it has several."""
        if index is None:
            return target
        boards: list[str] = [name for name in self._core.available_devices if name.partition(".")[0] == target]
        if index >= len(boards):
            raise self._absent(f"{target}.{index}")
        return boards[index]

    def _absent(self, target: str) -> DeviceUnavailable:
        found = ", ".join(self._core.available_devices)
        return DeviceUnavailable(f"OpenVINO finds no device {target}. It has {found}")

    def _emulates_precision(self) -> bool:
        """It emulates bfloat16 on CPUs with AVX-512. Only a compiled model tells which format it has chosen."""
        if self._target != "CPU":
            return False
        x = self._openvino.opset13.parameter([1], self._openvino.Type.f32)
        compiled = self._core.compile_model(self._openvino.Model([x], [x]), "CPU", self._config({}))
        return bool(compiled.get_property(HINT).get_type_name() == PRECISIONS[self.arithmetic])

    def _config(self, options: dict[str, Any]) -> dict[str, Any]:
        # By default OpenVINO picks the narrowest format that the hardware has, and beside quantized weights 8 bits.
        exact_inputs = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} if self._target.startswith(("CPU", "GPU")) else {}
        return {HINT: PRECISIONS[self.arithmetic], **exact_inputs, **options}


class OpenVinoSession(Session):
    """OpenVINO reads and writes the arrays in place, so on a CPU the state is never copied."""

    def __init__(self, openvino: Any, compiled: Any, graph: onnx.GraphProto) -> None:
        self._tensor, self._request = openvino.Tensor, compiled.create_infer_request()
        self._inputs = list(zip(named(graph.input), compiled.inputs, strict=True))
        self._outputs = list(zip(graph.output, compiled.outputs, strict=True))

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        results = {info.name: empty(info) for info, _ in self._outputs}
        for name, port in self._inputs:
            self._request.set_tensor(port, self._tensor(inputs[name], shared_memory=True))
        for info, port in self._outputs:
            self._request.set_tensor(port, self._tensor(results[info.name], shared_memory=True))
        self._request.infer(share_outputs=True)
        return results
