"""Judging the update of the job's own program, where that is a torch optimizer: compiled, on the host, or custom.

The reference's optimizer is given the device's state and the very gradients that the device's optimizer got. So no
error of a gradient is amplified, as it would be by a sign or by an orthogonalization.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Iterator, Mapping, NamedTuple

import torch
from torch import Tensor

from runner.checks.changes import MISSING, update_subject
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Judge, Observed, Resolution, Rules, Slack, Subject, conclude
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.devices.pytorch.optimizer_state import ROOT, comparable
from runner.devices.pytorch.optimizers import on_plain_path, rate_unit
from runner.errors import listing
from runner.protocol.optimizer import Schedule
from runner.reference.rounding import Widened, format_of, roundings
from runner.reference.whole_update import seeded_gradients, updated
from runner.step import State, Step, Tensors, snapshot

log = logging.getLogger(__name__)

OWN_FAULT = " (against the optimizer without fused and foreach; the optimizer is at fault, not the device)"


class Call(NamedTuple):
    size: float  # of the gradients' elements
    rate: float | None = None  # of the group with the largest. None leaves each group its own
    is_first: bool = False  # the optimizer is reset before it


# A compiled step is compiled again at the first other rate. The calls after that use both programs in turn.
CALLS = (
    Call(0.0),  # only the weight decay acts
    Call(0.0, 0.11),  # and at the job's own rate, that may be too small to change a weight
    Call(1e-8),  # beside Adam's eps
    Call(1e-2),
    Call(1e-2, 0.013),
    Call(1e-1, 0.0037),
    Call(1e-2),  # some optimizers change their rule after five steps, as RAdam does
    Call(1e-3, 0.029),
    Call(1e-2, 0.013, is_first=True),  # as under a schedule. A first step may have a program of its own
)


def applies(given: Given) -> bool:
    spec = given.step.optimizer
    return bool(spec and spec.is_custom) or (given.executable or given.program).update_site in ("compiled", "host")


def check(given: Given) -> Finding:
    """The program takes whole steps, and its gradients are overwritten before each update."""
    step, program = given.step, given.executable or given.program
    assert step.optimizer
    unit = rate_unit(step)
    comparisons: list[Comparison] = []
    moved: list[Comparison] = []  # the changes in calls with gradients
    changes = set(map(update_subject, step.trainable()))
    with program.restoring_state(like=step) as original:
        for number, call in enumerate(CALLS):
            program.write_state(original if call.is_first else State(original.weights, step=program.live_state().step))
            before = program.live_state().copy(like=step)
            rate = step.optimizer.lr if call.rate is None else call.rate / unit
            gradients = _take_step(program, step.sample, seeded_gradients(step.trainable(), number, call.size), rate)
            found = compare_update(given, before, program.live_state(), gradients, rate, f" in call {number + 1}")
            if any(each.measured.expects_nan for each in found):  # as with zero gradients in float16
                program.write_state(before)
                continue
            comparisons += found
            moved += [each for each in found if call.size and each.subject in changes and each.measured.size]
            if not all(each.passed for each in found):
                break
    finding = conclude(comparisons, _rules(given))
    judged = {each.subject for each in moved if each.judged}
    hidden = {each.subject for each in moved} - judged
    if finding.check.passed is False or (judged and len(judged) >= len(hidden)):
        return finding
    if not moved:
        return Finding.not_run("in eager PyTorch the optimizer changes no weight, or gives a NaN")
    return Finding.not_run(f"rounding or the optimizer's random numbers could hide a fault in {listing(hidden)}")


def compare_update(
    given: Given, before: State, after: State, gradients: Mapping[str, Tensor], rate: float, when: str
) -> list[Comparison]:
    """`after` is what the device has made of `before` and `gradients`."""
    found = _compare_with(given.step, given, before, after, gradients, rate, when)
    if not all(each.passed for each in found) or not (plain := on_plain_path(given.step)):
        return found
    # The reference has run the same fused kernel, so it shares that kernel's faults. The plain loop does not.
    try:
        others = _compare_with(plain, given, before, after, gradients, rate, when + OWN_FAULT)
    except Exception:  # it may have no such loop, or keep other state there
        log.info("The optimizer's plain loop could not be compared", exc_info=True)
        return found
    # The optimizer's own attributes, unlike what it keeps for each parameter, may depend on the path.
    shared = {update_subject(name) for name in [*after.weights, *after.slots] if not name.startswith(ROOT)}
    return [each for each in others if each.subject in shared and not each.passed] or found


def _compare_with(
    step: Step, given: Given, before: State, after: State, gradients: Mapping[str, Tensor], rate: float, when: str
) -> list[Comparison]:
    place, rules = given.reference.place, _rules(given)
    expected = updated(step, place, before, gradients, rate)

    def change(name: str, state: State) -> Tensor:
        return state.weights[name].to(place) - before.weights[name].to(place)

    def observe(state: State, other: State) -> Observed:
        changes = {update_subject(name): functools.partial(change, name, state) for name in expected.weights}
        slots = comparable(state.slots, other.slots)
        return {**changes, **{update_subject(key): x.to(place).detach for key, x in slots.items()}}

    def slack(subject: Subject) -> Slack:
        return Slack(Resolution.of(expected.weights[names[subject]])) if subject in names else Slack()

    def reruns() -> Iterator[Observed]:
        """Each has another seed, so an optimizer's own random numbers count as noise."""
        # A compiler may also round less often than eager PyTorch, and Muon's change is then smaller.
        wide = [] if rules.format.is_narrow else [Widened(torch.float32)]
        for number, rounding in enumerate([*roundings(rules.format), *wide], start=1):
            reseeded = dataclasses.replace(step, seed=(step.seed + number) % 2**32)
            yield observe(updated(reseeded, given.reference.for_modes.place, before, gradients, rate, rounding), after)

    names, wanted = {update_subject(name): name for name in expected.weights}, observe(expected, after)
    actual = {**dict.fromkeys(wanted, MISSING.detach), **observe(after, expected)}
    return Judge(actual, wanted, rules, slack=slack, when=when).settle(reruns())


def _take_step(program: Executable, batch: Tensors, gradients: Tensors, rate: float) -> Tensors:
    """Returns the gradients that the optimizer got. A parameter that had none still has none."""
    used: Tensors = {}

    def overwrite(own: Tensors) -> None:
        with torch.no_grad():
            for name, gradient in own.items():
                gradient.copy_(gradients[name])
        used.update(snapshot(own))  # two may share their memory

    with program.showing_gradients(overwrite):
        list(program.run(BatchSource.repeating(batch), 1, schedule=Schedule(rate), randomness=False))
    return used


def _rules(given: Given) -> Rules:
    """The update runs outside autocast, in the weights' own type. An optimizer's own casts show in the reruns."""
    arithmetic = format_of(given.step, "tf32" if given.rules.format.name == "tf32" else "fp32")
    return dataclasses.replace(given.rules, format=arithmetic)
