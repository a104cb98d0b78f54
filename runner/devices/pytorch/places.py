"""What differs between torch's device types. Most have a module such as `torch.xpu`, whose functions are optional."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, Collection, ContextManager

import torch
from torch import nn

from runner.errors import DeviceUnavailable, InvalidInput, raising

HOST = torch.device("cpu")
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def find(kind: str, index: int | None, key: str = "device.type") -> torch.device:
    if kind == "cpu":
        return HOST
    advice = "If a package registers it, name that in device.imports"
    with raising(InvalidInput, f"{key}={kind} is not a device type of torch", advice=advice):
        place = torch.device(kind, index or 0)
    if kind == "lazy":
        _start_lazy_backend()
    count = _call(place, "device_count") if _call(place, "is_available") is not False else 0
    if count is not None and place.index >= count:
        what = "GPU" if kind == "cuda" else f"{kind} device"
        raise DeviceUnavailable(f"there is no {what} {place.index}: torch {torch.__version__} finds {count}")
    if count is None:  # only trying it can tell
        with raising(DeviceUnavailable, f"torch cannot compute on {kind}", advice=advice):
            torch.ones(1).to(place).cpu()
    return place


def precisions(place: torch.device) -> list[str]:
    halves = [name for name, dtype in AUTOCAST.items() if dtype in _autocast_types(place)]
    return ["fp32", *halves, "tf32"] if place.type == "cuda" else ["fp32", *halves]


def autocast(place: torch.device, dtype: torch.dtype | None) -> ContextManager[Any]:
    """Without `dtype` it is turned off, since the caller of the Python API may have it on."""
    if dtype:
        return torch.autocast(place.type, dtype)
    return torch.autocast(place.type, enabled=False) if _autocast_types(place) else contextlib.nullcontext()


def select(place: torch.device) -> None:
    _call(place, "set_device", place.index)


def seed(place: torch.device, number: int) -> None:
    """A device type without a generator of its own uses the host's."""
    torch.default_generator.manual_seed(number)
    _call(place, "manual_seed", number)


def generator_states(place: torch.device) -> list[torch.Tensor]:
    """The host's, and that of a device type with a generator of its own."""
    flush(place)
    states = torch.get_rng_state(), _call(place, "get_rng_state", place.index)
    return [state for state in states if state is not None]


def flush(place: torch.device) -> None:
    """A lazy device only records operators, until it is told to run them."""
    if place.type == "lazy":
        importlib.import_module("torch._lazy").mark_step()


def synchronize(place: torch.device) -> None:
    flush(place)
    _call(place, "synchronize")


def move(module: nn.Module, place: torch.device) -> nn.Module:
    """As `module.to`, which for some device types makes two parameters of a tied one."""
    slots = [(each._parameters, name, id(p)) for each in module.modules() for name, p in each._parameters.items()]
    module.to(place)
    moved: dict[int, Any] = {}
    for parameters, name, identity in slots:
        parameters[name] = moved.setdefault(identity, parameters[name])
    return module


def name(place: torch.device) -> str:
    return str(_call(place, "get_device_name", place.index) or place.type)


def versions(place: torch.device) -> dict[str, str]:
    """The version of the device's toolkit, if torch was built with one."""
    kinds = ("cuda", "hip") if place.type == "cuda" else (place.type,)
    return {kind: str(version) for kind in kinds if (version := getattr(torch.version, kind, None))}


def _autocast_types(place: torch.device) -> Collection[torch.dtype]:
    """torch claims autocast for every PrivateUse1 backend, but only the backend's own module knows."""
    if not hasattr(torch.amp, "is_autocast_available"):  # before torch 2.4
        return AUTOCAST.values() if place.type in ("cpu", "cuda") else ()
    if place.type == torch._C._get_privateuse1_backend_name():
        return _call(place, "get_amp_supported_dtype") or ()
    return AUTOCAST.values() if torch.amp.is_autocast_available(place.type) else ()


def _call(place: torch.device, function: str, *arguments: Any) -> Any:
    found = place != HOST and getattr(getattr(torch, place.type, None), function, None)
    return found(*arguments) if found else None


@functools.lru_cache(None)
def _start_lazy_backend() -> None:
    with contextlib.suppress(RuntimeError):  # device.imports has started one already
        importlib.import_module("torch._lazy.ts_backend").init()
