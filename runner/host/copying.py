"""A copy of a module that no write to the original reaches."""

from __future__ import annotations

import copy
from collections import OrderedDict
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any, Callable

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode


def copy_module(module: nn.Module, copy_parameter: Callable[[nn.Parameter], Tensor]) -> nn.Module:
    """A parameter of another class than torch's own is copied in that class's way."""
    plain = (p for p in module.parameters() if type(p) is nn.Parameter)
    copies: dict[int, Any] = {id(p): nn.Parameter(copy_parameter(p), p.requires_grad) for p in plain}
    for value in (value for each in module.modules() for value in vars(each).values()):
        if type(value) in (OrderedDict, dict, set) and not value:  # the hooks, which take most of deepcopy's time
            copies[id(value)] = type(value)()
    with _Detaching():
        copied = copy.deepcopy(module, copies)
        for traced in (each for each in module.modules() if isinstance(each, GraphModule)):
            # Its own way of copying drops its hooks.
            hooks = {name: value for name, value in vars(traced).items() if name.startswith("_forward_")}
            vars(copies[id(traced)]).update(copy.deepcopy(hooks, copies))
    for each in module.modules():
        if compiled := vars(each).get("_compiled_call_impl"):  # of `Module.compile`, which deepcopy drops
            vars(copies[id(each)])["_compiled_call_impl"] = compiled
    for each in copied.modules():
        _rebind_functions_in(vars(each), copies)
    return copied


def with_compiling_in_place(module: nn.Module) -> nn.Module:
    """Turns each `torch.compile(module)` within it into `module.compile()`, which leaves the weights their names."""
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else with_compiling_in_place(child)
    inner = module._modules.get("_orig_mod")
    if inner is None or not hasattr(module, "dynamo_ctx"):
        return module
    vars(inner)["_compiled_call_impl"] = module.dynamo_ctx(inner._call_impl)  # type: ignore[operator]
    return inner


def undo_compile(module: nn.Module) -> None:
    """That of `Module.compile`. A reference is eager, and a device compiles in its own way."""
    for each in module.modules():
        vars(each).pop("_compiled_call_impl", None)


class _Detaching(TorchFunctionMode):
    """deepcopy refuses a computed tensor, as weight_norm keeps one, or a layer that keeps its last auxiliary loss."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and args[0].grad_fn:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebind_functions_in(container: dict[Any, Any] | list[Any], copies: dict[int, Any], depth: int = 1) -> None:
    """deepcopy shares functions, so `self.f = lambda x: self.layer(x)` would still call the original's layer."""
    for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if isinstance(value, FunctionType):
            container[key] = _copy_of(value, copies)
        elif depth and isinstance(value, (dict, list)):  # such as a module's hooks
            _rebind_functions_in(value, copies, depth - 1)


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """What stands for `value` in the copy. A function gets a new closure only if it holds a part of the module."""
    if isinstance(value, MethodType) and (owner := _copy_of(value.__self__, copies)) is not value.__self__:
        return MethodType(value.__func__, owner)  # such as the `forward` that a patch has wrapped
    if isinstance(value, nn.Module) and any(id(p) in copies for p in value.parameters()):
        return copy.deepcopy(value, copies)  # it may be one that a patch has taken out of the model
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
