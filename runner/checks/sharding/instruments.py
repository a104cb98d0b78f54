"""What the checks add to a rank's program."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from runner.checks.choices import Choice
from runner.checks.layers.hooks import BoundaryHooks, TapId
from runner.devices.parallel import shards
from runner.devices.parallel.rank_step import RankStep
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


class _Keeping(nn.Module):
    """Keeps its arguments, and does not call the model."""

    def __init__(self, module: nn.Module, place: torch.device) -> None:
        super().__init__()
        self.module, self.loss = module, nn.Parameter(torch.zeros((), device=place))

    def forward(self, **gradients: Tensor) -> Tensors:
        self.gradients = gradients
        return {"loss": self.loss * 0}


@dataclass(frozen=True)
class GivenGradients(RankStep):
    """Its batch has a whole gradient for each parameter. No backward pass brings them, so no plan reduces them."""

    given_as: dict[str, str] = field(default_factory=dict)  # for each parameter, its name in the batch

    @classmethod
    def of(cls, step: RankStep, given_as: dict[str, str], place: torch.device) -> RankStep:
        return cls(**{**vars(step), "module": _Keeping(step.module.get_submodule("module"), place)}, given_as=given_as)

    def clip_gradients(self) -> Tensors:
        assert isinstance(self.module, _Keeping)
        for name, parameter in self.trainable().items():
            parameter.grad = shards.laid_out_as(parameter, self.module.gradients[self.given_as[name]]).clone()
        return super().clip_gradients()
