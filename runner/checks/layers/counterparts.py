"""The taps at which a replacement and its original hold the same thing.

A module of the same name may well be given another: a scale can move to the next layer, and padding can hold anything.
Such a difference is gone by the end of the step, while a fault is still there.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from runner.checks.choices import Choice
from runner.checks.layers.hooks import BoundaryHooks, TapId
from runner.measuring import measure, ratio
from runner.reference import Reference
from runner.reference.arithmetic import computing

SKETCH = 1021  # numbers that stand for a tensor. A prime, so that no column falls into one of them alone
SMALLEST = 1e-3  # a difference that counts
DILUTION = 300  # how much smaller a fault may have become by the end of the step
GROSS = 0.25  # a fault of this size would have failed parity


def counterparts(original: Reference, replacement: Reference, *, agrees: bool) -> set[TapId]:
    """From one eager step of each. `agrees`: parity has passed."""
    theirs, ours = _Sketches(original), _Sketches(replacement)
    at_the_end = max(_error(theirs.outputs, ours.outputs), _error(theirs.gradients, ours.gradients))
    limit = max(SMALLEST, DILUTION * at_the_end)
    limit = min(limit, GROSS) if agrees else limit
    found = set()
    for tap, shape in theirs.shapes.items():
        if ours.shapes.get(tap) == shape and ours.count(tap.path) == theirs.count(tap.path):
            errors = [_error({"": x}, {"": y}) for x, y in zip(theirs.at(tap), ours.at(tap))]
            if max(errors) <= limit:
                found.add(tap)
    return found


class _Sketches(BoundaryHooks):
    def __init__(self, side: Reference) -> None:
        step = side.copy()
        super().__init__(step.module)
        self.shapes: dict[TapId, torch.Size] = {}
        self._values: dict[TapId, Tensor] = {}
        self._incoming: dict[TapId, Tensor] = {}
        outputs = side.call(step)
        self.outputs = {key: _sketch(x) for key, x in outputs.items()}
        if step.training:
            with computing(step, side.place):
                outputs["loss"].backward()
        self.gradients = {name: _sketch(p.grad) for name, p in step.trainable().items() if p.grad is not None}

    def count(self, path: str) -> int:
        return self._calls.get(path, 0)

    def at(self, tap: TapId) -> list[Tensor]:
        """Its value and its gradient."""
        return [each.get(tap, torch.zeros(SKETCH)) for each in (self._values, self._incoming)]

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        if not self.running:
            return x
        self.shapes[tap], self._values[tap] = x.shape, _sketch(x)
        if x.requires_grad:
            x = x.clone()  # for the gradient from here on, without that of its other uses
            x.register_hook(lambda gradient: self._incoming.update({tap: _sketch(gradient)}))
        return x

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        self.shapes[tap], self._values[tap] = choice.indices.shape, _sketch(choice.scores)
        return choice.indices


def _sketch(x: Tensor) -> Tensor:
    """A random linear map, which keeps the relative distance between two tensors."""
    with torch.autocast(x.device.type, enabled=False):
        dense = (x if x.layout == torch.strided else x.to_dense()).detach()
        flat = (dense.abs() if dense.is_complex() else dense).float().flatten()
        rows = functional.pad(flat, (0, -len(flat) % SKETCH)).view(-1, SKETCH)
        factors = torch.randn(len(rows), generator=torch.Generator().manual_seed(0))
        return (factors.to(rows.device) @ rows).cpu()


def _error(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> float:
    """Of all these tensors together. It is infinite where one is not finite."""
    measured = [measure(actual.get(key, torch.zeros(SKETCH)), x) for key, x in expected.items()]
    error = ratio(math.hypot(*(each.distance for each in measured)), math.hypot(*(each.size for each in measured)))
    return math.inf if math.isnan(error) else error
