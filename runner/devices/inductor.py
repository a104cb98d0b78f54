"""The preset `inductor` of the torch device."""

from __future__ import annotations

import torch

from runner.devices.pytorch import Torch
from runner.errors import InvalidInput
from runner.protocol.job import DeviceSettings


class Inductor(Torch):
    def __init__(self, settings: DeviceSettings, backend: str | None = None) -> None:
        if backend not in (None, "cpu", "cuda"):
            raise InvalidInput(f"device.backend={backend} is neither cpu nor cuda; device=torch takes other types")
        super().__init__(
            settings, type=backend or ("cuda" if torch.cuda.is_available() else "cpu"), compiler="inductor"
        )

    def details(self) -> dict[str, str]:
        return {**super().details(), "backend": self.place.type}
