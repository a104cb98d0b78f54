"""Refusing a job before it compiles, if it needs a feature that the device lacks."""

from __future__ import annotations

from typing import Iterable

import torch

from runner.devices.base import Device, Feature
from runner.errors import InvalidInput
from runner.step import Step

# The key with which a user asks for each feature. Nobody asks for "randomness_switch": checks work without it.
ASKED_BY: dict[Feature, str] = {
    "adamw": "optimizer=adamw",
    "custom_optimizer": "optimizer=custom",
    "compile_update": "device.compile_update",
    "warmup": "optimizer.warmup or optimizer.schedule",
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
OF_THE_UPDATE: set[Feature] = {"adamw", "custom_optimizer", "warmup", "max_grad_norm", "accumulation"}


def needed_by(step: Step) -> list[Feature]:
    optimizer = step.optimizer
    needs: dict[Feature, object] = {
        "adamw": optimizer and optimizer.name == "adamw",
        "custom_optimizer": optimizer and optimizer.is_custom,
        "warmup": optimizer and optimizer.is_scheduled,
        "max_grad_norm": optimizer and optimizer.max_grad_norm,
        "accumulation": step.micro_batches > step.replicas,
        "replicas": step.replicas > 1,
        "device_iterations": step.device_iterations > 1,
    }
    return [feature for feature, needed in needs.items() if needed]


def updates_on_host(device: Device, step: Step) -> bool:
    """Whether the device lacks a part of the step's update, and can leave the update to the host."""
    if not (step.training and device.host_can_update and step.replicas == step.device_iterations == 1):
        return False
    in_float16 = device.arithmetic == "fp16" or any(p.dtype == torch.float16 for p in step.trainable().values())
    if in_float16 and "gradients" not in device.features:  # a float16 weight's change does not show its gradient
        return False
    return bool(OF_THE_UPDATE.intersection(needed_by(step)) - device.features)


def require_for(step: Step, device: Device, name: str, more: Iterable[Feature] = ()) -> None:
    """As `require`, for the features that the step needs, and `more`."""
    wanted = [*needed_by(step), *more]
    if step.training and device.settings.compile_update:
        wanted.append("compile_update")
    if updates_on_host(device, step):
        if "executables" in wanted:
            raise InvalidInput(f"device={name} leaves this update to the host, so an executable cannot hold the step")
        wanted = [feature for feature in wanted if feature not in {*OF_THE_UPDATE, "resume"}]
    require(device, name, wanted)


def require(device: Device, name: str, features: Iterable[Feature] = ()) -> None:
    """Raise unless the device has these features, and those that its own settings need."""
    settings: dict[Feature, object] = {"profile": device.settings.profile, "threads": device.settings.threads}
    wanted = [*features, *(feature for feature, value in settings.items() if value)]
    if lacking := [ASKED_BY[feature] for feature in wanted if feature not in device.features]:
        raise InvalidInput(f"device={name} does not support {' or '.join(lacking)} here")
