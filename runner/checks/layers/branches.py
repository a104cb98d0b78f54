"""The part of a tensor that comes from a branch. Beside a large shortcut, its wrong scale is smaller than the noise.

A branch is the smaller term of a sum: of a residual sum, or of the gradients of a tensor that is read twice.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from runner.checks.judging import Observed, Subject
from runner.errors import Phase
from runner.measuring import dot, ratio

GROWTH = 0.125
SMALLEST_SHARE = 4  # of a tensor, in multiples of its floor. Rounding the sum may swallow a smaller branch


class GrownBranches(TorchDispatchMode):
    """Makes each branch of one phase a little larger."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self._in_backward = phase == "backward"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_sum = func in (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor) and not kwargs and _are_alike(*args)
        if not is_sum or bool(torch._C._current_autograd_node()) != self._in_backward:
            return func(*args, **(kwargs or {}))
        growth = GROWTH * torch.where(args[0].norm() < args[1].norm(), args[0], args[1])
        return func(*args).add_(growth)


class Branches:
    def __init__(self, expected: Observed, floor: float) -> None:
        self._expected, self._floor = expected, floor
        self._parts: dict[Subject, Tensor] = {}

    def find(self, grown: Observed, phase: Phase) -> None:
        """`grown` has the reference's tensors under `GrownBranches(phase)`."""
        for subject in [each for each in self._expected if each.phase == phase and each in grown]:
            whole = self._expected[subject]()
            if not (whole.is_floating_point() and whole.numel()):
                continue
            part, squares = (grown[subject]() - whole) / GROWTH, dot(whole, whole)
            part -= ratio(dot(part, whole), squares) * whole  # the scale of the whole is judged by itself
            if dot(part, part) > (SMALLEST_SHARE * self._floor) ** 2 * squares:
                self._parts[subject] = part

    def added_to(self, side: Observed) -> Observed:
        """Each part comes with the whole error of its tensor on that side."""

        def with_error(subject: Subject) -> Tensor:
            x, whole = side[subject](), self._expected[subject]()
            return self._parts[subject] + (x.to(whole) - whole) if x.shape == whole.shape else x

        parts = {branch_of(each): functools.partial(with_error, each) for each in self._parts if each in side}
        return {**side, **parts}


def branch_of(subject: Subject) -> Subject:
    return subject._replace(kind="branch", name=f"a branch's part of {subject.name}")


def _are_alike(one: Any, other: Any) -> bool:
    is_dense = all(isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided for x in (one, other))
    return is_dense and one.shape == other.shape and one.numel() > 1
