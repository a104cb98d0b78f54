"""What a check looks at after a whole step."""

from __future__ import annotations

import functools
from typing import Iterable

import torch

from runner.checks.judging import Observed, Resolution, Subject
from runner.step import GRADIENT_NORM, State, Step, Tensors, slot_name


class StepView:
    """Each tensor's change since `before`, and the optimizer's state. `expected` is where the step should lead."""

    def __init__(self, step: Step, before: State, expected: State) -> None:
        self._step, self._before = step, before
        self._emphasis = _emphasis(step, expected)
        self.resolutions = {
            self._subject(name): Resolution.of(tensor * self._emphasis[name] if name in self._emphasis else tensor)
            for name, tensor in expected.weights.items()
        }

    def observe(self, outputs: Tensors, state: State) -> Observed:
        observed: Observed = {}
        for key, tensor in outputs.items():
            observed[Subject("slot" if key == GRADIENT_NORM else "output", key)] = tensor.detach
        for name, tensor in state.weights.items():
            observed[self._subject(name)] = functools.partial(self._change, name, tensor)
        for name, tensor in state.slots.items():
            # The root of Adam's second moment, so that its error is on the gradient's scale.
            observed[Subject("slot", name)] = tensor.sqrt if name.endswith("_sq") else tensor.clone
        return observed

    def _change(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        plain = _number(tensor) - _number(self._before.weights[name])
        return plain * self._emphasis[name] if name in self._emphasis else plain

    def _subject(self, name: str) -> Subject:
        owner, _, attribute = name.rpartition(".")
        is_parameter = isinstance(getattr(self._step.model.get_submodule(owner), attribute), torch.nn.Parameter)
        return Subject("change" if is_parameter else "buffer", name)


def with_missing(outputs: Tensors, required: Iterable[str]) -> Tensors:
    """Each missing output becomes a tensor of a shape that matches none, so that it fails."""
    return {**{key: torch.empty(0, 0, 0, 0, 0, 0) for key in required}, **outputs}


def _emphasis(step: Step, state: State) -> Tensors:
    """Adam moves a weight as far for a gradient that is only noise, so each change counts by its gradient's size."""
    second_moments = {name: state.slots.get(slot_name(name, "exp_avg_sq")) for name in step.trainable()}
    return {name: moment.sqrt() for name, moment in second_moments.items() if moment is not None and moment.any()}


def _number(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.long()
