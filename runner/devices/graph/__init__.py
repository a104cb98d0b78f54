"""The base of every device whose compiler takes the step as one ONNX graph. docs/extending.md has an example."""

import dataclasses
import re
import shutil
from abc import abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import onnx
import torch

from runner.devices.base import Device, Executable
from runner.devices.graph.executable import PROGRAM, GraphExecutable, Session, compiled_files
from runner.devices.graph.plain import Evaluated, Unoptimized
from runner.errors import CompileError, ExportError, JobError, describe
from runner.export.graph import NODE_NAME, Rewrite, origin_of
from runner.host.imports import resolve
from runner.step import Step

__all__ = ["GraphDevice", "Session"]


class GraphDevice(Device):
    """A subclass implements `open_graph`. State, micro-batches, executables and locating operators come from here."""

    features = Device.features | {
        "warmup",
        "max_grad_norm",
        "accumulation",
        "gradients",
        "recompute",
        "randomness_switch",
        "executables",
        "file",
    }
    lacks_dtypes: Collection[torch.dtype] = (torch.bfloat16, torch.float16)
    rewrites: Collection[Rewrite] = ()
    freezes_weights = True  # in inference the weights are constants of the graph, so that the compiler can fold them
    executable_class = GraphExecutable
    runs_torch_kernels = False
    shares_kernels_with_onnxruntime = False

    @abstractmethod
    def open_graph(self, path: Path) -> Session:
        """Compile the ONNX file.

        Without `freezes_weights`, it may write the result to `path` with another suffix. Executables and the cache keep
        such files, and put them back before the next call.
        """

    def cause_of(self, error: Exception) -> str:
        """One line that says why `open_graph` failed."""
        return describe(error)

    def script(self, options: dict[str, Any]) -> str | None:
        """For reproducers: source that needs only the compiler, and defines `run(path, inputs)`.

        That function takes an ONNX file's path and NumPy arrays by name, and returns the outputs by name.
        """
        return None

    def compile(self, step: Step, folder: Path) -> Executable:
        return self.executable_class(self, step, step.graph or self.export(step), folder)

    def load(self, step: Step, saved: Path, folder: Path) -> Executable:
        for file in compiled_files(saved):
            shutil.copyfile(file, folder / file.name)
        return self.executable_class(self, step, onnx.load(saved / PROGRAM, load_external_data=False), folder)

    def export(self, step: Step) -> onnx.ModelProto:
        """The graph of one micro-batch. If it fails, the message says whether the other exporter works."""
        exporter = self.settings.exporter
        try:
            return self._export(exporter, step)
        except ExportError as error:
            other = "legacy" if exporter == "fx2onnx" else "fx2onnx"
            try:
                self._export(other, step)
                advice = f"Try mode.exporter={other}, which exports it."
            except Exception:
                advice = "The other exporter fails too, so the model's code has to change."
            error.args = (f"{error} {advice}",)
            raise

    def session(self, path: Path) -> Session:
        """`open_graph`, with an error that names the operator and its origin if the compiler's message has the node."""
        try:
            return self.open_graph(path)
        except (JobError, MemoryError):
            raise
        except Exception as error:
            nodes = {node.name: node for node in onnx.load(path, load_external_data=False).graph.node}
            node = next((nodes[name] for name in re.findall(NODE_NAME, str(error)) if name in nodes), None)
            what = f"{node.op_type} in {origin_of(node)}" if node else "the graph"
            raise CompileError(f"{type(self).__name__} cannot compile {what}: {self.cause_of(error)}") from error

    def compiled_in(self, step: Step) -> Any:
        """Nothing: weights, rate and seed are inputs of the graph."""

    def plain_twins(self) -> dict[str, Device]:
        twins: dict[str, Device] = {Unoptimized.NAME: _Twin(self, Unoptimized)}
        if self.shares_kernels_with_onnxruntime:  # a wrong kernel would fail on both, as a wrong graph does
            twins[Evaluated.NAME] = _Twin(self, Evaluated)
        return twins

    def versions(self) -> dict[str, str]:
        return {"onnx": onnx.__version__}

    def details(self) -> dict[str, Any]:
        return {"exporter": self.settings.exporter}

    def _export(self, exporter: str, step: Step) -> onnx.ModelProto:
        export = resolve(f"runner.export.{exporter}.export")  # a slow import, which loading does not need
        return export(dataclasses.replace(step, sample=step.split(step.sample)[0]), self.rewrites)


class _Twin(GraphDevice):
    """It gets the same graph as `device`, and is held to the same limits."""

    def __init__(self, device: GraphDevice, runtime: Callable[[Path], Session]) -> None:
        super().__init__(device.settings)
        self.features, self.arithmetic = device.features, device.arithmetic
        self.rewrites, self.freezes_weights = device.rewrites, device.freezes_weights
        self.lacks_dtypes, self._runtime = device.lacks_dtypes, runtime

    def open_graph(self, path: Path) -> Session:
        return self._runtime(path)
