"""`layers` for a quantized file. The device shows all its codes, and the plain computation goes on from them.

So each stretch between two tensors of codes is judged by itself, and a code that flips does not blur the next ones.
"""

from __future__ import annotations

import dataclasses
from typing import cast

from runner.checks.given import Given, ProgramFails
from runner.checks.greedy import run_once
from runner.checks.judging import Comparison, Finding, Observed, Subject, compare, conclude
from runner.checks.layers import tie_to_the_job
from runner.devices.base import Executable
from runner.onnx_file.plain import CODES, EXACT, NEAREST, Plainly
from runner.reference import Reference, ReferenceState
from runner.reference.rounding import roundings
from runner.step import Step, Tensors


def check(given: Given) -> Finding:
    try:
        graph, judge = cast(Plainly, given.step.module).with_codes()
    except LookupError as error:
        raise ProgramFails(str(error)) from error
    sample = given.failed_batch or given.step.sample
    with given.compile(dataclasses.replace(given.step, graph=graph), "layers", "codes") as program:
        comparisons, outputs = _compare(given, program, judge, sample, "")
        if given.second and all(each.passed for each in comparisons):
            comparisons += _compare(given, program, judge, given.second.batch, " on another input")[0]
    finding = conclude(comparisons, given.rules)
    if wrong := [each.subject.module for each in comparisons if not each.passed and each.subject.module]:
        return finding.adding(f"The first wrong codes are those after the node {wrong[0]}")
    return finding.noting(tie_to_the_job(given, outputs) if given.agrees else [])


def _compare(
    given: Given, program: Executable, judge: Plainly, batch: Tensors, when: str
) -> tuple[list[Comparison], Tensors]:
    """Also returns the program's outputs other than the codes."""
    outputs = dict(run_once(program, batch)[0])
    batch = {**batch, **{CODES + name: outputs.pop(CODES + name) for name in judge.makers}}
    reference, state = Reference(Step(judge, batch)), ReferenceState({})

    def observe(plain: Tensors, prefix: str, of_model: Tensors) -> Observed:
        codes = {Subject("output", name, node, "forward"): plain[prefix + name] for name, node in judge.makers.items()}
        tensors = codes | {Subject("output", key): of_model[key] for key in outputs}
        return {subject: x.detach for subject, x in tensors.items()}

    plain = reference.run(state, batch).outputs
    reruns = (reference.run(state, batch, rounding=each).outputs for each in roundings(given.rules.format))
    sides = observe(plain, NEAREST, outputs), observe(plain, EXACT, plain)
    return compare(*sides, (observe(each, EXACT, each) for each in reruns), given.rules, when=when), outputs
