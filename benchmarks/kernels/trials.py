"""Applies our check and the peers' rules to one case."""

from dataclasses import dataclass

import runner
from benchmarks.kernels.cases import Case
from benchmarks.kernels.peers import RULES
from runner.api.checked import Checked

OURS = "runner.check"
SAMPLE_ALONE = "runner.check, hard_inputs=False"


@dataclass(frozen=True)
class Outcome:
    case: Case
    accusers: set[str]  # the rules that failed it
    message: str | None
    skipped: int


def run_trial(case: Case) -> Outcome:
    checked = _check(case, hard_inputs=True)
    accusers = {name for name, passes in RULES.items() if not passes(case)}
    if not checked:
        accusers.add(OURS)
        if not _check(case, hard_inputs=False):  # what passes in full has passed on the sample
            accusers.add(SAMPLE_ALONE)
    return Outcome(case, accusers, checked.message, len(checked.skipped))


def _check(case: Case, *, hard_inputs: bool) -> Checked:
    (sample,) = case.samples(1)
    reference = case.kernel.reference
    return runner.check(case.candidate(), sample, reference=reference, seed=case.seed, hard_inputs=hard_inputs)
