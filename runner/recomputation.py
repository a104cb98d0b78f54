"""Keeps our TorchFunctionModes in force when an activation checkpoint recomputes.

torch leaves such modes behind at the start of the backward pass. The recomputation would then differ from the forward
pass, and give an error or wrong gradients.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint

_KNOWS_DYNAMO = hasattr(getattr(torch, "compiler", None), "is_dynamo_compiling")  # since torch 2.3
_FRAME: Any = getattr(checkpoint, "_CheckpointFrame", None)  # since torch 2.1


class RecomputedMode(TorchFunctionMode):
    """A checkpoint that is made within this mode and `keeping_modes` enters the mode again to recompute."""


@contextmanager
def keeping_modes() -> Iterator[None]:
    def reentrant(cls: Any, function: Callable[..., Any], *others: Any) -> Any:
        return super(checkpoint.CheckpointFunction, cls).apply(_in_current_modes(function), *others)

    def frame(function: Callable[..., Any], *others: Any) -> Any:
        return _FRAME(_in_current_modes(function), *others)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", classmethod(reentrant)))
        if _FRAME:
            stack.enter_context(mock.patch.object(checkpoint, "_CheckpointFrame", frame))
        yield


def call_under(
    make_mode: Callable[[], RecomputedMode], function: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """Dynamo cannot trace `keeping_modes`, so whoever calls a compiled function enters that."""
    if _in_dynamo():
        with make_mode():
            return function(*arguments, **keywords)
    with keeping_modes(), make_mode():
        return function(*arguments, **keywords)


def is_traced_checkpoint(func: Any) -> bool:
    """Dynamo shows a mode the checkpoint as one call, whose first argument is the function, and not what that does."""
    return _in_dynamo() and func is torch.ops.higher_order.tag_activation_checkpoint


def _in_dynamo() -> bool:
    return _KNOWS_DYNAMO and torch.compiler.is_dynamo_compiling()


def _in_current_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    modes = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, RecomputedMode)]

    def in_those_modes(*arguments: Any, **keywords: Any) -> Any:
        with keeping_modes(), ExitStack() as stack:
            for mode in modes:
                if mode not in _get_current_function_mode_stack():  # it is, in a reentrant checkpoint's first call
                    stack.enter_context(mode)
            return function(*arguments, **keywords)

    return in_those_modes if modes else function
