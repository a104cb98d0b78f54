"""Tensors that may be DTensors. Every rank must call these functions alike, since they may communicate."""

from __future__ import annotations

import importlib
from typing import Any, Iterable

import torch
from torch import Tensor


def is_distributed(x: Any) -> bool:
    return hasattr(x, "full_tensor")  # DDP works with a torch that has no such class


def whole(x: Any) -> Tensor:
    return x.full_tensor() if is_distributed(x) else x


def local(x: Any) -> Tensor:
    return x.to_local() if is_distributed(x) else x


def laid_out_as(target: Any, value: Tensor) -> Tensor:
    """`value` is whole, and the same on every rank."""
    value = value.to(target.device, target.dtype)
    if not is_distributed(target):
        return value
    distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
    return distribute(value, target.device_mesh, target.placements, src_data_rank=None)


def parts_of(target: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """What this rank holds of `target`, and the same part of `value`, which is whole."""
    return (local(target), local(laid_out_as(target, value))) if is_distributed(target) else (target, value)


def is_partial(x: Any) -> bool:
    """Whether each rank holds one term of a sum."""
    return is_distributed(x) and any(each.is_partial() for each in x.placements)


def following(target: Any, value: Tensor) -> Tensor:
    """As `laid_out_as`, and `value` gets the whole gradient."""
    if not is_distributed(target):
        return value
    mesh = target.device_mesh
    return type(target).from_local(value, mesh, run_check=False).redistribute(mesh, target.placements)


def clip(parameters: Iterable[Any], limit: float) -> Tensor:
    """torch's `clip_grad_norm_`, which itself takes only parameters of one mesh. Returns the norm."""
    groups: dict[Any, list[Any]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    if len(groups) < 2:
        return whole(torch.nn.utils.clip_grad_norm_(next(iter(groups.values()), []), limit))
    norms = [whole(torch.nn.utils.get_total_norm([p.grad for p in group])) for group in groups.values()]
    norm = torch.stack(norms).norm()
    for group in groups.values():
        torch.nn.utils.clip_grads_with_norm_(group, limit, norm)
    return norm
