"""`parity` for training: two steps on the device, each repeated by the reference from the device's state before it."""

from __future__ import annotations

import torch

from runner.checks.comparison import Difference, compare, conclude
from runner.checks.observing import StepView
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.waking import woken_parameters
from runner.data import BatchSource
from runner.devices.base import Arithmetic, Executable
from runner.errors import listing
from runner.optimizer import Schedule
from runner.result import Check
from runner.step import State, Step, Tensors, snapshot

STEPS = 2  # dropped momentum shows only in the second
# The job's own rate may be too small to move a float32 weight, or zero.
RATES = {"sgd": 1e-2, "adamw": 1e-3}


def training_parity(
    executable: Executable, reference: Reference, arithmetic: Arithmetic, tolerance: float | None = None
) -> Check:
    return probe_training(executable, reference, arithmetic, tolerance)[0]


def probe_training(
    executable: Executable, reference: Reference, arithmetic: Arithmetic, tolerance: float | None = None
) -> tuple[Check, list[Difference]]:
    """Leaves the executable as it found it, as far as its state can be written."""
    step = reference.step
    original, woken = _without_copies(executable.read_state(), step), woken_parameters(step)
    executable.write_state(State(woken, step=original.step))
    reference.write_state(step.initial_state())
    reference.write_state(State(woken))
    differences: list[Difference] = []
    for _ in range(STEPS):
        differences += _probe(executable, reference, arithmetic, tolerance)
    executable.write_state(original)
    whole = reference.live_state()
    unread = {*whole.weights, *whole.slots} - {*original.weights, *original.slots}
    notes = [f"the device cannot read back {listing(unread)}"] if unread else []
    check = conclude(differences, arithmetic, tolerance, notes)
    if check.passed and unread.issuperset(step.trainable()):
        check = Check(None, reason="the device cannot read back any parameter", notes=notes)
    return check, differences


def _probe(
    executable: Executable, reference: Reference, arithmetic: Arithmetic, tolerance: float | None
) -> list[Difference]:
    step = reference.step
    assert step.optimizer
    rate = RATES[step.optimizer.name]
    read = executable.read_state()
    # What the device cannot read back, the reference carries on by itself.
    carried = _beyond(read, reference.live_state())
    known_slots = {name: tensor for name, tensor in read.slots.items() if name in reference.live_state().slots}
    before = State({**read.weights, **carried.weights}, {**known_slots, **carried.slots}, read.step)

    def run_reference(rounding: Rounding | None) -> tuple[Tensors, State]:
        reference.write_state(before)
        return reference.run(step.sample, rate, rounding), reference.live_state()

    [outcome] = executable.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(rate), randomness=False)
    expected_outputs, expected_after = run_reference(None)
    carried = _beyond(read, expected_after)
    view = StepView(step, before, expected_after)
    differences = compare(
        view.observe(outcome.outputs, executable.read_state()),
        view.observe(expected_outputs, expected_after),
        (view.observe(*run_reference(rounding)) for rounding in roundings(arithmetic)),
        resolution=view.resolution,
        tolerance=tolerance,
        when=f" in step {before.step + 1}",
    )
    reference.write_state(carried)  # the reruns have changed it
    return differences


def _beyond(read: State, whole: State) -> State:
    """A copy of the tensors of `whole` that `read` lacks."""
    weights = {name: tensor for name, tensor in whole.weights.items() if name not in read.weights}
    slots = {name: tensor for name, tensor in whole.slots.items() if name not in read.slots}
    return State(snapshot(weights), snapshot(slots))


def _without_copies(state: State, step: Step) -> State:
    """The same values in next to no memory: as a rule they are the step's own weights, and slots of zeros."""
    own = {name: tensor.detach() for name, tensor in step.weights().items()}
    weights = {name: own[name] if torch.equal(own[name], x) else x for name, x in state.weights.items()}
    slots = {name: x if x.any() else x.new_zeros(()).expand(x.shape) for name, x in state.slots.items()}
    return State(weights, slots, state.step)
