"""A user's `quantize` function, which calls torchao and may then store something wrong for one layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.workload.quantizing import GROUP
from runner.workload.quantizing.library import import_torchao

# It is given the layer's quantized weight, its float weight, and the model.
Mistake = Callable[[Any, Tensor, Any], None]


def quantizer(recipe: str, mistake: Mistake | None = None, layer: str = "") -> Callable[[nn.Module], None]:
    def quantize(model: Any) -> None:
        torchao, floats = import_torchao("quantization"), {name: x.clone() for name, x in model.named_parameters()}
        configs = {
            "int8_weights": torchao.Int8WeightOnlyConfig(set_inductor_config=False),
            "int4_weights": torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(GROUP)),  # type: ignore[attr-defined]
            "fp8": torchao.Float8WeightOnlyConfig(set_inductor_config=False),
        }
        torchao.quantize_(model, configs[recipe])
        if mistake:
            mistake(model.get_submodule(layer).weight, floats[f"{layer}.weight"], model)

    return quantize


def scale(weight: Any, original: Tensor, model: Any) -> None:
    weight.scale.mul_(1.02)


def scale_of_query(weight: Any, original: Tensor, model: Any) -> None:
    weight.scale.copy_(model.query.weight.scale)


def zero_point(weight: Any, original: Tensor, model: Any) -> None:
    weight.zero_point.add_(1)


def axis(weight: Any, original: Tensor, model: Any) -> None:
    """The codes of a square weight are made with a scale for each column, but read with one for each row."""
    weight.scale.copy_(original.abs().amax(0).reshape(-1, 1) / 127)
    weight.qdata.copy_((original / weight.scale.T).round())


def rounded_down(weight: Any, original: Tensor, model: Any) -> None:
    weight.qdata.copy_((original / weight.scale).floor().clamp(-128, 127))


def rounded_to_zero(weight: Any, original: Tensor, model: Any) -> None:
    weight.qdata.copy_((original / weight.scale.repeat_interleave(GROUP, 1)).trunc().clamp(-8, 7))


def swapped_nibbles(weight: Any, original: Tensor, model: Any) -> None:
    weight.qdata.copy_(weight.qdata[:, torch.arange(original.shape[1]) ^ 1])
