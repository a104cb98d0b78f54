"""`device.compile_update`: the optimizer's step under torch.compile."""

from __future__ import annotations

import logging
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from runner.devices.pytorch import backends
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.watching import Watch
from runner.errors import CompileError, JobError, describe
from runner.step import Step

log = logging.getLogger(__name__)

MOST_COMPILES = 8  # torch's own limit, beyond which it runs the code eagerly
PLANNED_BREAK = "graph_break()"  # torch's optimizers ask for these themselves, and lose no operator by them


def compile_update(
    executable: EagerExecutable,
    name: str,
    backend: Any,
    options: dict[str, Any],
    dynamic: bool | None,
    mode: str | None,
    watched: bool,
) -> None:
    """torch.compile does its work in the first calls, so this takes a few steps, and then puts the state back."""
    step, optimizer = executable.step, executable.optimizer
    assert step.optimizer
    steps = {
        id(member): _CompiledStep(member, _Graphs(name, backend, step, watched), backend, options, dynamic, mode)
        for member in optimizer.members
    }
    optimizer.step_member = lambda member: steps[id(member)]()
    initial, rate = step.initial_state(), step.optimizer.lr
    with backends.compiling():
        with executable.showing_gradients(lambda _: optimizer.create_state()):
            executable.call(step.sample, rate, randomness=True)
        for each in (rate, rate / 2) if step.optimizer.is_scheduled else (rate,):
            executable.call(step.sample, each, randomness=True)
        for compiled in steps.values() if watched else ():
            with compiled.graphs.observing_update():
                executable.call(step.sample, rate, randomness=True)
    executable.write_state(initial)
    if any(compiled.graphs.did_compile for compiled in steps.values()):
        executable.update_site = "compiled"
    executable.fallbacks = [*executable.fallbacks, *(x for compiled in steps.values() for x in compiled.fallbacks())]


class _CompiledStep:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        graphs: _Graphs,
        backend: Any,
        options: dict[str, Any],
        dynamic: bool | None,
        mode: str | None,
    ) -> None:
        self.graphs, self._optimizer, self._name = graphs, optimizer, type(optimizer).__name__
        self._own_rates = [group.get("lr") for group in optimizer.param_groups]
        self._rates: dict[int, Tensor] = {}  # by the group's number
        self._breaks: set[str] = set()
        self._calls = self._compiles = 0
        self._seen = backends.SeenShapes()
        # By default torch makes a number symbolic once it has changed, as it does in the user's own loop.
        self._compile = lambda step: backends.compiled(step, backend, options, graphs, dynamic=dynamic, mode=mode)
        self._step = self._compile(lambda: optimizer.step())

    def __call__(self) -> None:
        if self._calls == 1 and not self.graphs.count:
            self._retry_with_tensors()
        self._calls += 1
        graphs = self.graphs.count
        try:
            with self._changed_rates_as_tensors(), self._counting_apart(), backends.uncounted(), self._seen.in_force():
                self._step()
        except (JobError, MemoryError):
            raise
        except Exception as error:
            cause = describe(getattr(error, "inner_exception", error))
            raise CompileError(f"{self.graphs.name} cannot compile the step of {self._name}: {cause}") from error
        self._compiles += self.graphs.count > graphs
        if self._compiles > MOST_COMPILES:
            raise JobError(
                f"torch.compile has compiled the step of {self._name} {MOST_COMPILES} times, and would now run it "
                "eagerly. Keep what changes, such as the number of steps, in tensors, or drop device.compile_update"
            )

    def fallbacks(self) -> list[str]:
        if not self.graphs.did_compile:
            return [f"the step of {self._name} in eager PyTorch"]
        breaks = [f"graph break in {self._name}: {reason}" for reason in sorted(self._breaks)]
        return breaks + self.graphs.fallbacks()

    def _retry_with_tensors(self) -> None:
        """dynamo gives up on a loop that reads a number from a tensor, as that of torch's Adafactor does."""
        if not any("item()" in reason for reason in self._breaks):
            return
        log.warning(
            f"torch.compile alone would run all of {self._name} eagerly, since it calls Tensor.item. "
            "It is tried with those numbers kept in tensors."
        )
        optimizer = self._optimizer

        def step() -> None:
            with _NumbersStayTensors():
                optimizer.step()

        torch._dynamo.eval_frame.skip_code(_NumbersStayTensors.__torch_function__.__code__)  # it is no part of the step
        self._step = self._compile(step)
        self._breaks.clear()

    @contextmanager
    def _changed_rates_as_tensors(self) -> Iterator[None]:
        """A group's own rate is compiled in. For all others there is one more program, and not one for each."""
        swapped = []
        for number, (group, own) in enumerate(zip(self._optimizer.param_groups, self._own_rates)):
            rate: Any = group.get("lr")
            if rate is not own and (isinstance(rate, Tensor) or rate != own):
                if number not in self._rates:
                    self._rates[number] = torch.zeros((), device=own.device if isinstance(own, Tensor) else None)
                group["lr"] = self._rates[number].fill_(float(rate))
                swapped.append((group, rate))
        try:
            yield
        finally:
            for group, rate in swapped:
                group["lr"] = rate

    @contextmanager
    def _counting_apart(self) -> Iterator[None]:
        """dynamo's counters are for the whole process. The executable reads them to follow the model's program."""
        counters = torch._dynamo.utils.counters
        graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].copy()
        try:
            yield
        finally:
            reasons = (reason.strip().splitlines()[0] for reason in counters["graph_break"] - breaks)
            self._breaks.update(reason for reason in reasons if PLANNED_BREAK not in reason)
            counters["stats"]["unique_graphs"], counters["graph_break"] = graphs, breaks


class _Graphs(Watch):
    """Counts the distinct graphs. dynamo may trace one again after a check has reset the optimizer."""

    def __init__(self, name: str, backend: Any, step: Step, watched: bool) -> None:
        super().__init__(name, backend, step)
        self.name, self._is_watched = name, watched
        self._sources: set[str] = set()
        self._is_swallowed = False
        self._cache = backends.OwnGraphCache()

    @property
    def count(self) -> int:
        return len(self._sources)

    @property
    def did_compile(self) -> bool:
        return bool(self._sources) and not self._is_swallowed

    @contextmanager
    def observing_update(self) -> Iterator[None]:
        """A compiler that leaves all of it to eager PyTorch has still compiled the model, so the job goes on."""
        with ExitStack() as stack:
            stack.enter_context(self.observing())
            yield
            try:
                stack.close()
            except JobError:
                self._is_swallowed = True

    def compile(self, backend: Callable[..., Any], graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._sources.add(graph.code)
        with self._cache.in_force():
            return super().compile(backend, graph, inputs) if self._is_watched else backend(graph, inputs)


class _NumbersStayTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.item else func(*args, **(kwargs or {}))
