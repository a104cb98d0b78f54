"""torch.compile with any backend, in a way that never lets eager PyTorch run in the compiler's place unnoticed."""

from __future__ import annotations

import contextlib
import importlib
import logging
import re
from collections import deque
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.overrides import TorchFunctionMode

from runner.data import BatchSource
from runner.devices.base import Span
from runner.devices.pytorch.executable import EagerExecutable
from runner.errors import CompileError, DeviceUnavailable, InvalidInput, JobError, describe, suggest
from runner.host.imports import resolve
from runner.origins import Origin, OriginTracker, is_user_code
from runner.step import Step, snapshot

log = logging.getLogger(__name__)


def find_backend(name: str) -> Any:
    if "." in name or ":" in name:
        if not callable(backend := resolve(name, DeviceUnavailable)):
            raise InvalidInput(f"device.compiler={name} is not a function")
        return backend
    if name not in (known := importlib.import_module("torch._dynamo").list_backends(exclude_tags=())):
        advice = "Name your own by its dotted path, or register it in a module of device.imports"
        raise InvalidInput(f"device.compiler: torch.compile has no backend {name!r}. {suggest(name, known)} {advice}.")
    return name


def compiled(function: Callable[..., Any], backend: Any, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """Call the result first within `compiling`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    # Dynamo keeps its graphs by code object. It would reuse another step's, and run the ninth step eagerly.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=backend, dynamic=False, options=options or None)


def backend_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    return dict(_dotted(options, torch._inductor.list_options())) if name == "inductor" else options


def compiling() -> ContextManager[Any]:
    """The frames after a graph break are the model's own code, which all its steps share. Each must compile anew."""
    config = torch._dynamo.config
    limits = ("recompile_limit", "accumulated_recompile_limit", "cache_size_limit")
    settings = {**dict.fromkeys(limits, 1 << 16), "skip_nnmodule_hook_guards": False, "suppress_errors": False}
    return config.patch({key: value for key, value in settings.items() if hasattr(config, key)})


class CompiledExecutable(EagerExecutable):
    def compile(self, name: str, backend: Any, options: dict[str, Any]) -> None:
        self.forward = compiled(self.step.module, backend, backend_options(name, options))
        counters = torch._dynamo.utils.counters
        counters.clear()
        try:
            with self.restoring_state(), compiling():  # torch.compile does its work in the first call
                self.call(self.step.sample, rate=0.0, randomness=True)
        except (JobError, MemoryError):
            raise
        except Exception as error:
            raise CompileError(f"{name} cannot compile {self._failed_operator(error)}: {_cause(error)}") from error
        if not counters["stats"]["unique_graphs"]:
            raise JobError("torch.compile compiled no part of the step, so eager PyTorch would run in its place")
        self.fallbacks = [f"graph break: {reason.strip().splitlines()[0]}" for reason in counters["graph_break"]]

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        """A fused kernel has no single source line, so the table has the operators before they are fused."""
        with torch.profiler.profile() as profiler:
            deque(self.run(source, steps), 0)
        profiler.export_chrome_trace(str(folder / "inductor.json"))
        log.warning("The profile's table times eager operators. profile/inductor.json has the compiler's own kernels.")
        forward, self.forward = self.forward, self.step.module
        try:
            return super().profile(source, steps, folder)
        finally:
            self.forward = forward

    def _failed_operator(self, error: Exception) -> str:
        """FX and inductor quote the node that failed, with the stack of the model's code that made it."""
        text = str(error)
        operator = re.search(r"target[=:] ?(?:torch\.ops\.)?([\w.]+)", text)
        if not operator:
            return "the step"
        frames = re.findall(r'File "(.+?)", line (\d+)', text[operator.end() :])
        sources = [f"{file}:{line}" for file, line in frames if is_user_code(file)]
        origin = _first_call(self.step, self._place, operator[1], sources[-1] if sources else None)
        return f"{operator[1]} in {origin}" if origin else operator[1]


def _cause(error: Exception) -> str:
    while inner := getattr(error, "inner_exception", None):
        error = inner
    return describe(error)


def _first_call(step: Step, place: torch.device, operator: str, source: str | None) -> Origin | None:
    """Where the model first calls something from the line `source`, preferring a function of the operator's name."""
    origins, calls = OriginTracker(step.model), []

    class Record(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            calls.append((func.__name__.strip("_") in operator.split("."), origins.origin()))
            return func(*args, **(kwargs or {}))

    batch = {key: x.to(place) for key, x in snapshot(step.split(step.sample)[0]).items()}
    with contextlib.suppress(Exception), torch.no_grad(), origins.following(), Record():
        step.module(**batch)
    found = [call for call in calls if call[1].source == source] or [call for call in calls if call[0]]
    return max(found, key=lambda call: call[0])[1] if found else None


def _dotted(options: dict[str, Any], known: list[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Hydra nests `triton.cudagraphs`, but some options take a dict."""
    for name, value in options.items():
        if isinstance(value, dict) and prefix + name not in known:
            yield from _dotted(value, known, f"{prefix}{name}.")
        else:
            yield prefix + name, value
