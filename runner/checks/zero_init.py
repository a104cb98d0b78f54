"""Weights with which every part of an untrained model affects its outputs.

Initialisers set many scales to zero or nearly, which hides whole branches, and BatchNorm's initial statistics let
activations fade until the outputs no longer depend on the input. A wrong device would pass on such a model.
"""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from runner.reference import Reference
from runner.step import Step, Tensors, assign

NEAR_ZERO = 0.01
REPLACEMENT_SIZE = 0.1


def zero_init_replacements(step: Step, size: float = REPLACEMENT_SIZE) -> Tensors:
    """Seeded values for each parameter that is one tiny number throughout."""
    generator = np.random.RandomState(step.seed)
    replacements = {}
    for name, parameter in step.model.named_parameters():
        if not parameter.is_floating_point() or parameter.element_size() == 1:  # codes
            continue
        values = parameter.detach().flatten()
        if not (len(values) and abs(values[0]) < NEAR_ZERO and values.equal(values[0].expand(len(values)))):
            continue
        if sum(length > 1 for length in parameter.shape) > 1:
            drawn = generator.normal(0, min(size, parameter[0].numel() ** -0.5), len(values))
        else:
            middle = REPLACEMENT_SIZE if name.endswith("bias") else size  # a large bias would drown the signal
            drawn = generator.uniform(middle / 2, middle * 2, len(values))
        replacements[name] = torch.tensor(drawn, dtype=parameter.dtype).reshape(parameter.shape)
    return replacements


def varied_constants(step: Step) -> Tensors:
    """Seeded values for each parameter that is one larger number throughout, as a new norm's weight is."""
    generator, replacements = torch.Generator().manual_seed(step.seed), {}
    for name, parameter in step.model.named_parameters():
        if parameter.is_floating_point() and parameter.numel() > 1 and parameter.element_size() > 1:
            first = parameter.detach().flatten()[0]
            if abs(first) >= NEAR_ZERO and (parameter == first).all():
                replacements[name] = (0.5 + torch.rand(parameter.shape, generator=generator)).to(first) * first
    return replacements


def randomize_zero_init(step: Step) -> None:
    """Give random values to parameters that start at zero, and the sample's statistics to BatchNorm layers."""
    assign(step.weights(), zero_init_replacements(step))
    reference = Reference(step)  # on the host, so that the weights are the same wherever the checks run
    calibrated = reference.copy()
    if norms := [each for each in calibrated.module.modules() if isinstance(each, _BatchNorm)]:
        for module in norms:
            module.register_forward_pre_hook(_calibrate)
        reference.call(calibrated, mode=torch.no_grad())
        assign(step.weights(), calibrated.buffers())


def _calibrate(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    # One variance for all channels: a small sample leaves some channels with none, and they would amplify rounding.
    if isinstance(module.running_var, torch.Tensor):
        module.running_var.fill_(inputs[0].square().mean().clamp(min=module.eps))  # type: ignore[arg-type]
