"""Finds a weight or an input among a graph's constants. Such a graph is right only until that tensor changes."""

import dataclasses

import torch
from torch import Tensor

from runner.step import Step

ADVICE = "Read it from its module's attribute in each call, and not from a list, a view or a copy that is kept"


def frozen_tensor(step: Step, constant: Tensor) -> str | None:
    """The name of the weight or input that `constant` is, is a view of, or is a copy of."""
    for name, tensor in {**step.weights(), **step.sample}.items():
        if tensor.numel() and tensor.untyped_storage().data_ptr() == constant.untyped_storage().data_ptr():
            return name
    # What was a view of a parameter in the user's module is a copy of it in the step's.
    for name, parameter in step.model.named_parameters():
        if _is_copy(constant, parameter):
            return name
    return None


def _is_copy(constant: Tensor, parameter: Tensor) -> bool:
    """Zeros and ones are too common to show that, unless the constant itself is meant to be trained."""
    if (constant.shape, constant.dtype) != (parameter.shape, parameter.dtype) or not constant.equal(parameter):
        return False
    return constant.requires_grad or parameter.unique().numel() > 2


def with_other_values(step: Step) -> Step:
    """A trace of it must have the same constants. Floats move a little and integers change rows, so all stay valid."""
    other = step.copy()
    with torch.no_grad():
        for weight in other.weights().values():
            if weight.is_floating_point() and weight.is_contiguous():
                weight.copy_(_moved(weight))
    return dataclasses.replace(other, sample={key: _moved(x) for key, x in step.sample.items()})


def _moved(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return x * 0.99 + 0.005
    return x.roll(1, 0) if x.ndim else x
