"""A copy of a module that shares no weight with the original."""

from __future__ import annotations

import copy
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn


def copy_module(module: nn.Module) -> nn.Module:
    # torch's older weight_norm leaves a computed tensor in an attribute, which deepcopy refuses.
    attributes = (x for each in module.modules() for x in vars(each).values() if isinstance(x, Tensor))
    copies: dict[int, Any] = {id(x): x.detach().clone() for x in attributes if x.grad_fn}
    copied = copy.deepcopy(module, copies)
    for each in copied.modules():
        _rebind_functions_in(vars(each), copies)
    return copied


def _rebind_functions_in(container: dict[Any, Any] | list[Any], copies: dict[int, Any], depth: int = 1) -> None:
    """deepcopy shares functions, so `self.f = lambda x: self.layer(x)` would still call the original's layer."""
    for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if isinstance(value, FunctionType):
            container[key] = _copy_of(value, copies)
        elif depth and isinstance(value, (dict, list)):  # such as a module's hooks
            _rebind_functions_in(value, copies, depth - 1)


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """What stands for `value` in the copy. A function gets a new closure only if it holds a part of the module."""
    if id(value) in copies or not isinstance(value, FunctionType):
        return copies.get(id(value), value)
    copies[id(value)] = value  # it may hold itself
    old_cells, old_defaults = value.__closure__ or (), value.__defaults__ or ()
    cells = tuple(_copy_of_cell(cell, copies) for cell in old_cells)
    defaults = tuple(_copy_of(each, copies) for each in old_defaults)
    if any(new is not old for new, old in zip(cells + defaults, old_cells + old_defaults)):
        rebound = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        rebound.__kwdefaults__, rebound.__dict__ = value.__kwdefaults__, dict(vars(value))
        copies[id(value)] = rebound
    return copies[id(value)]


def _copy_of_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    with suppress(ValueError):  # an empty one
        if (content := _copy_of(cell.cell_contents, copies)) is not cell.cell_contents:
            return CellType(content)
    return cell
