"""The parts of torchao that choose scales and codes."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from runner.errors import DeviceUnavailable, raising
from runner.host import gc_tuning


def import_torchao(part: str) -> Any:
    message, advice = f"model.quantize needs torchao, which {sys.executable} cannot import", "pip install torchao"
    with raising(DeviceUnavailable, message, advice=f"Install it: {advice}"), gc_tuning.uncollected():
        return importlib.import_module(f"torchao.{part}")


def by_channel(weight: Tensor, bits: int, least_scale: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Symmetric codes, with a scale and a zero point for each output channel."""
    primitives, block = import_torchao("quantization.quant_primitives"), [1, *weight.shape[1:]]
    high, weight = 2 ** (bits - 1) - 1, weight.detach().float()
    scale, zero_point = primitives.choose_qparams_affine(
        weight, primitives.MappingType.SYMMETRIC, block, torch.int8, -high, high, zero_point_dtype=torch.int8
    )
    scale = scale if least_scale is None else torch.maximum(scale, least_scale.reshape_as(scale))
    codes = primitives.quantize_affine(weight, block, scale, zero_point, torch.int8, -high, high)
    shape = [-1, *[1] * (weight.ndim - 1)]
    return codes, scale.reshape(shape), zero_point.reshape(shape)


def as_sum_codes(bias: Tensor, scale: Tensor) -> Tensor:
    primitives = import_torchao("quantization.quant_primitives")
    zero_point = torch.zeros_like(scale, dtype=torch.int32)
    return primitives.quantize_affine(bias.detach().float(), [1], scale, zero_point, torch.int32)


def new_observer() -> Any:
    """Of an activation's range, for codes from 0 to 255."""
    return import_torchao("quantization.pt2e").MinMaxObserver(dtype=torch.uint8)
