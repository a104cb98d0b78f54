"""Which code a pass runs. That shows whether a replacement has replaced anything."""

from __future__ import annotations

import hashlib
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from runner.devices.pytorch.executable import backward_nodes, runs_python
from runner.origins import is_user_code
from runner.reference import Reference
from runner.reference.arithmetic import computing

_TORCHS_MODULES = str(Path(torch.nn.modules.__file__).parent)
_COMPILED_CALL = "_dynamo/eval_frame.py"


class Footprint(TorchDispatchMode):
    """Each operator with its numbers, its shapes and the line that calls it.

    So a copy of the code differs from the code, and a wrapper that falls back to it does not.
    """

    def __init__(self) -> None:
        super().__init__()
        self._digest = hashlib.sha256()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func is torch.ops.aten._local_scalar_dense.default):
            operands = [_described(x) for x in tree_flatten((args, kwargs))[0]]
            self._digest.update(repr([str(func), operands, _caller()]).encode())
        return func(*args, **(kwargs or {}))

    def of(self, outputs: Any) -> str:
        """Of the pass that has returned these, with the kinds of the functions in its backward pass."""
        tensors = [x for x in tree_flatten(outputs)[0] if isinstance(x, Tensor)]
        kinds = {type(node).__name__ for x in tensors for node in backward_nodes(x)}
        return f"{self._digest.hexdigest()} {sorted(kinds)}"


def footprint(side: Reference) -> str:
    own, mode = side.copy(), Footprint()
    outputs = dict(side.call(own, own.split(own.sample)[0], mode))
    kinds = mode.of(outputs)
    if own.training and runs_python(outputs["loss"]):  # otherwise the backward pass follows from the forward pass
        with computing(own, side.place), mode:
            outputs["loss"].backward()
    return kinds + mode.of(())


def _described(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, x.numel() if x.is_nested else (x.shape, x.stride() if x.layout == torch.strided else None)
    return x if isinstance(x, (bool, int, float, str, torch.dtype)) else None


def _caller() -> tuple[str, int]:
    """The innermost line of a module or of the user's code, and how many calls of torch.compile are around it.

    Under a dispatch mode, a function that torch.compile has wrapped runs eagerly.
    """
    frame, line, compiled = inspect.currentframe(), "", 0
    while frame:
        file = frame.f_code.co_filename
        if not line and (is_user_code(file) or file.startswith(_TORCHS_MODULES)):
            line = f"{file}:{frame.f_lineno}"
        frame, compiled = frame.f_back, compiled + file.endswith(_COMPILED_CALL)
    return line, compiled
