"""Other values for a tensor of a batch, which its model is likely to accept without our knowing what it stands for."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from runner.measuring import is_finite

KEPT_SHARE = 0.25  # of each element, in a mixture with others


def other_values(x: Tensor) -> list[Tensor]:
    """The most different first. Each has the shape and the type of `x`."""
    return [each for each in _candidates(x) if not each.equal(x)] if x.numel() else []


def _candidates(x: Tensor) -> Iterator[Tensor]:
    varying = [axis for axis in range(x.ndim) if not x.equal(x.roll(1, axis))]
    if not varying:
        yield _with_another_tail(x)
        return
    if _is_continuous(x):
        yield _mixed(x, varying)
    elif not _is_mask(x):  # indices and labels keep their range, and those that were distinct stay so
        yield x.roll([-1] * len(varying), varying)
    # Whole rows stay as they are. Otherwise a mask could hide all keys from a query, which has no defined result.
    yield x.roll(-1, varying[0])


def _mixed(x: Tensor, axes: list[int]) -> Tensor:
    """A weighted mean keeps the range, and probabilities still add up to one."""
    mixed = KEPT_SHARE * x + (1 - KEPT_SHARE) * x.roll([x.shape[axis] // 2 for axis in axes], axes)
    is_sorted = not x.is_complex() and bool((x.diff() >= 0).all())  # such as the edges of bins
    return mixed.sort().values if is_sorted else mixed


def _with_another_tail(x: Tensor) -> Tensor:
    """For one value throughout. If that is a mask which hides nothing, it then hides the last quarter."""
    value, other = x.flatten()[0].item(), x.clone(memory_format=torch.contiguous_format)
    tail = other
    if axes := [axis for axis, length in enumerate(x.shape) if length > 1]:
        tail = other.movedim(axes[-1], 0)[-max(x.shape[axes[-1]] // 4, 1) :]
    if not value:
        tail.fill_(1)
    elif (x.is_floating_point() or x.is_complex()) and not (axes and value == 1):
        tail.fill_(value / 2)
    else:
        tail.fill_(value - 1)
    return other


def _is_continuous(x: Tensor) -> bool:
    return x.is_complex() or (x.is_floating_point() and is_finite(x) and bool(x.frac().any()))


def _is_mask(x: Tensor) -> bool:
    return bool(((x == x.min()) | (x == x.max())).all())
