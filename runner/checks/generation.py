"""`parity` of generation. Both sides are fed the reference's tokens, so a near tie cannot send them different ways."""

from __future__ import annotations

import dataclasses
from typing import Iterator, Mapping, Sequence

from torch import Tensor

from runner.checks.judging import Comparison, Finding, Observed, Rules, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.step_parity import StepView, with_missing
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.step import State, Tensors, snapshot

# A device could be right only while its state is read after each step.
UNREAD = "logits of the device's own run"


def run_once(executable: Executable, batch: Tensors) -> tuple[Tensors, float]:
    [outcome] = executable.run(BatchSource.repeating(batch), 1, randomness=False)
    return outcome.outputs, outcome.seconds


def compare_prefill(outputs: Tensors, reference: Reference, rules: Rules, batch: Tensors) -> list[Comparison]:
    def observe(tensors: Tensors) -> Observed:
        return {Subject("output", key): x.detach for key, x in tensors.items()}

    expected = reference.run(batch)
    reruns = (observe(reference.run(batch, rounding=rounding)) for rounding in roundings(rules.format))
    actual = observe(with_missing(outputs, expected))
    return compare(actual, observe(expected), reruns, rules, always_rerun=rules.format.is_narrow, when=" in prefill")


def compare_decoding(
    executable: Executable,
    reference: Reference,
    rules: Rules,
    cache: Tensors,
    batches: Sequence[Tensors],
    own_logits: Mapping[int, Tensor],
) -> Iterator[Comparison]:
    """Each step's logits, and its change of the cache. The reference starts each step from the device's cache.

    `own_logits` are from the device's own run, by step, for as long as that had the reference's tokens.
    It stops after a step that fails, since the next would start from a wrong cache.
    """
    executable.write_state(before := State(cache))
    for number, batch in enumerate(batches):

        def run_reference(
            rounding: Rounding | None = None, start: State = before, fed: Tensors = batch
        ) -> tuple[Tensors, State]:
            reference.write_state(start)
            outputs, live = reference.run(fed, rounding=rounding), reference.live_state().weights
            return {**outputs, UNREAD: outputs["logits"]}, State(snapshot({name: live[name] for name in cache}))

        outputs = with_missing(run_once(executable, batch)[0], ["logits"])
        if number in own_logits:
            outputs[UNREAD] = own_logits[number]
        after, (expected_outputs, expected) = executable.read_weights(cache), run_reference()
        view = StepView(reference.step, before, expected)
        comparisons = compare(
            view.observe(outputs, State(after)),
            view.observe(expected_outputs, expected),
            (view.observe(*run_reference(rounding)) for rounding in roundings(rules.format)),
            rules,
            resolutions=view.resolutions,
            always_rerun=rules.format.is_narrow,
            when=f" in decoding step {number + 1}",
        )
        yield from comparisons
        if not all(each.passed for each in comparisons):
            return
        before = State({**expected.weights, **after})  # what the device cannot read back, the reference carries on


def of_both_programs(prefill: Finding, decode: Finding, rules: Rules) -> Finding:
    """One finding from those of the same check on each program. A failure, or the reason not to run, is kept."""
    findings = {"prefill": prefill, "decoding": decode}
    comparisons = [
        dataclasses.replace(each, when=f" in {name}") for name, found in findings.items() for each in found.comparisons
    ]
    if not comparisons:
        return prefill
    notes = [note for found in findings.values() for note in found.check.notes]
    notes += [
        f"not run for {name}: {found.check.reason}" for name, found in findings.items() if found.check.passed is None
    ]
    check = conclude(comparisons, rules).check
    for name, found in reversed(findings.items()):
        if found.check.passed is False:
            check = dataclasses.replace(found.check, reason=f"in {name}, {found.check.reason}")
    return Finding(dataclasses.replace(check, notes=list(dict.fromkeys(notes))), comparisons)
