"""What `torch._dynamo.mark_dynamic` and its relatives leave on a tensor. These are attributes, which a copy loses."""

from __future__ import annotations

import copy
from typing import Any, Iterable, Mapping

from torch import Tensor

_NAMES = ("_dynamo_", "_has_dynamo_dim_marking", "_specialize_on")
_OF_MEMORY = "_dynamo_static_input_type"  # it promises an address, which no copy has
_MAY_VARY, _STATIC = "_dynamo_weak_dynamic_indices", "_dynamo_static_indices"
_VARYING = (_MAY_VARY, "_dynamo_dynamic_indices", "_dynamo_unbacked_indices", "_dynamo_strict_unbacked_indices")


def marks_of(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name.startswith(_NAMES) and name != _OF_MEMORY}


def marked_like(x: Tensor, like: Tensor) -> Tensor:
    """In place."""
    vars(x).update({name: copy.copy(value) for name, value in marks_of(like).items()})
    return x


def marked_axes(x: Tensor) -> set[int]:
    """Those that are marked as varying."""
    return {axis % x.ndim for name in _VARYING for axis in vars(x).get(name, ())}


def mark_varied(tensors: Mapping[str, Tensor], axes: Mapping[str, Iterable[int]]) -> None:
    """In place, as `maybe_mark_dynamic` does. A user's own mark of an axis counts first."""
    for key in tensors.keys() & axes.keys():
        own = vars(tensors[key])
        if unmarked := set(axes[key]) - marked_axes(tensors[key]) - set(own.get(_STATIC, ())):
            own.update({_MAY_VARY: unmarked.union(own.get(_MAY_VARY, ())), "_has_dynamo_dim_marking": True})
