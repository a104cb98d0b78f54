"""Giving the device another module than the reference: one that a user's function has made, or one that is ready."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from contextlib import suppress
from typing import Any, Callable, Collection, Mapping

import torch
from torch import nn

from runner.checks.replacement import may_be_fused
from runner.devices.base import Device
from runner.devices.deterministic import without_randomness
from runner.devices.pytorch.places import AUTOCAST, HOST, move
from runner.errors import DeviceUnavailable, InvalidInput, WrongReplacement, raising
from runner.host.copying import with_compiling_in_place
from runner.host.imports import resolve
from runner.host.patches import Patches, Recorder
from runner.host.seeding import seeded
from runner.reference import Reference
from runner.reference.footprint import footprint
from runner.reference.weight_map import WeightMap, weights_of
from runner.reference.whole_update import with_groups_of
from runner.step import Step, Tensors, assign
from runner.workload.base import Original, Workload

_AT_IMPORT: dict[str, Patches] = {}  # by module


def transformed(work: Workload, function: str | Callable[..., Any], arguments: Mapping[str, Any]) -> Workload:
    """`function`, or the one of that dotted path, changes a copy of the model or returns another."""
    original = work.task.for_transform(work.step)
    step, before = original.shared(), _footprint(original, work.place)
    importlib.import_module("torch._dynamo")  # which patches torch, for both sides
    transform, at_import = _imported(function) if isinstance(function, str) else (function, Patches())
    with Recorder(map(type, step.module.modules())) as recorder, seeded(step.seed):
        at_import.repeat()
        with raising(InvalidInput, "the transform fails"):
            returned = transform(step.model, **arguments)
    if not (returned is None or isinstance(returned, nn.Module)):
        raise InvalidInput(f"the transform must return a module or None, but returns a {type(returned).__name__}")
    if _footprint(original, work.place) != before:
        raise WrongReplacement(
            "the transform changes what the original computes too, in a way that cannot be undone. "
            "It may change its own model, and replace names in modules, classes and dicts"
        )
    step = around(step, step.model if returned is None else returned)
    step = dataclasses.replace(step, patches=recorder.patches)
    weights = WeightMap(original.model, step.model, training=step.training)
    weights.require_same_values(original.model, step.model)
    return _with_sides(work, step, original, weights)


def _imported(path: str) -> tuple[Callable[..., Any], Patches]:
    """With the patches that its module makes as it is imported, which happens only once in a process."""
    module = path.replace(":", ".").rpartition(".")[0]
    if module not in sys.modules:
        with Recorder() as recorder:
            resolve(path, DeviceUnavailable)
        _AT_IMPORT[module] = recorder.patches
    return resolve(path, DeviceUnavailable), _AT_IMPORT.get(module, Patches())


def with_replacement(work: Workload, network: nn.Module) -> Workload:
    """The workload's own model becomes the original, and gets the weights of `network`."""
    original, step = work.step, around(work.step.shared(), network)
    weights = WeightMap(original.model, step.model, training=step.training)
    assign(original.weights(), weights.original_weights(step.weights()))
    return _with_sides(work, step, original, weights)


def tried_on(work: Workload, device: Device) -> Workload:
    """Runs the replacement for the first time, in eager PyTorch and in a place where its kernels can run."""
    if not (original := work.original):
        return work
    with Recorder() as recorder:  # a library may patch in its first call
        autocast = _autocast_needed(work.step, device)
    work = dataclasses.replace(work, step=dataclasses.replace(work.step, patches=work.step.patches + recorder.patches))
    replacement = Reference(work.step, device.eager_place, autocast)
    outputs = replacement.traits.outputs
    left_out = [key for key in work.reference.traits.outputs if key not in outputs and may_be_fused(key)]
    if left_out and "loss" in outputs and (work.step.training or not work.classes):
        followed = original.followed.shared()
        followed.module.register_forward_hook(functools.partial(_without, left_out, work.step.training))
        original = dataclasses.replace(original, followed=followed, left_out=left_out)
    return dataclasses.replace(work, original=original, replacement=replacement)


def _with_sides(work: Workload, step: Step, original: Step, weights: WeightMap) -> Workload:
    followed = original.shared()
    weights.install(followed.model, step.model)
    return dataclasses.replace(
        work, step=step, original=Original(original, with_groups_of(followed, step.model), weights)
    )


def around(step: Step, network: nn.Module) -> Step:
    """`step` is a copy, and gets `network` as its model. A job's step lies on the host."""
    network = with_compiling_in_place(network)
    if any(not x.is_cpu for x in weights_of(network).values()):
        move(network, HOST)
    if not step.root:
        network.register_forward_hook(_without_none)
        return dataclasses.replace(step, module=network)
    parent, _, name = step.root.rpartition(".")
    setattr(step.module.get_submodule(parent), name, network)
    return step


def _footprint(step: Step, place: torch.device) -> str:
    with seeded(step.seed):
        return footprint(Reference(without_randomness(step), place).for_modes)


def _autocast_needed(step: Step, device: Device) -> torch.dtype | None:
    """A kernel may take only 16 bits."""

    def call(autocast: torch.dtype | None) -> None:
        replacement = Reference(step, device.eager_place, autocast)
        with seeded(step.seed):
            replacement.validate(replacement.copy())

    with suppress(InvalidInput):
        call(None)
        return None
    try:
        call(autocast := AUTOCAST.get(device.arithmetic))
    except InvalidInput as error:
        raise WrongReplacement(f"with the replacement, {error}") from error
    return autocast


def _without_none(module: nn.Module, arguments: Any, outputs: Any) -> Any:
    return {key: x for key, x in outputs.items() if x is not None} if type(outputs) is dict else outputs


def _without(keys: Collection[str], training: bool, module: nn.Module, arguments: Any, outputs: Tensors) -> Tensors:
    """An evaluation after training still needs them."""
    return {key: x for key, x in outputs.items() if key not in keys or module.training != training}
