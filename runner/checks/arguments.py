"""`arguments`: what the job's own program does to its arguments, and the types of its outputs.

The device's latest step and the reference's first call show whether either touches an argument. Most models do not,
and then nothing more is run.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Observed, Subject, compare, conclude
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.devices.deterministic import without_randomness
from runner.devices.effects import Effects
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.places import AUTOCAST
from runner.errors import InvalidInput, listing
from runner.host import layouts
from runner.measuring import measure
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.reference import DRIFT, Reference, ReferenceState
from runner.reference.rounding import Rounding, roundings
from runner.step import GRADIENT_NORM, State, Step, Tensors

TYPES_AGREE = "the outputs have the right types"
UNTOUCHED = f"{TYPES_AGREE}, and no argument is changed or shares memory with one"
EFFECTS_AGREE = f"{TYPES_AGREE}, and the step does to its arguments what eager PyTorch does"
CHANGES_TOO_MUCH = "the device changes argument {}, which eager PyTorch leaves as it is"
OVERLAPPING = " in a program that was compiled for separate arguments and then given ones that overlap"


def check(given: Given) -> Finding:
    program = _own_program(given)
    finding = _check_program(given, program)
    return finding if given.executable in (program, None) else finding.noting(["checked on a second program"])


def require_overlap_kept(reference: Reference, program: Executable) -> None:
    """Refuses a sample whose overlap matters, where one side would lose it. Parity would blame the device."""
    sample = reference.step.sample
    sharing = layouts.sharing_memory(sample)
    if _sees_effects(reference, program) or not (sharing and reference.traits.touched):
        return
    if reference.stays_random or reference.traits.drifts:  # any two calls differ
        return
    on_host = Reference(reference.step)
    together, apart = (on_host.run(ReferenceState({}), each).outputs for each in (sample, layouts.copy_apart(sample)))
    if any(measure(apart[key], x).error > DRIFT for key, x in together.items()):
        side = "the reference's device" if program.takes_views else "this device"
        raise InvalidInput(
            f"the arguments {listing(sharing)} share memory, and the model's outputs depend on that, since it changes "
            f"one in place. But {side} gets a separate copy of each. Clone them in the sample, or change none in place"
        )


def _own_program(given: Given) -> Executable:
    """The job's own, unless a further step would cost more than it can show, or could not be undone."""
    own, step = given.executable, given.step
    can_undo = given.can_reset or not step.training
    return own if own and own.takes_views and can_undo else given.program


def _sees_effects(reference: Reference, program: Executable) -> bool:
    return program.takes_views and reference.place.type not in layouts.WITHOUT_ADDRESSES


def _check_program(given: Given, program: Executable) -> Finding:
    types = program.last_output_types()
    if types is None:
        types = {key: x.dtype for key, x in _take_step(program, given.step).items()}
    if complaint := _wrong_type(given, types) or _overwritten_sample(given.reference):
        return Finding(Check(False, reason=complaint))
    touched = given.reference.traits.touched
    if not (_sees_effects(given.reference, program) and program.effects):
        note = f"not compared, since one side works on copies: the model changes or returns {listing(touched)}"
        return Finding(Check(True, reason=TYPES_AGREE, notes=[note] if touched else []))
    if not (touched or program.effects.touched()):
        return Finding(Check(True, reason=UNTOUCHED))
    return _compare_effects(given, program)


def _wrong_type(given: Given, types: dict[str, torch.dtype]) -> str | None:
    for key, x in given.reference.traits.outputs.items():
        if key in types and types[key] not in given.output_types(x.dtype):
            found, expected = (str(each).rpartition(".")[2] for each in (types[key], x.dtype))
            return f"output {key} is of type {found}, and should be {expected}"
    return None


def _overwritten_sample(reference: Reference) -> str | None:
    """A device that borrows the host's memory may write to it. Both sides then read the same wrong values."""
    changed = Effects(reference.traits.sample, reference.step.sample).changed()
    if only_here := [key for key in changed if key not in reference.traits.touched]:
        return CHANGES_TOO_MUCH.format(listing(only_here))
    return None


def _take_step(program: Executable, step: Step) -> Tensors:
    """On the sample. The program's state stays as it was."""
    with program.restoring_state(like=step):
        [outcome] = program.run(BatchSource.repeating(step.sample), 1, schedule=Schedule(0.0), randomness=False)
    return outcome.outputs


def _effects_of(program: Executable, step: Step) -> Effects:
    _take_step(program, step)
    assert program.effects
    return program.effects


def _effects_in_eager(given: Given, autocast: torch.dtype | None, *, is_random: bool) -> Effects:
    """With the device's autocast, under which `x.to(hidden.dtype)` may be a copy of `x`, and not `x` itself."""
    own = given.reference.copy()
    arithmetic: Any = next((name for name, dtype in AUTOCAST.items() if dtype == autocast), "fp32")
    eager = EagerExecutable(own if is_random else without_randomness(own), given.reference.place, arithmetic)
    return _effects_of(eager, given.step)


def _compare_effects(given: Given, program: Executable) -> Finding:
    actual = _effects_of(program, given.step)
    is_random = program is not given.program  # the second program is the one without randomness
    expected = _effects_in_eager(given, actual.autocast, is_random=is_random)
    if complaint := _wrong_effect(actual, expected):
        return Finding(Check(False, reason=complaint))
    comparisons = _compare_changes(given, expected.written()) if expected.written() else []
    finding = conclude(comparisons, given.rules)
    if finding.check.passed is None and any(each.measured.size for each in comparisons):
        finding = finding.noting([str(finding.check.reason)])  # they were too noisy to judge
    if finding.check.passed is not False:
        finding = Finding(dataclasses.replace(finding.check, passed=True, reason=EFFECTS_AGREE), comparisons)
    # torch itself does not promise a view: dropout in inference returns its input only when it is not compiled.
    copied = sorted(expected.shared() - actual.shared())
    notes = [f"output {output} is a copy of argument {key}, where eager PyTorch has a view" for output, key in copied]
    if comparisons and program is not given.program:
        notes.append("the arguments' values were compared on a second program")
    return finding.noting(notes)


def _wrong_effect(actual: Effects, expected: Effects) -> str | None:
    written = expected.written()
    if only_here := [key for key in actual.changed() if key not in written]:
        return CHANGES_TOO_MUCH.format(listing(only_here))
    if lost := [key for key in expected.changed() if key not in actual.written()]:
        return f"the device leaves argument {listing(lost)} as it is, which eager PyTorch changes"
    if added := actual.shared() - expected.shared():
        return "output {} shares memory with argument {} on the device, and not in eager PyTorch".format(*min(added))
    if copied := [(output, key) for output, key in expected.shared() - actual.shared() if key in written]:
        return "output {} shares memory with argument {} in eager PyTorch, and not on the device".format(*min(copied))
    return None


def _compare_changes(given: Given, written: list[str]) -> list[Comparison]:
    """A compiler may reuse a program for arguments that overlap, so one for separate arguments is tried too."""
    step, program = given.step, given.program
    comparisons = _compare_step(given, program, written)
    if not set(written) & set(layouts.sharing_memory(step.sample)):
        return comparisons
    apart = dataclasses.replace(step, sample=layouts.copy_apart(step.sample))
    with given.compile(without_randomness(apart) if given.reference.is_random else apart, "arguments", "") as other:
        return comparisons + _compare_step(given, other, written, OVERLAPPING)


def _compare_step(given: Given, program: Executable, written: list[str], when: str = "") -> list[Comparison]:
    """With `when` the program is not one that parity has judged, so its outputs are compared too."""
    step, state = given.step, State(program.live_state().weights).copy(like=given.step)

    def observe(side: Executable) -> Observed:
        outputs = _take_step(side, step)
        assert side.effects
        tensors = {Subject("argument", key): side.effects.arguments[key] for key in written}
        if when:
            tensors.update({Subject("output", key): x for key, x in outputs.items() if key != GRADIENT_NORM})
        return {subject: x.detach for subject, x in tensors.items()}

    def on_reference(rounding: Rounding | None = None) -> Observed:
        eager = given.reference.executable(rounding)
        eager.write_state(state)
        return observe(eager)

    rules = given.rules
    reruns = map(on_reference, roundings(rules.format))
    return compare(observe(program), on_reference(), reruns, rules, always_rerun=rules.format.is_narrow, when=when)
