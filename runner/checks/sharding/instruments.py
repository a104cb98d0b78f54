"""What the checks add to a rank's program."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from runner.checks.choices import Choice
from runner.checks.layers.hooks import BoundaryHooks, TapId
from runner.devices.parallel import shards
from runner.devices.parallel.rank_step import RankStep, plain_name
from runner.step import Tensors

VALUE, GRADIENT = "value", "gradient"


class Recorder(BoundaryHooks):
    """Keeps one rank's taps. Zeros that are added to a tap get its gradient, and no plan reduces those."""

    def __init__(self, module: nn.Module, taps: Sequence[Any], place: torch.device) -> None:
        """Each of `taps` is an id, and the shape that the tensor has without a plan."""
        self._numbers = {TapId(*tap): number for number, (tap, _) in enumerate(taps)}
        super().__init__(module, self._numbers)
        self.zeros = nn.ParameterList([torch.zeros(shape, device=place) for _, shape in taps])
        self._values: dict[int, Tensor] = {}

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        number = self._numbers.get(tap)
        if number is None or x.shape != self.zeros[number].shape or shards.is_partial(x):
            return x
        if self.running:
            self._values[number] = x.detach().clone()
        # Also while a checkpoint recomputes, which must call the same operators.
        return x + shards.following(x, self.zeros[number].to(x.dtype)) if x.requires_grad else x

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        if tap in self._numbers:
            self._values[self._numbers[tap]] = choice.indices.detach().float()
        return choice.indices

    def clear(self) -> None:
        self._values = {}
        self.zeros.zero_grad(set_to_none=True)

    def tensors(self) -> Tensors:
        values = {f"{VALUE}{number}": shards.whole(x) for number, x in self._values.items()}
        gradients = {f"{GRADIENT}{number}": x.grad for number, x in enumerate(self.zeros) if x.grad is not None}
        return {**values, **gradients}


class GivenGradients(nn.Module):
    """Its arguments become the gradients of the parameters of their names, in whatever shards those lie."""

    def __init__(self, step: RankStep, first_names: dict[str, str]) -> None:
        super().__init__()
        self.module = step.module.module
        self._parameters_by_name = [(first_names[plain_name(name)], p) for name, p in step.trainable().items()]

    @classmethod
    def instead_of_passes(cls, step: RankStep, first_names: dict[str, str]) -> RankStep:
        return dataclasses.replace(step, module=cls(step, first_names))

    def forward(self, **gradients: Tensor) -> Tensors:
        terms = [(p * shards.laid_out_as(p, gradients[name])).sum() for name, p in self._parameters_by_name]
        return {"loss": torch.stack([shards.local(each).float() for each in terms]).sum()}
