"""Keeps a TorchFunctionMode in force when an activation checkpoint recomputes.

torch leaves such modes behind at the start of the backward pass. The recomputation would then differ from the forward
pass, and give an error or wrong gradients.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint


def call_under(mode: Callable[[], TorchFunctionMode], function: Callable[..., Any], /, **batch: Any) -> Any:
    """`mode` makes the mode. Dynamo needs no help: it traces a checkpoint's function once, for both passes."""
    if hasattr(torch, "compiler") and getattr(torch.compiler, "is_dynamo_compiling", bool)():
        with mode():
            return function(**batch)
    with under(mode):
        return function(**batch)


@contextmanager
def under(mode: Callable[[], TorchFunctionMode]) -> Iterator[None]:
    def recompute(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch._C._current_autograd_node():  # a reentrant checkpoint's first call, which is in the mode already
            return function(*arguments, **keywords)
        with under(mode):
            return function(*arguments, **keywords)

    def wrapping(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda function, *others: make(functools.partial(recompute, function), *others)

    with ExitStack() as stack:
        for owner, name in ((checkpoint.CheckpointFunction, "apply"), (checkpoint, "_CheckpointFrame")):
            if hasattr(owner, name):  # torch 2.0 lacks the second
                stack.enter_context(mock.patch.object(owner, name, wrapping(getattr(owner, name))))
        stack.enter_context(mode())
        yield
