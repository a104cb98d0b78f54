"""`parity` of generation. Both sides are fed the device's tokens, so a near tie cannot send them different ways."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Iterator, Mapping

from runner.checks.changes import StepView, with_missing
from runner.checks.given import Given
from runner.checks.greedy import Run, run_once
from runner.checks.judging import Comparison, Finding, Judge, Observed, Rules, Subject, compare, conclude
from runner.protocol.result import Check
from runner.reference import ReferenceState, Taken
from runner.reference.rounding import roundings
from runner.step import State, Tensors, snapshot
from runner.tasks.generation import cache_of

# A device could be right only while its state is read after each step.
UNREAD = "logits of the device's own run"


def check(decode: Given, prefill: Given, runs: Iterable[tuple[Run, str]]) -> Finding:
    """Takes all runs, and compares them until a tensor differs. Each comes with a label for its prompts."""
    compared: dict[str, list[Comparison]] = {}  # by program and label
    failed_step = None
    for run, label in runs:
        programs = [
            ("prefill", dataclasses.replace(prefill.step, sample=run.prompts), _compare_prefill(prefill, run)),
            ("decoding", decode.step, _compare_decoding(decode, run)),
        ]
        for program, step, comparisons in programs:
            for each in () if failed_step else comparisons:
                subject = each.subject._replace(name=each.subject.name + label)
                compared.setdefault(program + label, []).append(dataclasses.replace(each, subject=subject))
                failed_step = failed_step if each.passed else step
    whole = _together({name: conclude(found, prefill.rules) for name, found in compared.items()}, prefill.rules)
    return dataclasses.replace(whole, failed_step=failed_step)


def _compare_prefill(given: Given, run: Run) -> Iterator[Comparison]:
    def observe(tensors: Tensors) -> Observed:
        return {Subject("output", key): x.detach for key, x in tensors.items()}

    reference, rules, start = given.reference, given.rules, ReferenceState({})
    expected = reference.run(start, run.prompts).outputs
    reruns = (observe(reference.run(start, run.prompts, rounding=each).outputs) for each in roundings(rules.format))
    actual = observe(with_missing(run.prefilled, expected))
    always_rerun = rules.format.is_narrow
    yield from compare(actual, observe(expected), reruns, rules, always_rerun=always_rerun, when=" in prefill")


def _compare_decoding(given: Given, run: Run) -> Iterator[Comparison]:
    """Takes the run's steps again. It stops after a step that fails, whose cache is wrong."""
    cache = cache_of(run.prefilled)
    given.program.write_state(State(cache))
    state = ReferenceState(cache)
    for number in range(1, len(run.logits)):
        comparisons, state = _compare_token(given, run, number, state)
        yield from comparisons
        if not all(each.passed for each in comparisons):
            return


def _compare_token(
    given: Given, run: Run, number: int, before: ReferenceState
) -> tuple[list[Comparison], ReferenceState]:
    """The logits, and the change of the cache. The reference goes on from the device's cache."""
    reference, rules, batch = given.reference, given.rules, run.fed[number - 1]
    outputs = {**with_missing(run_once(given.program, batch)[0], ["logits"]), UNREAD: run.logits[number]}
    read, cache = given.program.live_state().weights, cache_of(run.prefilled)
    after = State(snapshot({name: read[name] for name in cache if name in read}))
    expected = reference.run(before, batch)
    view = StepView(given.step, before, expected.state, reference.place)

    def observe(taken: Taken) -> Observed:
        return view.observe({**taken.outputs, UNREAD: taken.outputs["logits"]}, taken.state)

    when = f" in decoding step {number}"
    judge = Judge(view.observe(outputs, after), observe(expected), rules, slack=view.resolution, when=when)
    reruns = (observe(reference.run(before, batch, rounding=each)) for each in roundings(rules.format))
    return judge.settle(reruns, always_rerun=rules.format.is_narrow), expected.state.following(after)


def of_both_programs(prefill: Finding, decode: Finding, rules: Rules) -> Finding:
    """One finding from those of the same check on each program. The first failure keeps its reason."""
    if prefill.check.passed is None and prefill == decode:
        return prefill
    findings = {"prefill": prefill, "decoding": decode}
    whole = _together({name: _labelled(found, name) for name, found in findings.items()}, rules)
    check = _first_with(False, findings) or whole.check
    if prefill.check.passed and decode.check.passed and not check.passed:  # neither had a tensor to judge
        check = prefill.check
    notes = [note for found in findings.values() for note in found.check.notes]
    check = dataclasses.replace(check, notes=list(dict.fromkeys(notes)))
    return Finding(check, whole.comparisons, prefill.failed_step or decode.failed_step)


def _labelled(found: Finding, program: str) -> Finding:
    comparisons = [dataclasses.replace(each, when=f"{each.when} in {program}") for each in found.comparisons]
    return Finding(found.check, comparisons)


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
