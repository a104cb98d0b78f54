"""The first call of a model, in which it may size a buffer to suit its input."""

from __future__ import annotations

import torch

from runner.host.copying import undo_compile
from runner.reference import Reference
from runner.step import Step, Tensors


def first_call(step: Step, place: torch.device) -> Tensors:
    """Returns the outputs. `step` adopts the resized buffers, since a device's state is static."""
    undo_compile(step.module)
    reference, before = Reference(step, place), step.buffers()
    outputs = reference.validate(called := reference.copy())
    for name, buffer in called.buffers().items():
        owner, _, attribute = name.rpartition(".")
        is_resized = name not in before or before[name].shape != buffer.shape
        if is_resized and hasattr(step.model.get_submodule(owner), attribute):
            setattr(step.model.get_submodule(owner), attribute, buffer.cpu())
    return outputs
