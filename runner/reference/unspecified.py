"""Results that PyTorch leaves open, so that two correct kernels may differ in them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from runner.reference.rounding import has_nested

aten = torch.ops.aten

TIES = "which of several equal values is chosen"
CASTS = "a cast of a number that does not fit its integer type"

# Each returns values and their indices. `max` and `argmax` are not among them, since they promise the first.
_ORDERINGS = (
    aten.topk.default,
    aten.sort.default,
    aten.sort.stable,
    aten.kthvalue.default,
    aten.median.dim,
    aten.nanmedian.dim,
    aten.mode.default,
)


class OtherChoices(TorchDispatchMode):
    """Chooses otherwise than eager PyTorch wherever it may. What then changes is no evidence against a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_nested(args):
            return NotImplemented
        result = func(*args, **kwargs)
        if func in _ORDERINGS and args[0].ndim and not kwargs.get("stable"):
            other = _from_the_other_end(func, args, kwargs)
            self.made.update([] if other[1].equal(result[1]) else [TIES])
            return other
        if func is aten._to_copy.default and args[0].is_floating_point() and _is_integer(result):
            bounds, whole = torch.iinfo(result.dtype), args[0].double().trunc().to(result.device)
            fits = (whole >= bounds.min) & (whole <= bounds.max)
            self.made.update([] if fits.all() else [CASTS])
            return result.where(fits, ~result)
        return result


def _from_the_other_end(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    schema = func._schema.arguments
    given = {each.name: each.default_value for each in schema}
    given.update(zip((each.name for each in schema), args), **kwargs)
    x, axis = args[0], given["dim"]
    values, indices = func(x.flip(axis), *args[1:], **kwargs)
    return values, x.shape[axis] - 1 - indices


def _is_integer(x: Tensor) -> bool:
    return x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
