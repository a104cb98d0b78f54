"""Any torch device type, with any torch.compile backend or none."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence, cast

import torch

from runner.devices.base import Arithmetic, Device
from runner.devices.pytorch import backends, dynamo, places, watching
from runner.devices.pytorch.compiled_update import compile_update
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.places import HOST
from runner.errors import DeviceUnavailable
from runner.host.imports import import_module
from runner.host.layouts import WITHOUT_ADDRESSES
from runner.protocol.job import DeviceSettings
from runner.quantization.layers import use_own_kernels
from runner.step import Step

log = logging.getLogger(__name__)


class Torch(Device):
    features = Device.features | {"warmup", "max_grad_norm", "accumulation", "recompute", "fp8", "threads"}
    features |= {"dynamic_shapes", "custom_optimizer"}

    def __init__(
        self,
        settings: DeviceSettings,
        type: str = "cpu",  # noqa: A002
        compiler: str | None = None,
        imports: Sequence[str] | None = None,
        dynamic: bool | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(settings)
        self.compiler, self.imports = compiler, list(imports or ())
        self._imported = [import_module(name, missing_package=DeviceUnavailable) for name in self.imports]
        self.place = places.find(type, settings.index)
        self.eager_place = HOST if self.place.type in WITHOUT_ADDRESSES else self.place
        self.computes_on = None if self.place.type in WITHOUT_ADDRESSES else self.place
        self._backend = backends.find_backend(compiler) if compiler else None
        backends.require_valid(compiler, dynamic, mode, settings.options)
        self.dynamic, self.mode = dynamic, mode
        self.arithmetic = cast(Arithmetic, self.choose_precision(*places.precisions(self.place)))
        self._is_watched = compiler is not None and watching.needs_watching(compiler, self._backend, self.place)
        is_plain = self.__class__.compile is Torch.compile  # a subclass may compile anything in its own way
        self.is_eager = is_plain and compiler is None
        if is_plain:
            self.updates_on = self.place.type
        else:
            self.features -= {"dynamic_shapes"}
        if is_plain and self.place.type not in WITHOUT_ADDRESSES:
            self.features |= {"replicas", "parallel"}
        if self.is_eager and self.arithmetic == "fp32":
            self.eager_on = self.place.type
        if compiler:
            self.features |= {"compile_update"}
        if hasattr(torch.autograd, "_get_sequence_nr"):  # which ties a gradient to its forward operator, from torch 2.1
            self.features |= {"profile"}

    def open(self) -> None:
        if self.settings.threads:
            torch.set_num_threads(self.settings.threads)
        places.select(self.place)

    def compile(self, step: Step, folder: Path) -> EagerExecutable:
        use_own_kernels(places.move(step.module, self.place), self.place)
        if self.compiler is None:
            return EagerExecutable(step, self.place, self.arithmetic)
        executable = dynamo.CompiledExecutable(step, self.place, self.arithmetic)
        watch = watching.Watch(self.compiler, self._backend, step) if self._is_watched else None
        executable.compile(self.compiler, self._backend, self.settings.options, watch, self.dynamic, self.mode)
        if watch and watch.is_graph_pass:
            log.warning(f"{self.compiler} returns a graph, which torch's own kernels run. It counts as a graph pass.")
            self._is_watched = False  # it may find nothing to rewrite in a check's program
        if self.settings.compile_update and step.training and not step.is_reading:
            options = backends.backend_options(self.compiler, self.settings.options)
            compile_update(executable, self.compiler, self._backend, options, self.dynamic, self.mode, self._is_watched)
        return executable

    def versions(self) -> dict[str, str]:
        versions = {each.__name__: str(each.__version__) for each in self._imported if hasattr(each, "__version__")}
        return {**versions, **places.versions(self.place)}

    def details(self) -> dict[str, str]:
        details = {"accelerator": self.place != HOST and places.name(self.place), "compiler": self.compiler}
        return {key: value for key, value in details.items() if value}
