"""The step again on the host, where each tap takes on the device's value and gradient.

So each tensor that is recorded here has gone through one module's own code since it was the device's. Errors do not
add up from layer to layer, and a ReLU cannot flip.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable, ContextManager, Hashable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from runner.checks.choices import Choice
from runner.checks.layers.hooks import CHOICE, BoundaryHooks, Place
from runner.checks.layers.program import Tapped
from runner.checks.measuring import measure
from runner.checks.reference import on_the_host
from runner.step import Step, assign, snapshot

SAMPLED = 1024  # elements


class Replay(BoundaryHooks):
    def __init__(self, step: Step, device: Tapped) -> None:
        """`step` must have no taps. The replay adds hooks to it, so pass a copy."""
        chosen = [key for key in device.values if isinstance(key, Place) and key.side == CHOICE]
        super().__init__(step.module, with_choices=bool(chosen))
        self.worth_of_choices: dict[Place | str, Tensor] = {}  # the host's scores of what the device chose
        self._step, self._device = step, device
        self._replacements = _Replacements()
        self._buffers = snapshot(dict(step.model.named_buffers()))
        self._found = Tapped({}, {})

    def run(self, arithmetic: ContextManager[Any]) -> Tapped:
        step, found = self._step, self._found
        assign(step.weights(), self._buffers)
        self._replacements = _Replacements()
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
        site = place._replace(call=0)
        if not self.running:
            earlier = self._replacements.find(site, x)
            return x if earlier is None else _Replaced.apply(x, earlier, lambda gradient: gradient)
        value, gradient = self._device.values.get(place), self._device.gradients.get(place)
        self._replacements.note(site, x, value)
        if value is not None:
            self._found.values[place] = x.detach().clone()

        def replace_gradient(computed: Tensor) -> Tensor:
            self._found.gradients[place] = computed
            return computed if gradient is None else gradient.to(computed.dtype)

        if value is None and gradient is None:
            return x
        return _Replaced.apply(x, x.detach() if value is None else value, replace_gradient)

    def choose(self, place: Place, choice: Choice) -> Tensor:
        indices = self._devices_choice(place, choice)
        self._replacements.note(CHOICE, choice.scores, None if indices is choice.indices else indices)
        return indices

    def choose_again(self, choice: Choice) -> Tensor:
        indices = self._replacements.find(CHOICE, choice.scores)
        return choice.indices if indices is None else indices

    def _devices_choice(self, place: Place, choice: Choice) -> Tensor:
        if place not in self._device.values:
            return choice.indices
        indices = self._device.values[place].round().long()
        with _disable_current_modes():  # the comparison itself is not rounded
            self._found.values[place], self.worth_of_choices[place] = (
                choice.worth(choice.indices),
                choice.worth(indices),
            )
            return choice.indices if self.worth_of_choices[place].isnan().any() else indices


class _Replacements:
    """A checkpoint calls modules again in the backward pass, which must get the forward pass's replacements.

    The hooks cannot tell which of a module's calls is being repeated. A sample of the tensor's elements can.
    """

    def __init__(self) -> None:
        self._made: dict[Hashable, list[tuple[Tensor, Tensor | None]]] = defaultdict(list)

    def note(self, site: Hashable, x: Tensor, replacement: Tensor | None) -> None:
        self._made[site, x.shape].append((self._sample(x), replacement))

    def find(self, site: Hashable, x: Tensor) -> Tensor | None:
        sample, made = self._sample(x), self._made[site, x.shape]
        with _disable_current_modes():
            return min(made, key=lambda each: measure(each[0], sample).distance)[1] if made else None

    @staticmethod
    def _sample(x: Tensor) -> Tensor:
        with _disable_current_modes():
            return x.detach().reshape(-1)[:: x.numel() // SAMPLED + 1].clone()


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, replace_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.replace_gradient = replace_gradient
        return torch.empty_like(x).copy_(value)  # with the strides that the model's views expect

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.replace_gradient(gradients[0]), None, None
