"""Top-k choices, such as those of a router among experts. Between nearly equal scores, either choice is right."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from runner.recomputation import RecomputedMode, call_under


class Choice(NamedTuple):
    scores: Tensor
    axis: int
    largest: bool
    indices: Tensor

    def scores_at(self, indices: Tensor) -> Tensor:
        """The scores at `indices`, in order. For a right choice they are those of the best, whichever it takes."""
        if (
            indices.shape != self.indices.shape
            or not 0 <= indices.min() <= indices.max() < self.scores.shape[self.axis]
        ):
            return torch.full(self.indices.shape, torch.nan, device=self.indices.device)
        ordered = indices.sort(self.axis).values
        repeats = (ordered == ordered.roll(1, self.axis)) & (ordered.shape[self.axis] > 1)
        chosen = self.scores.detach().gather(self.axis, ordered).masked_fill(repeats, torch.nan)
        return chosen.sort(self.axis, descending=self.largest).values


def intercept_choices(module: nn.Module, replace: Callable[[Choice], Tensor]) -> None:
    """From now on each `topk` within the module goes on with the indices that `replace` returns."""
    module.forward = functools.partial(call_under, functools.partial(_Intercepted, replace), module.forward)


class _Intercepted(RecomputedMode):
    def __init__(self, replace: Callable[[Choice], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.topk and func is not Tensor.topk:
            return result
        named = {"dim": -1, "largest": True, **dict(zip(("input", "k", "dim", "largest"), args)), **(kwargs or {})}
        if not (named["input"].is_floating_point() and named["input"].ndim and result[1].numel()):
            return result
        indices = self._replace(Choice(named["input"], named["dim"], named["largest"], result[1]))
        if indices is result[1]:
            return result
        return torch.return_types.topk((named["input"].gather(named["dim"], indices), indices))
