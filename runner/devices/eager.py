"""The presets `cpu` and `cuda` of the torch device."""

from __future__ import annotations

from runner.devices.pytorch import Torch
from runner.errors import InvalidInput
from runner.protocol.job import DeviceSettings


class Eager(Torch):
    features = Torch.features | {"replicas"}
    replica_class: str | None = "runner.devices.replicas.Replicated"

    def __init_subclass__(cls) -> None:
        """A subclass may compile in its own way, which the eager replicas would skip."""
        cls.replica_class, cls.features = None, cls.features - {"replicas"}

    def __init__(self, settings: DeviceSettings, backend: str = "cpu") -> None:
        if backend not in ("cpu", "cuda"):
            raise InvalidInput(f"device.backend={backend} is neither cpu nor cuda")
        super().__init__(settings, type=backend)
