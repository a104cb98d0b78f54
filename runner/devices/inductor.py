"""torch.compile, on the CPU or a GPU. It compiles the forward and backward passes; the update stays eager."""

from __future__ import annotations

import logging
from collections import deque
from pathlib import Path
from typing import Callable

import torch
import torch._dynamo

from runner.data import BatchSource
from runner.devices.base import Span
from runner.devices.eager import AUTOCAST, Eager, EagerExecutable
from runner.job import DeviceSettings
from runner.step import Step, Tensors

log = logging.getLogger(__name__)


class Inductor(Eager):
    def __init__(self, settings: DeviceSettings, backend: str | None = None) -> None:
        super().__init__(settings, backend or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.is_reference = False

    def compile(self, step: Step, folder: Path) -> EagerExecutable:
        executable = InductorExecutable(step, self.place, AUTOCAST.get(self.arithmetic))
        executable.forward = torch.compile(
            _own_frame(step.module), dynamic=False, options=self.settings.options or None
        )
        counters = torch._dynamo.utils.counters
        counters.clear()
        # torch.compile does its work in the first call.
        initial = executable.read_state()
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):  # for the frames after a graph break
            executable.call(step.sample, rate=0.0, randomness=True)
        executable.write_state(initial)
        breaks = [f"graph break: {reason.strip().splitlines()[0]}" for reason in counters["graph_break"]]
        executable.fallbacks = breaks or ([] if counters["stats"]["unique_graphs"] else ["nothing was compiled"])
        return executable

    def details(self) -> dict[str, str]:
        return {**super().details(), "backend": self.place.type}


def _own_frame(module: torch.nn.Module) -> Callable[..., Tensors]:
    """Dynamo keeps its graphs by code object. It would reuse another step's, and run the ninth step eagerly."""

    def call(**batch: torch.Tensor) -> Tensors:
        return module(**batch)

    call.__code__ = call.__code__.replace()
    return call


class InductorExecutable(EagerExecutable):
    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """A fused kernel has no one source line, so the table is of the operators before inductor fuses them."""
        with torch.profiler.profile() as profiler:
            deque(self.run(source, steps), 0)
        profiler.export_chrome_trace(str(folder / "inductor.json"))
        log.warning("The profile's table times eager operators. profile/inductor.json has inductor's own kernels.")
        compiled, self.forward = self.forward, self.step.module
        try:
            return super().profile(source, steps, folder)
        finally:
            self.forward = compiled
