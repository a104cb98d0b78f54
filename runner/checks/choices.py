"""Top-k choices, such as those of a router among experts. Between nearly equal scores, either choice is right.

The codes of a quantized tensor are choices too.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Union

import torch
from torch import Tensor, nn

from runner.checks.codes import Codes, codes_of
from runner.quantization.layers import quantized_layers
from runner.recomputation import RecomputedMode, call_under

CHOICE = "choice"


class TopK(NamedTuple):
    scores: Tensor
    axis: int
    largest: bool
    indices: Tensor
    side: str = CHOICE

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

    def as_own(self, tapped: Tensor) -> Tensor:
        return tapped.round().to(self.indices)

    def result_with(self, indices: Tensor) -> Any:
        return torch.return_types.topk((self.scores.gather(self.axis, indices), indices))


Choice = Union[TopK, Codes]


def intercept_choices(module: nn.Module, replace: Callable[[Choice], Tensor]) -> None:
    """From now on each choice within the module goes on with the indices that `replace` returns."""
    module.forward = functools.partial(call_under, functools.partial(_Intercepted, replace), module.forward)
    for _, layer in quantized_layers(module):
        layer.shows_codes = True


class _Intercepted(RecomputedMode):
    def __init__(self, replace: Callable[[Choice], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        find = _top_k_of if func is torch.topk or func is Tensor.topk else codes_of
        choice = find(func, args, kwargs or {}, result)
        if choice is None:
            return result
        indices = self._replace(choice)
        return result if indices is choice.indices else choice.result_with(indices)


def _top_k_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> TopK | None:
    named = {"dim": -1, "largest": True, **dict(zip(("input", "k", "dim", "largest"), args)), **kwargs}
    if not (named["input"].is_floating_point() and named["input"].ndim and result[1].numel()):
        return None
    return TopK(named["input"], named["dim"], named["largest"], result[1])
