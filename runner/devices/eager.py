"""The presets `cpu` and `cuda` of the torch device."""

from __future__ import annotations

from runner.devices.pytorch import Torch
from runner.errors import InvalidInput
from runner.protocol.job import DeviceSettings


class Eager(Torch):
    def __init__(self, settings: DeviceSettings, backend: str = "cpu") -> None:
        if backend not in ("cpu", "cuda"):
            raise InvalidInput(f"device.backend={backend} is neither cpu nor cuda")
        super().__init__(settings, type=backend)
