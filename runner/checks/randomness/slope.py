"""Tests the job's own training program, with its randomness on.

Where a device repeats its masks for the same step number, the loss is a plain function of the weights. Its slope along
the device's gradient, by central differences, must then be the one that this gradient predicts.
"""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from runner.checks.judging import Comparison, Subject
from runner.checks.measuring import CHUNK, measure
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.devices.pytorch.executable import EagerExecutable
from runner.formats import Format
from runner.host.memory import page_out, spill
from runner.protocol.optimizer import Schedule
from runner.step import GRADIENT_NORM, State, Step, Tensors, slot_name

STEPS = 8
VISIBLE = 2  # units in the last place: a larger change survives rounding
RATE = 2.0**10  # for reading a gradient from the weights, where the optimizer keeps none
RISES = (1e-3, 3e-4)  # of the loss: far above its rounding in float32, and too small for its curvature to count
LIMIT, STABLE_WITHIN = 0.03, 0.01


def masks_change(executable: Executable, step: Step, number_format: Format) -> list[Comparison]:
    """Empty if there is no way to tell: new masks may change the outputs by less than the format's precision."""
    with executable.restoring_state():
        first, *others = _outputs(executable, step, 2)
        if not _change(first, others[0]):
            others = _outputs(executable, step, STEPS - 2)
    changes = any(_change(first, other) for other in others)
    if not changes:
        all_outputs = _outputs(EagerExecutable(step.copy()), step, STEPS)
        eager = [{key: each[key] for key in first.keys() & each} for each in all_outputs]
        if min(map(_change, eager, eager[1:])) < VISIBLE * 2.0**-number_format.bits:
            return []
    subject = Subject("layer", "whether the outputs differ between steps on the same batch", phase="forward")
    return [Comparison(subject, measure(torch.tensor(float(changes)), torch.tensor(1.0)), 0.0)]


def slope_fits_gradient(executable: Executable, step: Step) -> list[Comparison]:
    """Empty if there is no way to tell. A model may define custom gradients, so eager PyTorch must pass this too."""
    ratio = _stable_ratio(executable, step)
    if ratio is None:
        return []
    if abs(ratio - 1) > LIMIT and abs((_stable_ratio(EagerExecutable(step.copy()), step) or 0) - 1) > STABLE_WITHIN:
        return []
    subject = Subject("layer", "the loss's slope over that which the gradient predicts", phase="backward")
    return [Comparison(subject, measure(torch.tensor(ratio), torch.tensor(1.0)), LIMIT)]


def _outputs(executable: Executable, step: Step, steps: int) -> list[Tensors]:
    outcomes = executable.run(BatchSource.repeating(step.sample), steps, schedule=Schedule(0.0))
    return [outcome.outputs for outcome in outcomes]


def _change(one: Tensors, other: Tensors) -> float:
    return max(measure(other[key], x).error for key, x in one.items())


def _stable_ratio(executable: Executable, step: Step) -> float | None:
    """None if the masks do not repeat, or the ratio depends on the distance over which it is taken."""
    with executable.restoring_state() as start:
        [outcome] = executable.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(RATE))
        gradients = spill(_gradients(step, start, executable.read_state(), outcome.outputs))

        def loss_at(weights: Tensors) -> float:
            executable.write_state(State({**start.weights, **weights}, start.slots, start.step))
            return float(_outputs(executable, step, 1)[0]["loss"])

        loss, squares = float(outcome.outputs["loss"]), sum(_dot(g, g) for g in gradients.values())
        if not (squares and loss) or not abs(loss_at({}) / loss - 1) < RISES[-1] * STABLE_WITHIN:
            return None
        ratios = []
        for rise in RISES:
            length = rise * abs(loss) / squares
            higher, lower = (
                spill((name, start.weights[name] + sign * length * g) for name, g in gradients.items())
                for sign in (1, -1)
            )
            predicted = sum(_dot(g, higher[name] - lower[name]) for name, g in gradients.items())
            if not predicted > 0:  # the weights cannot hold so small a change
                return None
            ratios.append((loss_at(higher) - loss_at(lower)) / predicted)
    return ratios[0] if max(ratios) - min(ratios) <= STABLE_WITHIN else None


def _gradients(step: Step, start: State, after: State, outputs: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Recover the gradients from the first step of the job's own optimizer, by undoing its decay and clipping."""
    spec = step.optimizer
    assert spec
    if spec.max_grad_norm and GRADIENT_NORM not in outputs:
        return
    unclipped = max(1.0, float(outputs[GRADIENT_NORM]) / spec.max_grad_norm) if spec.max_grad_norm else 1.0
    for name in step.trainable():
        weight = start.weights[name]
        moved = after.slots[slot_name(name, spec.slots[0])] if spec.slots else (weight - after.weights[name]) / RATE
        if spec.name == "adamw":
            yield name, moved * (unclipped / (1 - spec.beta1))
        elif moved.any():  # a parameter that the loss does not depend on is not decayed either
            yield name, (moved - spec.decay(weight.ndim) * weight) * unclipped


def _dot(x: Tensor, y: Tensor) -> float:
    page_out()
    pieces = zip(x.flatten().split(CHUNK), y.flatten().split(CHUNK))
    return sum(float(one.double().dot(other.double())) for one, other in pieces)
