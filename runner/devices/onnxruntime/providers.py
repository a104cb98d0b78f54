"""ONNX Runtime's execution providers: those built in, and those that a plug-in library brings."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from runner.devices.onnxruntime.sessions import CPU, CUDA, TENSORRT
from runner.errors import DeviceUnavailable, InvalidInput, raising, suggest
from runner.host.imports import resolve


@functools.cache
def register(library: str) -> None:
    """`library` is a file, or a Python package with the function `get_library_path`, as plug-ins on PyPI have."""
    path = Path(library).expanduser()
    if not path.is_file():
        if "/" in library or path.suffix in (".so", ".dylib"):
            raise InvalidInput(f"device.provider_libraries: there is no file {library}")
        with raising(DeviceUnavailable, f"device.provider_libraries: cannot use {library}", Exception):
            path = Path(resolve(f"{library}.get_library_path")())
    with raising(DeviceUnavailable, f"ONNX Runtime cannot load the provider library {path}"):
        onnxruntime.register_execution_provider_library(path.stem, str(path.absolute()))


def require(providers: Sequence[str], libraries: Sequence[str], *, offline: bool) -> None:
    known, built_in = onnxruntime.get_all_providers(), onnxruntime.get_available_providers()
    usable = list(dict.fromkeys([*built_in, *(each.ep_name for each in onnxruntime.get_ep_devices())]))
    for provider in (provider for provider in providers if provider not in usable):
        if provider not in known and not libraries:
            raise InvalidInput(f"device.providers: there is no {provider}. {suggest(provider, known)}")
        if not offline:
            advice = "; install onnxruntime-gpu in place of onnxruntime" if provider in (CUDA, TENSORRT) else ""
            advice = "; device.provider_libraries offers no device for it here" if libraries else advice
            raise DeviceUnavailable(f"this ONNX Runtime lacks {provider}. It has {', '.join(usable)}{advice}")


def add(options: onnxruntime.SessionOptions, name: str, given: Mapping[str, Any], index: int | None) -> None:
    """Append a provider that comes from a plug-in library, or that is used together with one."""
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]
    if (index or 0) >= len(devices):
        raise DeviceUnavailable(f"{name} offers {len(devices)} devices, so there is no device.index={index or 0}")
    options.add_provider_for_devices([devices[index or 0]], dict(given))


def default_options(name: str, index: int | None) -> dict[str, Any]:
    """For a built-in provider."""
    board = {} if index is None or name == CPU else {"device_id": index}
    return board | ({"use_tf32": 0} if name == CUDA else {})
