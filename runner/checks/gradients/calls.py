"""The calls that a step makes of an autograd.Function, or of an operator that is not torch's own."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, FunctionCtx
from torch.utils._pytree import tree_flatten, tree_unflatten

from runner.definitions import custom_name
from runner.devices.pytorch.executable import backward_nodes
from runner.origins import OriginTracker
from runner.recomputation import RecomputedMode, keeping_modes
from runner.reference import Reference
from runner.reference.arithmetic import computing
from runner.step import Step


@dataclass(frozen=True)
class Call:
    name: str  # of the class, or `namespace::operator`
    module: str  # that makes it
    function: Callable[..., Any]
    leaves: list[Any]  # its arguments and keywords, flattened. The tensors are as they were before the call
    structure: Any
    differentiated: list[int]  # the places of the leaves that require a gradient
    complex: list[int]  # and of those that are kept as pairs of real numbers
    used: set[int]  # the places of the results that the step gives a gradient. Its backward pass fills them in
    is_surrogate: bool = False

    @property
    def kind(self) -> str:
        """The same for calls that take the same path through the function, as far as can be told."""
        shapes = [(x.shape, x.dtype) if isinstance(x, Tensor) else _plain(x) for x in self.leaves]
        return repr([self.name, shapes, self.differentiated])

    def again(self, leaves: list[Any]) -> list[Tensor]:
        """The results that are used, for these arguments. A backward pass may ignore a further one, such as a mean."""
        given = [torch.view_as_complex(x) if at in self.complex else x for at, x in enumerate(leaves)]
        arguments, keywords = tree_unflatten(given, self.structure)
        results = tree_flatten(self.function(*arguments, **keywords))[0]
        return [_as_real(results[at]) for at in sorted(self.used)]


def find_calls(reference: Reference, step: Step) -> tuple[list[Call], set[str]]:
    """Takes both passes of `step`, which is a `copy`. Also returns the functions whose calls it could not see."""
    finder, functions = _Finder(OriginTracker(step.model)), set(_users_functions(Function))
    with ExitStack() as stack:
        for function, (forward, backward) in {each: (each.forward, each.backward) for each in functions}.items():
            stack.enter_context(mock.patch.object(function, "forward", finder.watching_forward(function, forward)))
            if backward is not Function.backward:
                stack.enter_context(
                    mock.patch.object(function, "backward", finder.watching_backward(function, backward))
                )
        for context in (computing(step, reference.place), finder.origins.following(), keeping_modes()):
            stack.enter_context(context)
        loss = reference.call(step, step.split(step.sample)[0], finder)["loss"]
        in_graph = {node._forward_cls for node in backward_nodes(loss) if hasattr(node, "_forward_cls")}
        loss.backward()  # in which a checkpoint makes its calls again
    calls = [call for call in finder.calls if call.used]
    return calls, {each.__name__ for each in in_graph - functions if _is_users(each)}


class _Finder(RecomputedMode):
    def __init__(self, origins: OriginTracker) -> None:
        super().__init__()
        self.origins = origins
        self.calls: list[Call] = []
        self._used: dict[type, set[int]] = defaultdict(set)  # for all calls of a function together
        self._is_inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not ((name := custom_name(func)) and torch.is_grad_enabled()):
            return func(*args, **(kwargs or {}))
        call = _call(name, self.origins.module, func, (args, kwargs or {}), set())
        results = self._noting(call, func, args, kwargs or {})
        for place, y in enumerate(tree_flatten(results)[0]):
            if isinstance(y, Tensor) and y.requires_grad:
                y.register_hook(functools.partial(_note_use, call.used, place))
        return results

    def watching_forward(self, function: Any, forward: Callable[..., Any]) -> Any:
        @functools.wraps(forward)
        def watching(*arguments: Any, **keywords: Any) -> Any:
            given = arguments[1:] if arguments and isinstance(arguments[0], FunctionCtx) else arguments
            call = _call(
                function.__name__, self.origins.module, function.apply, (given, keywords), self._used[function]
            )
            call = dataclasses.replace(call, is_surrogate=getattr(function, "is_surrogate", False))
            return self._noting(call, forward, arguments, keywords)

        return staticmethod(watching)

    def watching_backward(self, function: type, backward: Callable[..., Any]) -> Any:
        @functools.wraps(backward)
        def watching(*arguments: Any) -> Any:
            for place, incoming in enumerate(arguments[1:]):
                _note_use(self._used[function], place, incoming)
            return backward(*arguments)

        return staticmethod(watching)

    def _noting(self, call: Call, run: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """What a call is made of is tested as a part of it."""
        if self._is_inside:
            return run(*arguments, **keywords)
        if call.differentiated:
            self.calls.append(call)
        self._is_inside = True
        try:
            return run(*arguments, **keywords)
        finally:
            self._is_inside = False


def _call(name: str, module: str, function: Any, arguments: tuple[Any, Any], used: set[int]) -> Call:
    leaves, structure = tree_flatten((tuple(arguments[0]), arguments[1]))
    tensors = {at: x for at, x in enumerate(leaves) if isinstance(x, Tensor)}
    needed, pairs = (
        [at for at, x in tensors.items() if x.requires_grad],
        [at for at, x in tensors.items() if x.is_complex()],
    )
    return Call(name, module, function, [_kept(x) for x in leaves], structure, needed, pairs, used)


def _note_use(used: set[int], place: int, incoming: Any) -> None:
    """Autograd gives a function zeros for a result that nothing reads."""
    if isinstance(incoming, Tensor) and incoming.any():
        used.add(place)


def _kept(x: Any) -> Any:
    """A function may overwrite its argument, but hardly a weight."""
    if not isinstance(x, Tensor):
        return x
    return _as_real(x.detach() if isinstance(x, nn.Parameter) else x.detach().clone())


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _plain(x: Any) -> Any:
    return x if isinstance(x, (bool, int, float, str)) else type(x).__name__


def _users_functions(base: type[Function]) -> Iterator[Any]:
    for each in base.__subclasses__():
        if _is_users(each):
            yield each
        yield from _users_functions(each)


def _is_users(function: type) -> bool:
    """torch makes one for each operator of torch.library too, which is tested as that operator."""
    return function.__module__.partition(".")[0] not in ("torch", "runner") or hasattr(function, "is_surrogate")
