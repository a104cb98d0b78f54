"""IREE, which compiles the step's ONNX graph ahead of time."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from runner.devices.graph import GraphDevice, Session
from runner.devices.pytorch.places import HOST
from runner.errors import DeviceUnavailable, raising
from runner.export.graph import Array
from runner.host import machine
from runner.host.imports import import_sdk
from runner.protocol.job import DeviceSettings
from runner.protocol.result import flattened
from runner.step import Step
from runner.storage.files import atomically

SET_UP = "pip install iree-base-compiler iree-base-runtime"
LIBRARY = "libIREECompiler.*"  # iree-compile only calls it
ON_THE_HOST = {"cpu": "llvm-cpu", "vmvx": "vmvx"}  # with IREE's name for each
SCRIPT = """
import iree.compiler
import iree.runtime
import onnx
from iree.compiler.extras import onnx_importer

def run(path, inputs):
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=iree.compiler.ir.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    binary = iree.compiler.compile_str(module.get_asm(enable_debug_info=True), extra_args={flags!r})
    function = iree.runtime.load_vm_flatbuffer(binary, driver={driver!r})[model.graph.name]
    results = function(*(inputs[each.name] for each in model.graph.input))
    results = results if isinstance(results, tuple) else [results]
    types = [onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in model.graph.output]
    return {{each.name: x.to_host().astype(dtype) for each, x, dtype in zip(model.graph.output, results, types)}}
"""


class Iree(GraphDevice):
    lacks_dtypes = (*GraphDevice.lacks_dtypes, torch.float64)  # which its compiler narrows, but not its runtime
    freezes_weights = False  # so one compiled module serves all weights, and can be cached

    def __init__(self, settings: DeviceSettings, target: str | None = None) -> None:
        super().__init__(settings)
        self.choose_precision("fp32")
        self._compiler, self._runtime = (import_sdk(f"iree.{name}", SET_UP) for name in ("compiler", "runtime"))
        self._target = target or "cpu"
        self._driver = "local-task" if self._target in ON_THE_HOST else self._target
        self.computes_on = HOST if self._target in ON_THE_HOST else None

    def open(self) -> None:
        if not self.settings.offline:
            _ = self._config

    def open_graph(self, path: Path) -> Session:
        model, flags = onnx.load(path, load_external_data=False), self._flags(self.settings.options)
        # Code for one processor may crash on another, so a loaded file is compiled again there.
        digest = hashlib.sha256(repr([flags, self.versions(), self.compiled_for()]).encode()).hexdigest()
        binary = path.with_suffix(f".{digest[:16]}.vmfb")
        if not binary.exists():
            with atomically(binary) as partial:
                self._compiler.compile_str(self._as_mlir(onnx.load(path)), output_file=str(partial), extra_args=flags)
        return IreeSession(self._runtime, lambda: self._config, binary, model.graph)

    def compiled_for(self) -> str | None:
        return machine.processor_features() if self._target == "cpu" else None

    def compiled_in(self, step: Step) -> Any:
        """A compiler that is built from source changes without a new version."""
        tool = Path(import_sdk("iree.compiler.tools.binaries", SET_UP).find_tool("iree-compile")).resolve()
        libraries = [*tool.parent.glob(LIBRARY), *tool.parent.with_name("lib").glob(LIBRARY)]  # in a wheel, in a build
        stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in (tool, *sorted(libraries))]
        variables = {name: value for name, value in os.environ.items() if name.startswith("IREE_")}
        return [self.compiled_for(), stamps, variables]

    def cause_of(self, error: Exception) -> str:
        """The first line says only that the tool failed. Its diagnostics follow."""
        # The rest of a line is the operation's MLIR, which differs from one model to the next.
        found = re.search(
            r"(?:error|LLVM ERROR|^iree-compile): (?:loc\(.*?\): )?(.+?)(?:: %|$)|(Assertion .+)", str(error), re.M
        )
        if code := re.search(r"Error code: (-\d+)", str(error)):
            return f"iree-compile was killed by signal {code[1][1:]}" + (f": {found[1] or found[2]}" if found else "")
        return (found[1] or found[2])[:400] if found else super().cause_of(error)

    def script(self, options: dict[str, Any]) -> str:
        return SCRIPT.format(flags=self._flags(options), driver=self._driver)

    def versions(self) -> dict[str, str]:
        return super().versions() | {name: metadata.version(name) for name in SET_UP.split()[2:]}

    def details(self) -> dict[str, Any]:
        return super().details() | {"accelerator": f"{self._target}, through the driver {self._driver}"}

    @functools.cached_property
    def _config(self) -> Any:
        with raising(DeviceUnavailable, f"IREE cannot open a device with its driver {self._driver}"):
            driver = self._runtime.get_driver(self._driver)
            found = driver.query_available_devices()[self.settings.index or 0]
            return self._runtime.Config(device=driver.create_device(found))

    def _flags(self, options: dict[str, Any]) -> list[str]:
        flags: dict[str, Any] = {"iree-hal-target-device": self._target}
        if backend := ON_THE_HOST.get(self._target):
            flags = {"iree-hal-target-device": "local", "iree-hal-local-target-device-backends": backend}
            flags["iree-llvmcpu-target-cpu"] = "host"
        flags.update(flattened(options))
        return [f"--{name}={str(x).lower() if isinstance(x, bool) else x}" for name, x in flags.items()]

    def _as_mlir(self, model: onnx.ModelProto) -> str:
        """With the nodes' names as locations, which the compiler's errors then quote."""
        importer = import_sdk("iree.compiler.extras.onnx_importer", SET_UP)
        info = importer.ModelInfo(onnx.shape_inference.infer_shapes(model))
        module = info.create_module(context=importer.Context()).operation
        importer.NodeImporter.define_function(info.main_graph, module).import_all()
        return str(module.get_asm(enable_debug_info=True))


class IreeSession(Session):
    """The state stays in IREE's device arrays."""

    def __init__(self, runtime: Any, config: Callable[[], Any], binary: Path, graph: onnx.GraphProto) -> None:
        """`config` opens the device, which happens only when a step runs."""
        self._runtime, self._config, self._binary, self._name = runtime, config, binary.read_bytes(), graph.name
        self._inputs, self._outputs = [each.name for each in graph.input], [each.name for each in graph.output]
        types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in graph.output}
        self._unsigned = {name: dtype for name, dtype in types.items() if dtype.kind == "u"}

    @functools.cached_property
    def _function(self) -> Any:
        module = self._runtime.VmModule.copy_buffer(self._config().vm_instance, self._binary)
        return self._runtime.load_vm_module(module, self._config())[self._name]

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        results = self._function(*(inputs[name] for name in self._inputs))
        outputs = dict(zip(self._outputs, results if isinstance(results, tuple) else [results], strict=True))
        # IREE's integers have no sign, and its Python bindings read them all as signed.
        return outputs | {name: self.to_host(outputs[name]).view(dtype) for name, dtype in self._unsigned.items()}

    def to_device(self, array: Array) -> Any:
        return self._runtime.asdevicearray(self._config().device, array, implicit_host_transfer=False)

    def to_host(self, value: Any) -> Array:
        return np.array(value.to_host() if hasattr(value, "to_host") else value)
