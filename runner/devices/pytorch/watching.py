"""Watching a registered compiler, which may swallow its errors and leave a graph to eager PyTorch or to inductor."""

from __future__ import annotations

import importlib
import sys
from collections import Counter
from contextlib import contextmanager
from importlib.metadata import EntryPoint
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from torch import fx

from runner.devices.pytorch.kernels import Kernels, Values, tensors_in
from runner.errors import JobError, describe
from runner.host.layouts import WITHOUT_ADDRESSES
from runner.step import Step


def needs_watching(name: str, backend: Any, place: torch.device) -> bool:
    """Not those that use torch's kernels by design: inductor, the debugging backends and a user's own function."""
    if place.type in WITHOUT_ADDRESSES:  # there torch's operators are the way to the compiler
        return False
    if isinstance(backend, str):
        return _is_compiler(backend, place)
    if not _is_installed(name.replace(":", ".").partition(".")[0]):
        return False
    registered = getattr(_registry(), "_COMPILER_FNS", {})  # a package's compiler may be named by its dotted path too
    return any(function is backend and _is_compiler(key, place) for key, function in registered.items())


def _is_compiler(name: str, place: torch.device) -> bool:
    if name == "inductor" or (name, place.type) == ("cudagraphs", "cuda"):
        return False
    return name in _registry().list_backends(exclude_tags=("debug",))


class Watch:
    """Of the graphs of one step."""

    def __init__(self, name: str, backend: Any, step: Step) -> None:
        self._name, self._step = name, step
        self._is_users = _is_users(backend)
        self.is_graph_pass = False  # it is the user's own, and has returned a graph that it has rewritten
        self._uses_inductor = False  # by design, so that the calls of torch's kernels are its own choice
        self._is_observing = self._compiler_ran = False
        self._in_eager: Counter[str] = Counter()
        self._in_inductor: list[str] = []  # the error after which inductor got a graph

    def compile(self, backend: Callable[..., Any], graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        source, constants = graph.code, [*graph.parameters(), *graph.buffers()]
        with _errors_before_inductor() as errors:
            compiled = backend(graph, inputs)
        returned = getattr(compiled, "__self__", compiled)
        self.is_graph_pass |= self._is_users and isinstance(returned, fx.GraphModule) and returned.code != source
        self._uses_inductor |= None in errors
        self._in_inductor += [describe(error) for error in errors if error]
        if errors:
            return compiled

        def call(*arguments: Any) -> Any:
            if not self._is_observing:
                return compiled(*arguments)
            given = [*tensors_in(arguments), *constants, *self._step.weights().values()]
            torch.clear_autocast_cache()  # a cast from before a graph break would look like the compiler's work
            with Values(source, given) as values:
                results = compiled(*arguments)
            values.read(tensors_in(results))
            self._compiler_ran |= values.compiler_ran
            self._in_eager += values.counts
            return results

        return call

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Around one step, which must not be the first: a compiler may use torch while it compiles."""
        self._is_observing, self._compiler_ran, self._in_eager = True, False, Counter()
        try:
            yield
        finally:
            self._is_observing = False
        if self._compiler_ran or self.is_graph_pass or self._uses_inductor:
            return
        if self._in_inductor:
            cause = self._in_inductor[0]
            raise JobError(f"{self._name} ran no part of the step. inductor took its place after an error: {cause}")
        if self._in_eager:
            raise JobError(
                f"{self._name} ran no part of the step, and left it all to eager PyTorch. It may have swallowed an "
                "error, so look at its options and its log. If it is your own graph pass, name it by its dotted path"
            )

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        if not (self._is_observing and self._compiler_ran) or self._uses_inductor or self._in_inductor:
            yield
            return
        with _BackwardKernels() as kernels:
            yield
        self._in_eager += kernels.counts

    def fallbacks(self) -> list[str]:
        """Of the step that was observed last."""
        in_eager = {} if self.is_graph_pass else self._in_eager
        found = [f"{operator} in eager PyTorch" for operator in sorted(in_eager)]
        return found + [f"a graph in inductor, after {error}" for error in dict.fromkeys(self._in_inductor)]


class _BackwardKernels(Kernels):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Adding up the micro-batches' gradients is no part of any graph."""
        if type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad":
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def _errors_before_inductor() -> Iterator[list[BaseException | None]]:
    """For each graph that inductor lowers within the block: the error that its caller is handling, if any."""
    lowering = importlib.import_module("torch._inductor.graph").GraphLowering
    lower, outer = lowering.run, sys.exc_info()[1]  # dynamo calls a backend while it handles a graph break
    errors: list[BaseException | None] = []

    def run(*arguments: Any) -> Any:
        error = sys.exc_info()[1]
        errors.append(None if error is outer else error)
        return lower(*arguments)

    with mock.patch.object(lowering, "run", run):
        yield errors


def _registry() -> Any:
    return importlib.import_module("torch._dynamo.backends.registry")


def _is_users(backend: Any) -> bool:
    """A package that announces its compiler by an entry point may be installed as editable, and so lie anywhere."""
    if isinstance(backend, str) and isinstance(_registry()._BACKENDS.get(backend), EntryPoint):
        return False
    return not _is_installed(getattr(_registry().lookup_backend(backend), "__module__", ""))


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file
