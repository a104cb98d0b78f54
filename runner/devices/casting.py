"""Casting tensors of a type that a device lacks to float32."""

from __future__ import annotations

import logging
from typing import Collection

import torch
from torch import nn

from runner.errors import listing
from runner.step import Tensors

log = logging.getLogger(__name__)


def widened(module: nn.Module, lacking: Collection[torch.dtype]) -> nn.Module:
    """In place."""
    if found := {x.dtype for x in (*module.parameters(), *module.buffers()) if x.dtype in lacking}:
        names = listing(str(dtype).rpartition(".")[2] for dtype in found)
        log.warning(
            f"The model's weights are cast from {names} to float32. device.precision sets this device's format."
        )
        module._apply(lambda x: x.float() if x.dtype in lacking else x)
    return module


def widened_batch(batch: Tensors, lacking: Collection[torch.dtype]) -> Tensors:
    return {key: x.float() if x.dtype in lacking else x for key, x in batch.items()}
