"""A device by its name or its class, without Hydra."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor
from torch.utils._pytree import tree_leaves

import runner
from runner.checks.pair.sides import main_place
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, raising, suggest
from runner.host.imports import instantiate
from runner.protocol.job import DeviceSettings, Plugin
from runner.storage.files import read_text

FOLDER = next(folder for root in runner.__path__ if (folder := Path(root, "conf", "device")).is_dir())
SETTINGS = ("index", "precision", "options", "exporter", "threads", "compile_update")
NOT_FOR_THE_CLASS = (
    "_types_",
    "_libraries_",
    "python",
    "activate",
    "env",
    "stand_in",
    "allow_fallback",
    "exclusive",
    "warm",
    "file",
)


def find_device(device: str | type[Device], keys: Mapping[str, Any], *, profile: bool = False) -> tuple[Plugin, Device]:
    """`keys` are those under `device.`, `exporter`, and `config_dir` for a folder of plug-ins."""
    own = dict(keys)
    config_dir = own.pop("config_dir", None)
    if isinstance(device, str):
        defaults = {key: x for key, x in device_config(device, config_dir).items() if key not in NOT_FOR_THE_CLASS}
        name, target = device, defaults.pop("_target_")
        if unknown := own.keys() - {*defaults, *SETTINGS}:
            key = min(unknown)
            raise InvalidInput(f"the device {name} has no key {key!r}. {suggest(key, [*defaults, *SETTINGS])}")
        own = defaults | own
    elif isinstance(device, type) and issubclass(device, Device):
        name, target = device.__name__, f"{device.__module__}.{device.__qualname__}"
    else:
        raise InvalidInput(f"device must be a name or a subclass of Device, not {device!r}")
    settings = DeviceSettings(**{key: own.pop(key) for key in SETTINGS if key in own}, profile=profile)
    if settings.exporter not in ("fx2onnx", "legacy"):
        raise InvalidInput(f"there is no exporter {settings.exporter!r}; there are fx2onnx and legacy")
    if settings.compile_update not in (True, False):
        raise InvalidInput("compile_update must be True or False")
    plugin = Plugin(name, target, own)
    if not isinstance(device, str):
        with raising(InvalidInput, f"these keys do not fit {name}", TypeError):
            return plugin, device(settings, **own)
    if config_dir and (folder := str(Path(config_dir).expanduser().absolute())) not in sys.path:
        sys.path.insert(0, folder)  # it stays, since the plug-in may import its neighbours later
    return plugin, instantiate(plugin, Device, settings, missing_package=DeviceUnavailable)


def eager_device(sample: Any, keys: Mapping[str, Any]) -> tuple[Plugin, Device]:
    """Eager PyTorch where the sample lies."""
    tensors = tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample)
    place = main_place({str(number): x for number, x in enumerate(tensors) if isinstance(x, Tensor)})
    return find_device("torch", {"type": place.type, "index": place.index, **keys})


def device_config(name: str, config_dir: str | Path | None = None) -> dict[str, Any]:
    folders = [FOLDER, *([Path(config_dir, "device").expanduser()] if config_dir else [])]
    files = {file.stem: file for folder in reversed(folders) for file in folder.glob("*.yaml")}
    if name not in files:
        raise InvalidInput(f"there is no device {name!r}. {suggest(str(name), files)}")
    with raising(InvalidInput, f"cannot read {files[name]}"):
        own = dict(yaml.safe_load(read_text(files[name])))
    bases = [device_config(base, config_dir) for base in own.pop("defaults", []) if base != "_self_"]
    return {key: value for keys in (*bases, own) for key, value in keys.items()}
