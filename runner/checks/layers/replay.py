"""The step again on the reference, where each tap takes on the device's value and gradient.

So each tensor that is recorded here has gone only through the code since the taps before it, and errors do not add up
from one tap to the next.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any, Callable, Collection, ContextManager, Hashable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from runner.checks.choices import Choice
from runner.checks.layers.hooks import CHOICE, BoundaryHooks, TapId
from runner.checks.layers.program import Tapped
from runner.measuring import measure
from runner.reference import Reference
from runner.reference.arithmetic import computing
from runner.step import assign

SAMPLED = 1024  # elements


class _Reached(BaseException):
    """Ends a pass early. It is no Exception, since a model may catch those."""


class Replay(BoundaryHooks):
    def __init__(self, reference: Reference, device: Tapped, taps: Collection[TapId]) -> None:
        self._reference, self._step, self._device = reference, reference.copy(), device
        super().__init__(self._step.module, taps)
        self.chosen_scores: dict[TapId | str, Tensor] = {}  # the reference's scores of what the device chose
        self._replacements = _Replacements()
        self._found = Tapped({}, {})
        self._awaited: set[TapId] = set()

    def run(self, arithmetic: ContextManager[Any], until: Collection[TapId] = ()) -> Tapped:
        """Given `until`, it stops as soon as it has the values of those taps."""
        self._awaited = set(until)
        with suppress(_Reached):
            self._run(arithmetic)
        found, self._found = self._found, Tapped({}, {})
        return found

    def _run(self, arithmetic: ContextManager[Any]) -> None:
        step, found = self._step, self._found
        assign(step.weights(), self._reference.step.buffers())
        self._replacements = _Replacements()
        with computing(step, self._reference.place, arithmetic):
            outputs = self._reference.call(step)
            if step.training:
                outputs["loss"].backward()
        found.values.update({name: x.clone() for name, x in step.buffers().items()})
        found.gradients.update({name: p.grad for name, p in step.trainable().items() if p.grad is not None})
        step.module.zero_grad(set_to_none=True)

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        site = tap._replace(call=0)
        if not self.running:
            earlier = self._replacements.find(site, x)
            return x if earlier is None else _Replaced.apply(x, earlier, lambda gradient: gradient)
        value, gradient = self._device.values.get(tap), self._device.gradients.get(tap)
        self._replacements.note(site, x, value)
        if value is not None:
            self._found.values[tap] = x.detach().clone()
            if self._awaited == {tap}:
                raise _Reached
            self._awaited.discard(tap)
            if type(x.grad_fn).__name__ == "ReluBackward0":
                x.data.copy_(value)  # which its backward pass reads, so that no gradient flips against the device's

        def replace_gradient(computed: Tensor) -> Tensor:
            self._found.gradients[tap] = computed
            return computed if gradient is None else gradient.to(computed)

        if value is None and gradient is None:
            return x
        return _Replaced.apply(x, x.detach() if value is None else value, replace_gradient)

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        indices = self._devices_choice(tap, choice)
        self._replacements.note(CHOICE, choice.scores, None if indices is choice.indices else indices)
        return indices

    def choose_again(self, choice: Choice) -> Tensor:
        indices = self._replacements.find(CHOICE, choice.scores)
        return choice.indices if indices is None else indices

    def _devices_choice(self, tap: TapId, choice: Choice) -> Tensor:
        if tap not in self._device.values:
            return choice.indices
        with _disable_current_modes():  # the comparison itself is not rounded
            indices = choice.as_own(self._device.values[tap])
            self._found.values[tap] = choice.scores_at(choice.indices)
            self.chosen_scores[tap] = choice.scores_at(indices)
            return choice.indices if self.chosen_scores[tap].isnan().any() else indices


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
