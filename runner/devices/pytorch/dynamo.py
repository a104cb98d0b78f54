"""torch.compile with any backend, in a way that never lets eager PyTorch run in the compiler's place unnoticed."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections import Counter, deque
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.data import BatchSource
from runner.devices.base import Outcome, Span
from runner.devices.pytorch import backends
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.watching import Watch
from runner.errors import CompileError, JobError, describe
from runner.host.marks import mark_varied
from runner.origins import Origin, OriginTracker, is_user_code
from runner.protocol.optimizer import Schedule
from runner.step import State, Step, Tensors, signature, snapshot

log = logging.getLogger(__name__)

MOST_RECOMPILES = 8  # torch's own limit, beyond which it runs the code eagerly
# The graph breaks that DDP and FSDP make by design, around their communication.
BETWEEN_RANKS = re.compile(r"set_runtime_stats_and_log|DistributedDataParallel\.|skipping FSDP hooks")


class CompiledExecutable(EagerExecutable):
    _is_reset = False

    def compile(
        self,
        name: str,
        backend: Any,
        options: dict[str, Any],
        watch: Watch | None = None,
        dynamic: bool | None = None,
        mode: str | None = None,
    ) -> None:
        if dynamic is None and not self.step.takes_any_shape:
            dynamic = False
        options = backends.backend_options(name, options)
        compiled = backends.compiled(self.step.module, backend, options, watch, dynamic=dynamic, mode=mode)
        self.forward = functools.partial(_call_marked, compiled, {} if dynamic is False else self.step.varied_axes)
        self._name, self._watch, self._seen = name, watch, backends.SeenShapes()
        self._cache = None if dynamic is False else backends.OwnGraphCache()  # only symbols let two graphs share a key
        self._signatures = [signature(self.step.sample)]
        graphs, breaks = _graph_count(), _graph_breaks()
        initial = self.step.initial_state()
        try:
            with self._compiling():  # torch.compile does its work in the first call
                self.call(self.step.sample, rate=0.0, randomness=True)
                if watch:
                    with watch.observing():
                        self.call(self.step.sample, rate=0.0, randomness=True)
            self.write_state(initial)
        except (JobError, MemoryError):
            raise
        except Exception as error:
            raise self._compile_error(error) from error
        if _graph_count() == graphs:
            raise JobError("torch.compile compiled no part of the step, so eager PyTorch would run in its place")
        self._note_fallbacks(breaks)

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        """A compiler may give up in any step. One from a restored state, without randomness, is a check's."""
        is_checks, self._is_reset = self._is_reset and not randomness, False
        if not (self._watch and is_checks):
            return super().call(batch, rate, randomness)
        if signature(batch) not in self._signatures:  # a compiler may use torch in its first step at a shape
            self._signatures.append(signature(batch))
            return super().call(batch, rate, randomness)
        with self._watch.observing():
            return super().call(batch, rate, randomness)

    def write_state(self, state: State) -> None:
        super().write_state(state)
        self._is_reset = True

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        """Any step may compile again, if something that the compiler has assumed no longer holds."""
        outcomes = super().run(source, steps, schedule=schedule, randomness=randomness)
        while True:
            graphs, breaks, graphs_run = _graph_count(), _graph_breaks(), backends.graphs_run()
            try:
                with self._compiling():
                    outcome = next(outcomes, None)
            except torch._dynamo.exc.TorchDynamoException as error:
                raise self._compile_error(error) from error
            if outcome is None:
                return
            if backends.graphs_run() == graphs_run:
                raise JobError("torch.compile has given the step up, so eager PyTorch ran in its place")
            self._note_fallbacks(breaks)
            if _graph_count() > graphs:
                self.recompiles += 1
            if self.recompiles >= MOST_RECOMPILES:
                raise JobError(
                    f"torch.compile has compiled the step again {MOST_RECOMPILES} times, and would now run it eagerly. "
                    "The model may keep state in Python, or need a program for each shape. "
                    "TORCH_LOGS=recompiles shows what changes"
                )
            yield outcome

    def close(self) -> None:
        """dynamo's caches keep the module alive, so its weights are taken from it."""
        for parameter in self.step.module.parameters() if "step" in vars(self) else ():
            parameter.grad, parameter.data = None, parameter.new_empty(0)
        super().close()

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        cache = self._cache.in_force() if self._cache else contextlib.nullcontext()
        with backends.compiling(), self._seen.in_force(), cache:
            yield

    def _note_fallbacks(self, earlier_breaks: Counter[str]) -> None:
        found = [f"graph break: {reason.strip().splitlines()[0]}" for reason in _graph_breaks() - earlier_breaks]
        found += self._watch.fallbacks() if self._watch else []
        self.fallbacks = [*self.fallbacks, *(each for each in found if each not in self.fallbacks)]

    def _compile_error(self, error: Exception) -> CompileError:
        return CompileError(f"{self._name} cannot compile {self._failed_operator(error)}: {_cause(error)}")

    def _backward(self, loss: torch.Tensor, gradient: torch.Tensor) -> None:
        """A first gradient may lie in the compiler's own memory, which CUDA graphs reuse for the next micro-batch."""
        accumulates = self.step.micro_batches > 1
        firsts = [p for p in self.step.module.parameters() if p.grad is None] if accumulates else []
        with self._watch.backward_pass() if self._watch else contextlib.nullcontext():
            super()._backward(loss, gradient)
        for parameter in firsts:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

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


def _call_marked(compiled: Callable[..., Tensors], axes: Mapping[str, Sequence[int]], /, **batch: Tensor) -> Tensors:
    mark_varied(batch, axes)
    return compiled(**batch)


def _graph_count() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _graph_breaks() -> Counter[str]:
    """All in this process so far, by their reasons."""
    counts = torch._dynamo.utils.counters["graph_break"]
    return Counter({reason: count for reason, count in counts.items() if not BETWEEN_RANKS.search(reason)})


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
