"""A function or a module against its original, without a step around them.

`sides` calls each, and `probing` finds what to compare. `original` makes a reference of the one, and `compiled`
puts the other on a device. `hard_inputs` makes further inputs, and `judging` compares the two on each.
`systematic` looks for errors below the rounding of 16 bits, and `shapes` goes through further samples.
"""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import Path

import torch

from runner.checks.judging import Finding, Rules, conclude
from runner.checks.log import CheckLog
from runner.checks.pair.compiled import CompiledCandidate
from runner.checks.pair.hard_inputs import hard_cases
from runner.checks.pair.judging import PairJudge
from runner.checks.pair.original import Original
from runner.checks.pair.probing import Pair, Probed, probe
from runner.checks.pair.shapes import PairShapes
from runner.checks.pair.sides import Incoming, Run
from runner.checks.pair.systematic import systematic_errors
from runner.formats import FORMATS, HALF_TYPES, Format
from runner.reference.rounding import WIDENED


def check(
    pair: Pair, checks: CheckLog, folder: Path, *, seed: int, tolerance: float | None, hard_inputs: bool
) -> list[str]:
    """Records `replacement`, `parity`, `shapes` and `hard_inputs`. Returns what a compiler has left to others."""
    checks.record("replacement", (probed := probe(pair)).finding)
    if not probed.finding.check.passed:
        return []
    original, rules = Original(probed.original, pair.sample), Rules(_format_of(pair, probed), tolerance)
    drawn = Incoming(seed)
    with ExitStack() as stack:
        run: Run = probed.candidate.results
        compiled = None
        if not pair.is_eager:
            compiled = stack.enter_context(closing(CompiledCandidate(probed.candidate, pair, drawn)))
            compiled.compile(outputs := {key: original.first.outputs[key] for key in probed.returned}, rules, folder)
            run = compiled.runner(pair.arguments, outputs)
        fallbacks = compiled.fallbacks if compiled else []
        judge = PairJudge(original, run, probed.keys, rules, drawn)
        checks.record("parity", parity := judge.on_sample(pair.sample).noting(_on_precision(original)))
        if pair.others and parity.check.passed is False:
            checks.record("shapes", Finding.not_due("the sample itself fails"))
        elif pair.others:
            checks.record("shapes", (shapes := PairShapes(pair, probed, judge, compiled)).check(folder))
            fallbacks = list(dict.fromkeys([*fallbacks, *shapes.fallbacks]))
        if not hard_inputs:
            finding = Finding.not_due("hard_inputs=False")
        elif parity.check.passed is False:
            finding = Finding.not_due("the sample itself fails")
        else:
            finding = judge.on_hard_inputs(hard_cases(pair.arguments, _movable_weights(probed), rules.format, seed))
            can_widen = (
                pair.is_eager and pair.device.arithmetic in ("fp32", "tf32") and rules.format in HALF_TYPES.values()
            )
            if finding.check.passed and can_widen and tolerance is None:
                errors = systematic_errors(probed.candidate, original, pair.sample, probed.keys, drawn)
                finding = conclude(errors, rules).noting(finding.check.notes) if errors else finding
        checks.record("hard_inputs", finding)
    return fallbacks


def _format_of(pair: Pair, probed: Probed) -> Format:
    """The coarsest of the device's, the arguments' and the weights'."""
    tensors = *pair.sample.tensors.values(), *probed.candidate.side.parameters(), *probed.candidate.captured.values()
    halves = [HALF_TYPES[x.dtype] for x in tensors if x.dtype in HALF_TYPES]
    return min([FORMATS[pair.device.arithmetic], *halves], key=lambda each: each.bits)


def _on_precision(original: Original) -> list[str]:
    if original.dtype == torch.float64:
        return []
    return [f"the reference runs only in {'float32' if original.dtype else 'its own types'}"]


def _movable_weights(probed: Probed) -> dict[str, torch.nn.Parameter]:
    """None that a function has captured, since that is the caller's own tensor."""
    if probed.candidate.captured or probed.original.captured:
        return {}
    shared = dict(probed.original.side.module.named_parameters())
    own = probed.candidate.side.module.named_parameters()
    return {name: p for name, p in own if name in shared and p.dtype in WIDENED}
