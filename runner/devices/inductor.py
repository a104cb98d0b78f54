"""The preset `inductor` of the torch device."""

from __future__ import annotations

import torch

from runner.devices.pytorch import Torch
from runner.errors import InvalidInput
from runner.protocol.job import DeviceSettings


class Inductor(Torch):
    def __init__(
        self, settings: DeviceSettings, backend: str | None = None, dynamic: bool | None = None, mode: str | None = None
    ) -> None:
        if backend not in (None, "cpu", "cuda"):
            raise InvalidInput(f"device.backend={backend} is neither cpu nor cuda; device=torch takes other types")
        backend = backend or ("cuda" if torch.cuda.is_available() else "cpu")
        super().__init__(settings, type=backend, compiler="inductor", dynamic=dynamic, mode=mode)

    def details(self) -> dict[str, str]:
        return {**super().details(), "backend": self.place.type}
