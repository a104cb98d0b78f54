"""Refusing a job before it compiles, if it needs a feature that the device lacks."""

from __future__ import annotations

from typing import Iterable

from runner.devices.base import Device, Feature
from runner.errors import InvalidInput
from runner.step import Step

# The key with which a user asks for each feature. Nobody asks for "randomness_switch": checks work without it.
ASKED_BY: dict[Feature, str] = {
    "adamw": "optimizer=adamw",
    "warmup": "optimizer.warmup",
    "max_grad_norm": "optimizer.max_grad_norm",
    "accumulation": "mode.global_batch_size",
    "replicas": "mode.replicas",
    "parallel": "mode.parallel",
    "device_iterations": "mode.device_iterations",
    "resume": "mode.resume",
    "recompute": "model.recompute",
    "fp8": "model.fp8",
    "executables": "executables (mode=compile, mode.save_executable, executable)",
    "file": "device.file",
    "profile": "profile",
    "threads": "device.threads",
}


def needed_by(step: Step) -> list[Feature]:
    optimizer = step.optimizer
    needs: dict[Feature, object] = {
        "adamw": optimizer and optimizer.name == "adamw",
        "warmup": optimizer and optimizer.warmup is not None,
        "max_grad_norm": optimizer and optimizer.max_grad_norm,
        "accumulation": step.micro_batches > step.replicas,
        "replicas": step.replicas > 1,
        "device_iterations": step.device_iterations > 1,
    }
    return [feature for feature, needed in needs.items() if needed]


def require(device: Device, name: str, features: Iterable[Feature] = ()) -> None:
    """Raise unless the device has these features, and those that its own settings need."""
    settings: dict[Feature, object] = {"profile": device.settings.profile, "threads": device.settings.threads}
    wanted = [*features, *(feature for feature, value in settings.items() if value)]
    if lacking := [ASKED_BY[feature] for feature in wanted if feature not in device.features]:
        raise InvalidInput(f"device={name} does not support {' or '.join(lacking)} here")
