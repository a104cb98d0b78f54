"""The step with its taps, for the device.

A tap's value becomes an output. For its gradient a parameter of zeros is added to it, whose update then shows it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runner.checks.choices import Choice
from runner.checks.given import ProgramFails
from runner.checks.layers.hooks import BoundaryHooks, TapId
from runner.checks.layers.parts import Part
from runner.checks.readings import Reading, in_shape_of
from runner.step import Step, Tensors


@dataclass(frozen=True)
class Tapped:
    """What one side computed. Weights are by name, and taps by their ids."""

    values: dict[TapId | str, Tensor]
    gradients: dict[TapId | str, Tensor]


class TappedProgram(BoundaryHooks):
    """Adds the part's taps to `step`, in place. The model's own modules and weights keep their names."""

    def __init__(self, step: Step, part: Part, *, loss_only: bool) -> None:
        """`loss_only`: the device returns no other output, so values too must be read as gradients."""
        super().__init__(step.module, part.ids)
        self._model, self._loss_alone = step.model, loss_only
        self._is_symbolic = step.takes_any_shape  # so nothing here may tie a tensor to the sizes that it has now
        self._outputs: Tensors = {}
        self._shapes = {each: tuple(node.shape) for tap, node in part.taps.items() for each in (tap, *node.branches)}
        self._values = {tap: f"runner_value_{number}" for number, tap in enumerate(part.taps)}
        self._gradients: dict[TapId, str] = {}
        for tap, node in part.taps.items():
            names = [self._values[tap]] if loss_only else []
            for each in [tap, *node.branches] if node.has_gradient else []:
                names.append(self._gradients.setdefault(each, f"runner_gradient_{len(self._gradients)}"))
            for name in names:
                dtype = torch.float32 if tap.is_choice else node.dtype
                zeros = torch.zeros((), dtype=dtype).expand(node.shape)  # the device's copy alone takes memory
                step.model.register_parameter(name, nn.Parameter(zeros))

    def begin(self, batch: Tensors) -> None:
        self._outputs = {}

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        if not self.running or tap not in self._shapes:
            return x
        # A model whose shapes depend on its values may have others in the step before the one that is read.
        if not self._is_symbolic and tuple(x.shape) != self._shapes[tap]:
            return x
        if tap in self._values:
            with torch.no_grad():
                self._outputs[self._values[tap]] = x.clone()  # the model may overwrite it later
        if tap in self._gradients:
            zeros = getattr(self._model, self._gradients[tap])
            return x + (in_shape_of(x, zeros) if self._is_symbolic else zeros).to(x.dtype)
        return x.clone() if tap in self._values else x  # as in the replay, a write to it does not reach `x`

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        if tap in self._values:
            self._outputs[self._values[tap]] = choice.indices.detach().to(torch.float32, copy=True)  # as other taps are
        return choice.indices

    def finish(self, outputs: Tensors) -> Tensors:
        values, self._outputs = self._outputs, {}
        if not self._loss_alone:
            return {**outputs, **values}
        terms = [(getattr(self._model, name) * x.clamp(-1e30, 1e30)).sum() for name, x in values.items()]  # all zero
        return {"loss": sum(terms, outputs["loss"])}

    def own_outputs(self, reading: Reading) -> Tensors:
        return {key: x for key, x in reading.outputs.items() if key not in self._values.values()}

    def decode(self, reading: Reading) -> Tapped:
        values = reading.gradients if self._loss_alone else reading.outputs
        if missing := [name for tap, name in self._values.items() if not self._fits(tap, values.get(name))]:
            raise ProgramFails(f"the device does not return {len(missing)} of the {len(self._values)} tapped tensors")
        if not reading.gradients.keys() >= set(self._gradients.values()):
            raise ProgramFails("the device cannot read back the parameters that show the gradients")
        tapped = Tapped(
            {tap: values[name] for tap, name in self._values.items()},
            {tap: reading.gradients[name] for tap, name in self._gradients.items()},
        )
        tapped.values.update(reading.buffers.items())
        tapped.gradients.update(reading.gradients.items())
        return tapped

    def _fits(self, tap: TapId, value: Tensor | None) -> bool:
        return value is not None and (not self._is_symbolic or tuple(value.shape) == self._shapes[tap])
