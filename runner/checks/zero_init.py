"""Weights with which every part of an untrained model affects its outputs.

Initialisers set many scales to zero or nearly, which hides whole branches, and BatchNorm's initial statistics let
activations fade until the outputs no longer depend on the input. A wrong device would pass on such a model.
"""

from __future__ import annotations

import numpy as np
import torch

from runner.step import Step, Tensors, assign, snapshot

NEAR_ZERO = 0.01
REPLACEMENT_SIZE = 0.1


def zero_init_replacements(step: Step) -> Tensors:
    """Seeded values for each parameter that is one tiny number throughout."""
    generator = np.random.RandomState(step.seed)
    replacements = {}
    for name, parameter in step.model.named_parameters():
        values = parameter.detach().flatten()
        if not (len(values) and abs(values[0]) < NEAR_ZERO and (values == values[0]).all()):
            continue
        if sum(length > 1 for length in parameter.shape) > 1:
            drawn = generator.normal(0, min(REPLACEMENT_SIZE, parameter[0].numel() ** -0.5), len(values))
        else:
            drawn = generator.uniform(REPLACEMENT_SIZE / 2, REPLACEMENT_SIZE * 2, len(values))
        replacements[name] = torch.tensor(drawn, dtype=parameter.dtype).reshape(parameter.shape)
    return replacements


def randomize_zero_init(step: Step) -> None:
    """Give random values to parameters that start at zero, and the sample's statistics to BatchNorm layers."""
    assign(step.weights(), zero_init_replacements(step))
    calibrated = step.copy()
    for module in calibrated.module.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(_calibrate)
    with torch.no_grad():
        calibrated.module(**snapshot(step.sample))
    assign(step.weights(), snapshot(dict(calibrated.model.named_buffers())))


def _calibrate(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    # One variance for all channels: a small sample leaves some channels with none, and they would amplify rounding.
    if isinstance(module.running_var, torch.Tensor):
        module.running_var.fill_(inputs[0].square().mean().clamp(min=module.eps))  # type: ignore[arg-type]
