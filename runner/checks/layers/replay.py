"""The step again on the host, where each tap takes on the device's value and gradient.

So each tensor that is recorded here has gone through one module's own code since it was the device's. Errors do not
add up from layer to layer, and a ReLU cannot flip.
"""

from __future__ import annotations

from typing import Any, Callable, ContextManager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from runner.checks.choices import Choice
from runner.checks.layers.hooks import CHOICE, BoundaryHooks, Place
from runner.checks.layers.program import Tapped
from runner.checks.measuring import measure
from runner.checks.reference import on_the_host
from runner.step import Step, assign, snapshot


class Replay(BoundaryHooks):
    def __init__(self, step: Step, device: Tapped) -> None:
        """`step` must have no taps. The replay adds hooks to it, so pass a copy."""
        chosen = [key for key in device.values if isinstance(key, Place) and key.side == CHOICE]
        super().__init__(step.module, with_choices=bool(chosen))
        self.worth_of_choices: dict[Place | str, Tensor] = {}  # the host's scores of what the device chose
        self._step, self._device = step, device
        self._buffers = snapshot(dict(step.model.named_buffers()))
        self._found = Tapped({}, {})

    def run(self, arithmetic: ContextManager[Any]) -> Tapped:
        step, found = self._step, self._found
        assign(step.weights(), self._buffers)
        with torch.set_grad_enabled(step.training), on_the_host(step.module, arithmetic):
            outputs = step.module(**snapshot(step.sample))
            if step.training:
                outputs["loss"].backward()
        found.values.update(snapshot(dict(step.model.named_buffers())))
        found.gradients.update({name: p.grad for name, p in step.trainable().items() if p.grad is not None})
        step.module.zero_grad(set_to_none=True)
        self._found = Tapped({}, {})
        return found

    def cross(self, place: Place, x: Tensor) -> Tensor:
        if not self.running:
            return self._recomputed(place, x)
        value, gradient = self._device.values.get(place), self._device.gradients.get(place)
        if value is not None:
            self._found.values[place] = x.detach().clone()

        def replace_gradient(computed: Tensor) -> Tensor:
            self._found.gradients[place] = computed
            return computed if gradient is None else gradient.to(computed.dtype)

        if value is None and gradient is None:
            return x
        return _Replaced.apply(x, x.detach() if value is None else value, replace_gradient)

    def choose(self, place: Place, choice: Choice) -> Tensor:
        if place not in self._device.values:
            return choice.indices
        indices = self._device.values[place].round().long()
        with _disable_current_modes():  # the comparison itself is not rounded
            self._found.values[place], self.worth_of_choices[place] = (
                choice.worth(choice.indices),
                choice.worth(indices),
            )
            return choice.indices if self.worth_of_choices[place].isnan().any() else indices

    def _recomputed(self, place: Place, x: Tensor) -> Tensor:
        """A checkpoint calls modules again in the backward pass. The value tells which of a module's calls this is."""
        values = [
            value
            for key, value in self._device.values.items()
            if isinstance(key, Place) and key._replace(call=place.call) == place and value.shape == x.shape
        ]
        if not values:
            return x
        return _Replaced.apply(x, min(values, key=lambda value: measure(value, x).distance), lambda gradient: gradient)


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, replace_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.replace_gradient = replace_gradient
        return torch.empty_like(x).copy_(value)  # with the strides that the model's views expect

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.replace_gradient(gradients[0]), None, None
