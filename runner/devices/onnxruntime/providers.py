"""ONNX Runtime's execution providers: those built in, and those that a plug-in library brings."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from runner.devices.base import Arithmetic
from runner.devices.onnxruntime.sessions import CPU, CUDA, TENSORRT
from runner.errors import DeviceUnavailable, InvalidInput, raising, suggest
from runner.host.imports import resolve
from runner.protocol.result import flattened

FINEST_FIRST: list[Arithmetic] = ["fp32", "tf32", "fp16", "bf16"]
# What these providers make of a float32 graph.
NARROW_BY_DEFAULT = {TENSORRT: "tf32", "QNNExecutionProvider": "fp16", "CoreMLExecutionProvider": "fp16"}
SWITCHES = {CUDA: {"tf32": "use_tf32"}, TENSORRT: {"fp16": "trt_fp16_enable", "bf16": "trt_bf16_enable"}}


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


def require(providers: Sequence[str], libraries: Sequence[str]) -> None:
    known, built_in = onnxruntime.get_all_providers(), onnxruntime.get_available_providers()
    usable = list(dict.fromkeys([*built_in, *(each.ep_name for each in onnxruntime.get_ep_devices())]))
    for provider in (provider for provider in providers if provider not in usable):
        if provider not in known and not libraries:
            raise InvalidInput(f"device.providers: there is no {provider}. {suggest(provider, known)}")
        advice = "; install onnxruntime-gpu in place of onnxruntime" if provider in (CUDA, TENSORRT) else ""
        advice = "; device.provider_libraries offers no device for it here" if libraries else advice
        raise DeviceUnavailable(f"this ONNX Runtime lacks {provider}. It has {', '.join(usable)}{advice}")


def add(options: onnxruntime.SessionOptions, name: str, given: Mapping[str, Any], index: int | None) -> None:
    """Append a provider that comes from a plug-in library, or that is used together with one."""
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]
    if (index or 0) >= len(devices):
        raise DeviceUnavailable(f"{name} offers {len(devices)} devices, so there is no device.index={index or 0}")
    options.add_provider_for_devices([devices[index or 0]], dict(given))


def precisions(providers: Sequence[str]) -> list[Arithmetic]:
    """What `device.precision` may say. Only the user knows what a provider other than these two is set up for."""
    if set(providers) <= {CPU, CUDA}:
        return ["fp32", "tf32"] if CUDA in providers else ["fp32"]
    default = _coarsest(NARROW_BY_DEFAULT.get(name, "fp32") for name in providers)
    return [default, *(each for each in FINEST_FIRST if each != default)]


def configured(name: str, precision: str, given: Mapping[str, Any]) -> dict[str, str]:
    """A provider's options: those that set the precision, and the user's."""
    options = {"use_tf32": False} if name == CUDA else {}  # which is on by default
    if switch := SWITCHES.get(name, {}).get(precision):
        options[switch] = True
    on, off = ("true", "false") if name == TENSORRT else ("1", "0")  # it refuses numbers
    merged = options | dict(flattened(given))
    return {key: (on if value else off) if isinstance(value, bool) else str(value) for key, value in merged.items()}


def arithmetic(precision: str, providers: Mapping[str, Mapping[str, str]]) -> Arithmetic:
    """The precision, unless one of the providers' options turns a coarser one on."""
    switched_on = [
        narrow
        for name, options in providers.items()
        for narrow, switch in SWITCHES.get(name, {}).items()
        if options.get(switch, "").lower() in ("1", "true")
    ]
    return _coarsest([precision, *switched_on])


def _coarsest(names: Iterable[str]) -> Arithmetic:
    return FINEST_FIRST[max(map(FINEST_FIRST.index, names))]  # type: ignore[arg-type]


def torch_device(provider: str, index: int | None) -> torch.device | None:
    """The one that is the same hardware."""
    if provider in ("CUDAExecutionProvider", "TensorrtExecutionProvider") and torch.cuda.is_available():
        return torch.device("cuda", index or 0)
    return torch.device("cpu") if provider == CPU else None
