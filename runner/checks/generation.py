"""`parity` of generation. Both sides are fed the device's tokens, so a near tie cannot send them different ways."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Iterator, Mapping

from runner.checks.greedy import Run, run_once
from runner.checks.judging import Comparison, Finding, Observed, Rules, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.step_parity import StepView, with_missing
from runner.devices.base import Executable
from runner.protocol.result import Check
from runner.step import State, Step, Tensors, snapshot
from runner.tasks.generation import cache_of

# A device could be right only while its state is read after each step.
UNREAD = "logits of the device's own run"


class Parity:
    """Compares one run of the device after another, until a tensor differs."""

    def __init__(self, prefill: Reference, decode: Reference, decoder: Executable, rules: Rules) -> None:
        self._prefill, self._decode, self._decoder, self._rules = prefill, decode, decoder, rules
        self._compared: dict[str, list[Comparison]] = {}  # by program and label
        self.failed_step: Step | None = None

    def compare(self, run: Run, label: str = "") -> None:
        """`label` tells a reader which prompts these are."""
        if not self.failed_step:
            step = dataclasses.replace(self._prefill.step, sample=run.prompts)
            self._add("prefill", step, _compare_prefill(run, self._prefill, self._rules), label)
        if not self.failed_step:
            found = _compare_decoding(run, self._decoder, self._decode, self._rules)
            self._add("decoding", self._decode.step, found, label)

    def finding(self) -> Finding:
        findings = {name: conclude(found, self._rules) for name, found in self._compared.items()}
        return _together(findings, self._rules)

    def _add(self, program: str, step: Step, comparisons: Iterable[Comparison], label: str) -> None:
        for each in comparisons:
            subject = each.subject._replace(name=each.subject.name + label)
            self._compared.setdefault(program + label, []).append(dataclasses.replace(each, subject=subject))
            if not each.passed:
                self.failed_step = step


def _compare_prefill(run: Run, reference: Reference, rules: Rules) -> list[Comparison]:
    def observe(tensors: Tensors) -> Observed:
        return {Subject("output", key): x.detach for key, x in tensors.items()}

    expected = reference.run(run.prompts)
    reruns = (observe(reference.run(run.prompts, rounding=rounding)) for rounding in roundings(rules.format))
    actual = observe(with_missing(run.prefilled, expected))
    return compare(actual, observe(expected), reruns, rules, always_rerun=rules.format.is_narrow, when=" in prefill")


def _compare_decoding(run: Run, executable: Executable, reference: Reference, rules: Rules) -> Iterator[Comparison]:
    """Takes the run's steps again, and compares their logits and their changes of the cache.

    The reference starts each step from the device's cache. It stops after a step that fails, whose cache is wrong.
    """
    cache = cache_of(run.prefilled)
    executable.write_state(before := State(cache))
    for number, batch in enumerate(run.fed, start=1):

        def run_reference(
            rounding: Rounding | None = None, start: State = before, fed: Tensors = batch
        ) -> tuple[Tensors, State]:
            reference.write_state(start)
            outputs, live = reference.run(fed, rounding=rounding), reference.live_state().weights
            return {**outputs, UNREAD: outputs["logits"]}, State(snapshot({name: live[name] for name in cache}))

        outputs = {**with_missing(run_once(executable, batch)[0], ["logits"]), UNREAD: run.logits[number]}
        after, (expected_outputs, expected) = executable.read_weights(cache), run_reference()
        view = StepView(reference.step, before, expected)
        comparisons = compare(
            view.observe(outputs, State(after)),
            view.observe(expected_outputs, expected),
            (view.observe(*run_reference(rounding)) for rounding in roundings(rules.format)),
            rules,
            resolutions=view.resolutions,
            always_rerun=rules.format.is_narrow,
            when=f" in decoding step {number}",
        )
        yield from comparisons
        if not all(each.passed for each in comparisons):
            return
        before = State({**expected.weights, **after})  # what the device cannot read back, the reference carries on


def of_both_programs(prefill: Finding, decode: Finding, rules: Rules) -> Finding:
    """One finding from those of the same check on each program. The first failure keeps its reason."""
    if prefill.check.passed is None and prefill == decode:
        return prefill
    findings = {"prefill": prefill, "decoding": decode}
    labelled = {
        name: Finding(found.check, [dataclasses.replace(each, when=f" in {name}") for each in found.comparisons])
        for name, found in findings.items()
    }
    whole = _together(labelled, rules)
    check = _first_with(False, findings) or whole.check
    notes = [note for found in findings.values() for note in found.check.notes]
    return Finding(dataclasses.replace(check, notes=list(dict.fromkeys(notes))), whole.comparisons)


def _together(findings: Mapping[str, Finding], rules: Rules) -> Finding:
    """It does not pass unless the check has run on each program."""
    whole = conclude([each for found in findings.values() for each in found.comparisons], rules)
    if whole.check.passed is False:
        return whole
    return Finding(_first_with(None, findings) or whole.check, whole.comparisons)


def _first_with(passed: bool | None, findings: Mapping[str, Finding]) -> Check | None:
    for name, found in findings.items():
        if found.check.passed is passed:
            return dataclasses.replace(found.check, reason=f"in {name}, {found.check.reason}")
    return None
