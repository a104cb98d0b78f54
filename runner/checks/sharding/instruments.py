"""What the checks add to a rank's program."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from runner.checks.choices import Choice
from runner.checks.layers.hooks import BoundaryHooks, TapId
from runner.checks.readings import in_shape_of
from runner.devices.parallel.rank_step import RankStep
from runner.host import shards
from runner.step import Step, Tensors

VALUE, GRADIENT = "value", "gradient"


class Recorder(BoundaryHooks):
    """Keeps one rank's taps. Zeros that are added to a tap get its gradient, and no plan reduces those."""

    def __init__(self, step: Step, taps: Sequence[Any], place: torch.device) -> None:
        """Each of `taps` is an id, and the shape that the tensor has without a plan."""
        self._numbers = {TapId(*tap): number for number, (tap, _) in enumerate(taps)}
        self._is_symbolic = step.takes_any_shape  # so nothing here may tie a tensor to the sizes that it has now
        super().__init__(step.module, self._numbers)
        self.zeros = nn.ParameterList([torch.zeros(shape, device=place) for _, shape in taps])
        self._values: dict[int, Tensor] = {}

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        number = self._numbers.get(tap)
        if number is None or shards.is_partial(x) or not (self._is_symbolic or x.shape == self.zeros[number].shape):
            return x
        if self.running:
            self._values[number] = x.detach().clone()
        # Also while a checkpoint recomputes, which must call the same operators.
        zeros = in_shape_of(x, self.zeros[number]) if self._is_symbolic else self.zeros[number]
        return x + shards.following(x, zeros.to(x.dtype)) if x.requires_grad else x

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        if tap in self._numbers:
            self._values[self._numbers[tap]] = choice.indices.detach().float()
        return choice.indices

    def clear(self) -> None:
        self._values = {}
        self.zeros.zero_grad(set_to_none=True)

    def tensors(self) -> Tensors:
        """Without those of which this rank has only a part."""
        found = {}
        for number, x in sorted(self._values.items()):
            if x.shape == self.zeros[number].shape:
                found[f"{VALUE}{number}"] = shards.whole(x)
                if (gradient := self.zeros[number].grad) is not None:
                    found[f"{GRADIENT}{number}"] = gradient
        return found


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
