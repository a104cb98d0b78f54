"""A second point at which to compare: another input and, in training, other weights.

A program that has kept a value from the time when it was compiled is right at the first point, and only there.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Mapping

import torch
from torch import Tensor

from runner.checks.other_inputs import other_values
from runner.checks.zero_init import zero_init_replacements
from runner.errors import InvalidInput, listing
from runner.host.layouts import with_values
from runner.measuring import dot
from runner.reference import Reference
from runner.step import OnDemand, Step, Tensors

SPREAD = 0.5  # each element of a weight is multiplied by a random number within this much of 1
RESCALING = 1.2  # of every other weight, and its inverse for the rest. A scale shows where noise hides all else
LEAST_GAIN = 0.5  # of a layer. With a smaller one, its branch is lost beside the shortcut
LONGEST_DRAW = 1_000_003  # numbers. A larger weight repeats them, and a prime keeps its rows unlike each other


@dataclass(frozen=True)
class Point:
    batch: Tensors
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # those that are not the step's own
    notes: tuple[str, ...] = ()  # on what could not be changed

    def applied_to(self, step: Step) -> Step:
        return dataclasses.replace(step.shared(self.weights), sample=self.batch)


def second_point(reference: Reference, next_batch: Tensors | None = None) -> Point:
    """Each tensor differs from the sample's, as far as the model accepts. `next_batch` is the data's own."""
    step = reference.step
    batch = next_batch or step.sample
    options = {key: other_values(x) for key, x in step.sample.items() if batch[key].equal(x)}
    point = Point(with_values(batch, {key: xs[0] for key, xs in options.items() if xs}), _moved_weights(step))
    if (options or point.weights) and not _is_accepted(reference, point):
        point = _changed_one_by_one(reference, batch, options, point.weights)
    notes = []
    if unchanged := [key for key, x in step.sample.items() if x.numel() and point.batch[key].equal(x)]:
        notes.append(f"no other value that the model accepts was found for {listing(unchanged)}, so only one was tried")
    if step.training and not point.weights:
        notes.append("the model accepts no weights far from its own, so only those near them were tried")
    return dataclasses.replace(point, notes=tuple(notes))


def _changed_one_by_one(
    reference: Reference, batch: Tensors, options: Mapping[str, list[Tensor]], weights: Mapping[str, Tensor]
) -> Point:
    point = Point(batch)
    for key, values in options.items():
        candidates = (Point(with_values(point.batch, {key: x})) for x in values)
        point = next((each for each in candidates if _is_accepted(reference, each)), point)
    moved = Point(point.batch, weights)
    return moved if weights and _is_accepted(reference, moved) else point


def _is_accepted(reference: Reference, point: Point) -> bool:
    """Tried on the host, since an index that is out of range would make a GPU unusable."""
    try:
        outputs = Reference(reference.step).validate(point.applied_to(reference.step))
    except InvalidInput:
        return False
    return all(key in outputs and _is_as_sound(outputs[key], x) for key, x in reference.traits.outputs.items())


def _is_as_sound(x: Tensor, first: Tensor) -> bool:
    return x.shape == first.shape and not x.isnan().any() and bool(x.isfinite().all() or not first.isfinite().all())


def _moved_weights(step: Step) -> Mapping[str, Tensor]:
    """They keep their signs and, unless they are small, roughly their size. So the model stays well conditioned."""
    trainable = step.trainable()
    replacements = zero_init_replacements(step, LEAST_GAIN) if trainable else {}
    numbers = {name: number for number, name in enumerate(sorted(trainable, key=lambda each: each.endswith("bias")))}

    def moved(name: str) -> Tensor:
        weight = replacements.get(name, trainable[name]).detach()
        generator = torch.Generator().manual_seed(step.seed + numbers[name])
        factors = torch.empty(min(weight.numel(), LONGEST_DRAW)).uniform_(1 - SPREAD, 1 + SPREAD, generator=generator)
        factors /= (1 + SPREAD**2 / 3) ** 0.5  # their root mean square
        factors *= _enlargement(weight) * (1 / RESCALING if numbers[name] % 2 else RESCALING)
        values = weight.clone(memory_format=torch.contiguous_format)
        for piece in values.view(-1).split(LONGEST_DRAW):
            piece.mul_(factors[: len(piece)])
        return values

    return OnDemand(trainable, moved)


def _enlargement(weight: Tensor) -> float:
    """The factor that gives `LEAST_GAIN` to a small matrix."""
    if sum(length > 1 for length in weight.shape) < 2 or not weight.numel():
        return 1.0
    gain = math.sqrt(dot(weight, weight) / len(weight))
    return LEAST_GAIN / gain if 0 < gain < LEAST_GAIN else 1.0
