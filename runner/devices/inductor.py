"""torch.compile, on the CPU or a GPU. It compiles the forward and backward passes; the update stays eager."""

from __future__ import annotations

import logging
from collections import deque
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
import torch._dynamo
import torch._inductor

from runner.data import BatchSource
from runner.devices.base import Span
from runner.devices.eager import AUTOCAST, Eager, EagerExecutable
from runner.errors import JobError
from runner.protocol.job import DeviceSettings
from runner.step import Step, Tensors

log = logging.getLogger(__name__)

# The frames after a graph break are the model's own code, which all its steps share.
_RECOMPILE_LIMITS = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 16)
FOR_SHARED_FRAMES = {"skip_nnmodule_hook_guards": False, **_RECOMPILE_LIMITS}


class Inductor(Eager):
    def __init__(self, settings: DeviceSettings, backend: str | None = None) -> None:
        super().__init__(settings, backend or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.is_reference = False

    def compile(self, step: Step, folder: Path) -> EagerExecutable:
        executable = InductorExecutable(step, self.place, AUTOCAST.get(self.arithmetic))
        options = dict(_dotted(self.settings.options, torch._inductor.list_options()))
        executable.forward = torch.compile(_own_frame(step.module), dynamic=False, options=options or None)
        counters = torch._dynamo.utils.counters
        counters.clear()
        # torch.compile does its work in the first call.
        initial = executable.read_state()
        with torch._dynamo.config.patch(FOR_SHARED_FRAMES):
            executable.call(step.sample, rate=0.0, randomness=True)
        executable.write_state(initial)
        if not counters["stats"]["unique_graphs"]:
            raise JobError("torch.compile compiled no part of the step, so eager PyTorch would run in its place")
        executable.fallbacks = [f"graph break: {reason.strip().splitlines()[0]}" for reason in counters["graph_break"]]
        return executable

    def details(self) -> dict[str, str]:
        return {**super().details(), "backend": self.place.type}


def _dotted(options: dict[str, Any], known: list[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Hydra nests `triton.cudagraphs`, but some options take a dict."""
    for name, value in options.items():
        if isinstance(value, dict) and prefix + name not in known:
            yield from _dotted(value, known, f"{prefix}{name}.")
        else:
            yield prefix + name, value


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
