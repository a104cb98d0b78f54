"""A batch of another shape, made from a sample without our knowing what its tensors stand for."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from runner.checks.other_inputs import other_values
from runner.errors import InvalidInput
from runner.host.marks import marked_like
from runner.protocol.shapes import Resize
from runner.step import Tensors, signature
from runner.workload.fitting import require_batch_fits

AXES = {"batch": 0, "length": 1}
IMAGE_AXES = 4


def resized(sample: Tensors, resize: Resize) -> Tensors:
    """The first tensor that has the dimension gives its length. Each tensor with that length there is resized."""
    if resize.dimension == "size":
        axes = slice(-2, None)
        having = {key: x for key, x in sample.items() if x.ndim >= IMAGE_AXES and x.is_floating_point()}
    else:
        axes = slice(AXES[resize.dimension], AXES[resize.dimension] + 1)
        having = {key: x for key, x in sample.items() if x.ndim >= axes.stop}
    if not (having := {key: x for key, x in having.items() if x.numel()}):
        raise InvalidInput(f"no input has a {resize.dimension}: {signature(sample)}")
    lengths = next(iter(having.values())).shape[axes]
    having = {key: x for key, x in having.items() if x.shape[axes] == lengths}
    require_batch_fits(having, torch.Size(resize.lengths).numel() // lengths.numel())

    def change(x: Tensor) -> Tensor:
        return _scaled(x, resize.lengths) if resize.dimension == "size" else _along(x, axes.start, *resize.lengths)

    return {**sample, **{key: marked_like(_laid_out_like(change(x), x), x) for key, x in having.items()}}


def _along(x: Tensor, axis: int, length: int) -> Tensor:
    """It is continued with other values, since equal rows would hide a fault in indexing them."""
    while x.shape[axis] < length:
        x = torch.cat([x, next(iter(other_values(x)), x)], axis)
    return x.narrow(axis, 0, length)


def _scaled(x: Tensor, size: tuple[int, ...]) -> Tensor:
    planes = x.flatten(0, -3)[None].double()
    return functional.interpolate(planes, size, mode="bilinear").reshape(*x.shape[:-2], *size).to(x.dtype)


def _laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """A dense copy. Images keep their channels last."""
    is_last = like.ndim == IMAGE_AXES and like.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_last and not like.is_contiguous() else torch.contiguous_format
    return x.clone(memory_format=layout)
