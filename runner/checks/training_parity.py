"""`parity` for training: two steps on the device, each repeated by the reference from the device's state before it."""

from __future__ import annotations

import dataclasses

import torch

from runner.checks.comparison import Difference, Observed, Subject, compare, conclude, norm
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.waking import woken_parameters
from runner.data import BatchSource
from runner.devices.base import Arithmetic, Executable
from runner.errors import listing
from runner.optimizer import Schedule
from runner.result import Check
from runner.step import GRADIENT_NORM, State, Step, Tensors, slot_name

STEPS = 2  # dropped momentum shows only in the second
# The job's own rate may be too small to move a float32 weight, or zero.
RATES = {"sgd": 1e-2, "adamw": 1e-3}


def training_parity(
    executable: Executable, reference: Reference, arithmetic: Arithmetic, tolerance: float | None = None
) -> Check:
    """Leaves the executable as it found it, as far as its state can be written."""
    step = reference.step
    original, initial = executable.read_state(), step.initial_state()
    executable.write_state(State(woken_parameters(step), step=original.step))
    # What the device cannot read back, the reference carries on by itself.
    before = _completed(State({**initial.weights, **woken_parameters(step)}, initial.slots), executable.read_state())
    differences: list[Difference] = []
    for _ in range(STEPS):
        found, before = _probe(executable, reference, before, arithmetic, tolerance)
        differences += found
    executable.write_state(original)
    unread = {*initial.weights, *initial.slots} - {*original.weights, *original.slots}
    notes = [f"the device cannot read back {listing(unread)}"] if unread else []
    check = conclude(differences, arithmetic, tolerance, notes)
    if check.passed and unread.issuperset(step.trainable()):
        return Check(None, reason="the device cannot read back any parameter", notes=notes)
    return check


def _probe(
    executable: Executable, reference: Reference, before: State, arithmetic: Arithmetic, tolerance: float | None
) -> tuple[list[Difference], State]:
    step = reference.step
    assert step.optimizer
    rate = RATES[step.optimizer.name]

    def run_reference(rounding: Rounding | None) -> tuple[Tensors, State]:
        reference.write_state(before)
        return reference.run(step.sample, rate, rounding), reference.read_state()

    [outcome] = executable.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(rate), randomness=False)
    after = executable.read_state()
    expected_outputs, expected_after = run_reference(None)
    emphasis = _emphasis(step, expected_after)

    def observe(outputs: Tensors, state: State) -> Observed:
        observed = {Subject("slot" if key == GRADIENT_NORM else "output", key): x for key, x in outputs.items()}
        for name, tensor in state.weights.items():
            change = _number(tensor) - _number(before.weights[name])
            observed[_subject(step, name)] = change * emphasis[name] if name in emphasis else change
        for name, tensor in state.slots.items():
            # The root of Adam's second moment, so that its error is on the gradient's scale.
            observed[Subject("slot", name)] = tensor.sqrt() if name.endswith("_sq") else tensor
        return observed

    eps = torch.finfo(torch.float32).eps
    resolution = {
        _subject(step, name): 2 * eps * norm(tensor * emphasis.get(name, 1))
        for name, tensor in expected_after.weights.items()
        if tensor.is_floating_point()
    }
    differences = compare(
        observe(outcome.outputs, after),
        observe(expected_outputs, expected_after),
        (observe(*run_reference(rounding)) for rounding in roundings(arithmetic)),
        resolution=resolution,
        tolerance=tolerance,
        when=f" in step {before.step + 1}",
    )
    return differences, _completed(expected_after, after)


def _emphasis(step: Step, state: State) -> Tensors:
    """Adam moves a weight as far for a gradient that is only noise, so each change counts by its gradient's size."""
    second_moments = {name: state.slots.get(slot_name(name, "exp_avg_sq")) for name in step.trainable()}
    return {name: moment.sqrt() for name, moment in second_moments.items() if moment is not None and moment.any()}


def _completed(assumed: State, read: State) -> State:
    slots = {name: read.slots.get(name, tensor) for name, tensor in assumed.slots.items()}
    return dataclasses.replace(read, weights={**assumed.weights, **read.weights}, slots=slots)


def _subject(step: Step, name: str) -> Subject:
    owner, _, attribute = name.rpartition(".")
    is_parameter = isinstance(getattr(step.model.get_submodule(owner), attribute), torch.nn.Parameter)
    return Subject("change" if is_parameter else "buffer", name)


def _number(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() else x.long()
