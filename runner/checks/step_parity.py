"""`parity` of whole steps: two on the device, each repeated by the reference from the device's state before it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Collection, Iterable

import torch

from runner.checks.judging import Comparison, Finding, Observed, Resolution, Rules, Subject, compare, conclude
from runner.checks.measuring import ratio
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.zero_init import zero_init_replacements
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import listing
from runner.host.memory import page_out, release_free_memory, spill
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.step import GRADIENT_NORM, State, Step, Tensors, slot_name, snapshot

STEPS = 2  # dropped momentum shows only in the second
# The job's own rate may be too small to move a float32 weight, or zero.
RATES = {"sgd": 1e-2, "adamw": 1e-3}


class StepView:
    """Each tensor's change since `before`, and the optimizer's state. `expected` is where the step should lead."""

    def __init__(self, step: Step, before: State, expected: State) -> None:
        self._step, self._before = step, before
        self._gradient_weights = _gradient_weights(step, expected)
        self.resolutions = {
            self._subject(name): Resolution.of(
                tensor * self._gradient_weights[name] if name in self._gradient_weights else tensor
            )
            for name, tensor in expected.weights.items()
        }

    def observe(self, outputs: Tensors, state: State) -> Observed:
        observed: Observed = {}
        for key, tensor in outputs.items():
            observed[Subject("slot" if key == GRADIENT_NORM else "output", key)] = tensor.detach
        for name, tensor in state.weights.items():
            observed[self._subject(name)] = functools.partial(self._change, name, tensor)
        for name, tensor in state.slots.items():
            # The root of Adam's second moment, so that its error is on the gradient's scale.
            observed[Subject("slot", name)] = tensor.sqrt if name.endswith("_sq") else tensor.clone
        return observed

    def _change(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        plain = _number(tensor) - _number(self._before.weights[name])
        return plain * self._gradient_weights[name] if name in self._gradient_weights else plain

    def _subject(self, name: str) -> Subject:
        owner, _, attribute = name.rpartition(".")
        is_parameter = isinstance(getattr(self._step.model.get_submodule(owner), attribute), torch.nn.Parameter)
        return Subject("change" if is_parameter else "buffer", name)


def with_missing(outputs: Tensors, required: Iterable[str]) -> Tensors:
    """Each missing output becomes a tensor of a shape that matches none, so that it fails."""
    return {**{key: torch.empty(0, 0, 0, 0, 0, 0) for key in required}, **outputs}


def _gradient_weights(step: Step, state: State) -> Tensors:
    """Adam moves a weight as far for a gradient that is only noise, so each change counts by its gradient's size."""
    second_moments = {name: state.slots.get(slot_name(name, "exp_avg_sq")) for name in step.trainable()}
    return spill((name, x.sqrt()) for name, x in second_moments.items() if x is not None and x.any())


def _number(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.long()


def training_parity(executable: Executable, reference: Reference, rules: Rules, *, loss_only: bool = False) -> Finding:
    """Leaves the executable as it found it, as far as its state can be written.

    `loss_only` says that the device returns no other output.
    """
    step = reference.step
    original, replacements = executable.read_state(), zero_init_replacements(step)
    executable.write_state(State(replacements, step=original.step))
    reference.reset()
    reference.write_state(State(replacements))
    comparisons = compare_steps(executable, reference, rules, loss_only=loss_only)
    executable.write_state(original)
    whole = reference.live_state()
    unread = {*whole.weights, *whole.slots} - {*original.weights, *original.slots}
    finding = conclude(comparisons, rules)
    if finding.check.passed and unread.issuperset(step.trainable()):
        finding = dataclasses.replace(finding, check=Check.not_run("the device cannot read back any parameter"))
    notes = [f"the device cannot read back {listing(unread)}"] if unread else []
    return finding.noting([*notes, *["the device returns no output but the loss"] * loss_only])


def compare_steps(
    executable: Executable, reference: Reference, rules: Rules, *, loss_only: bool = False
) -> list[Comparison]:
    """It stops after a step that fails, since the next would start from wrong state."""
    comparisons: list[Comparison] = []
    for _ in range(STEPS):
        if all(each.passed for each in comparisons):
            comparisons += _compare_step(executable, reference, rules, loss_only)
    return comparisons


def _compare_step(executable: Executable, reference: Reference, rules: Rules, loss_only: bool) -> list[Comparison]:
    step = reference.step
    rate = RATES[step.optimizer.name] if step.optimizer else 0.0
    read = executable.read_state()
    # What the device cannot read back, the reference carries on by itself.
    carried = _unread(read, reference.live_state())
    known_slots = {name: tensor for name, tensor in read.slots.items() if name in reference.live_state().slots}
    before = State({**read.weights, **carried.weights}, {**known_slots, **carried.slots}, read.step)

    wanted = set(step.trainable())

    def run_reference(rounding: Rounding | None) -> tuple[Tensors, State]:
        reference.write_state(before)
        return reference.run(step.sample, rate, rounding, wanted), reference.live_state()

    def narrow_down(pending: Collection[Subject]) -> None:
        wanted.intersection_update(
            each.name.rpartition(":")[0] if each.kind == "slot" else each.name for each in pending
        )

    [outcome] = executable.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(rate), randomness=False)
    release_free_memory()
    expected_outputs, expected_after = run_reference(None)
    release_free_memory()
    carried = _unread(read, expected_after)
    required = ["loss"] if loss_only else expected_outputs.keys() - {GRADIENT_NORM}
    view = StepView(step, before, expected_after)
    comparisons = compare(
        view.observe(with_missing(outcome.outputs, required), executable.read_state()),
        view.observe(expected_outputs, expected_after),
        (view.observe(*run_reference(rounding)) for rounding in roundings(rules.format)),
        rules,
        resolutions=view.resolutions,
        new_shares=_new_shares(step, before, expected_after),
        always_rerun=rules.format.is_narrow,
        before_rerun=narrow_down,
        when=f" in step {before.step + 1}",
    )
    reference.write_state(carried)  # the reruns have changed it
    return comparisons


def _new_shares(step: Step, before: State, after: State) -> dict[Subject, float]:
    """How much of each parameter's momentum, and so of its change, comes from this step's gradient."""
    spec, shares = step.optimizer, {}
    for name in step.trainable():
        if spec and spec.slots and before.step and (slot := slot_name(name, spec.slots[0])) in before.slots:
            new = after.slots[slot] - (spec.momentum if spec.name == "sgd" else spec.beta1) * before.slots[slot]
            share = min(ratio(float(new.norm()), float(after.slots[slot].norm())), 1.0)
            slots = (Subject("slot", slot_name(name, each)) for each in spec.slots)
            shares.update(dict.fromkeys([Subject("change", name), *slots], share))
            page_out()
    return shares


def _unread(read: State, whole: State) -> State:
    """A copy of the tensors of `whole` that `read` lacks."""
    weights = {name: tensor for name, tensor in whole.weights.items() if name not in read.weights}
    slots = {name: tensor for name, tensor in whole.slots.items() if name not in read.slots}
    return State(snapshot(weights), snapshot(slots))
