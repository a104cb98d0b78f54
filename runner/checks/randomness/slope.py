"""Tests the job's own training program, with its randomness on.

Where a device repeats its masks for the same step number, the loss is a plain function of the weights. Its slope along
the device's gradient, by central differences, must then be the one that this gradient predicts.
"""

from __future__ import annotations

from typing import Mapping

import torch

from runner.checks.changes import recording_gradients
from runner.checks.judging import Comparison, Subject
from runner.checks.readings import gradients_behind
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.formats import Format
from runner.measuring import dot, measure
from runner.protocol.optimizer import Schedule
from runner.reference import Reference
from runner.step import GRADIENT_NORM, State, Step, Tensors

STEPS = 8
VISIBLE = 2  # units in the last place: a larger change survives rounding
RATE = 2.0**10  # for reading a gradient from the weights, where the optimizer keeps none
RISES = (1e-3, 3e-4)  # of the loss: far above its rounding in float32, and too small for its curvature to count
LIMIT, STABLE_WITHIN = 0.03, 0.01


def masks_change(executable: Executable, step: Step, reference: Reference, number_format: Format) -> list[Comparison]:
    """Empty if there is no way to tell: new masks may change the outputs by less than the format's precision."""
    with executable.restoring_state(like=step):
        first, *others = _outputs(executable, step, 2)
        if not _change(first, others[0]):
            others = _outputs(executable, step, STEPS - 2)
    changes = any(_change(first, other) for other in others)
    if not changes:
        all_outputs = _outputs(reference.executable(randomness=True), step, STEPS)
        eager = [{key: each[key] for key in first.keys() & each} for each in all_outputs]
        if min(map(_change, eager, eager[1:])) < VISIBLE * 2.0**-number_format.bits:
            return []
    subject = Subject("layer", "whether the outputs differ between steps on the same batch", phase="forward")
    return [Comparison(subject, measure(torch.tensor(float(changes)), torch.tensor(1.0)), 0.0)]


def slope_fits_gradient(executable: Executable, step: Step, reference: Reference) -> list[Comparison]:
    """Empty if there is no way to tell. A model may define custom gradients, so eager PyTorch must pass this too."""
    ratio = _stable_ratio(executable, step)
    if ratio is None:
        return []
    if abs(ratio - 1) > LIMIT:
        in_eager = _stable_ratio(reference.executable(randomness=True), reference.step)
        if in_eager is None or abs(in_eager - 1) > STABLE_WITHIN:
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
    limit = step.optimizer.max_grad_norm if step.optimizer else None
    is_custom = step.optimizer and step.optimizer.is_custom  # whose update cannot be undone
    with executable.restoring_state(like=step) as start:
        with recording_gradients(executable, step) as shown:
            [outcome] = executable.run(
                BatchSource.repeating(step.sample), 1, schedule=Schedule(0 if is_custom else RATE)
            )
        if limit and GRADIENT_NORM not in outcome.outputs:
            return None
        clipped_by = max(1.0, float(outcome.outputs[GRADIENT_NORM]) / limit) if limit else 1.0
        gradients: Mapping[str, torch.Tensor] = {name: x * clipped_by for name, x in shown.items()}
        if not is_custom:
            gradients = gradients_behind(step, start.weights, executable.live_state(), RATE, clipped_by)

        def loss_at(weights: Tensors) -> float:
            executable.write_state(State({**start.weights, **weights}, start.slots, start.step))
            return float(_outputs(executable, step, 1)[0]["loss"])

        loss, squares = float(outcome.outputs["loss"]), sum(dot(g, g) for g in gradients.values())
        if not (squares and loss) or not abs(loss_at({}) / loss - 1) < RISES[-1] * STABLE_WITHIN:
            return None
        ratios = []
        for rise in RISES:
            length = rise * abs(loss) / squares
            higher = {name: start.weights[name] + length * g for name, g in gradients.items()}
            lower = {name: start.weights[name] - length * g for name, g in gradients.items()}
            predicted = sum(dot(g, higher[name] - lower[name]) for name, g in gradients.items())
            if not predicted > 0:  # the weights cannot hold so small a change
                return None
            ratios.append((loss_at(higher) - loss_at(lower)) / predicted)
            del higher, lower  # before the next pair is made
    return ratios[0] if max(ratios) - min(ratios) <= STABLE_WITHIN else None
