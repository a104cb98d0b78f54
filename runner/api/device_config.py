"""A device from its name, for the Python API, which must leave the caller's Hydra alone."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

import runner
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, suggest
from runner.host.imports import instantiate
from runner.protocol.job import DeviceSettings, Plugin

FOLDER = next(folder for root in runner.__path__ if (folder := Path(root, "conf", "device")).is_dir())
SETTINGS = ("index", "precision", "options", "exporter", "threads")
NOT_FOR_THE_CLASS = ("_types_", "python", "activate", "env", "stand_in", "allow_fallback", "exclusive", "warm")


def device_named(name: str, keys: Mapping[str, Any], *, profile: bool = False) -> tuple[Plugin, Device]:
    if name not in (names := [file.stem for file in FOLDER.glob("*.yaml")]):
        raise InvalidInput(f"there is no device {name!r}. {suggest(str(name), names)}")
    own = {key: value for key, value in _read(name).items() if key not in NOT_FOR_THE_CLASS}
    target = own.pop("_target_")
    for key in keys.keys() - {*own, *SETTINGS}:
        raise InvalidInput(f"the device {name} has no key {key!r}. {suggest(key, [*own, *SETTINGS])}")
    own.update(keys)
    settings = DeviceSettings(**{key: own.pop(key) for key in SETTINGS if key in own}, profile=profile)
    if settings.exporter not in ("fx2onnx", "legacy"):
        raise InvalidInput(f"there is no exporter {settings.exporter!r}; there are fx2onnx and legacy")
    plugin = Plugin(name, target, own)
    return plugin, instantiate(plugin, Device, settings, missing_package=DeviceUnavailable)


def _read(name: str) -> dict[str, Any]:
    own = yaml.safe_load((FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))
    bases = [_read(base) for base in own.pop("defaults", []) if base != "_self_"]
    return {key: value for keys in (*bases, own) for key, value in keys.items()}
