"""`evaluation`: the inference program that measures a training run's accuracy, on the trained weights."""

from __future__ import annotations

from typing import Iterable, Mapping

from torch import Tensor

from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, conclude
from runner.checks.parity.inference import Predicted, compare_batch
from runner.reference import ReferenceState

BATCHES = 2  # of each evaluation. The second shows a program that has kept the first


def check(given: Given, weights: Mapping[str, Tensor], predicted: Iterable[Predicted], steps: int) -> Finding:
    """`given` is for that program, and `predicted` has the first batches of its evaluation after `steps` steps."""
    if given.reference.is_random:
        return Finding.not_due("the model draws random numbers in evaluation too")
    comparisons: list[Comparison] = []
    state = ReferenceState(weights)
    for number, each in enumerate(predicted, start=1):
        when = f" in batch {number} of the evaluation after step {steps}"
        found, _, state = compare_batch(given, state, each, when, is_first=number == 1)
        comparisons += found
    return conclude(comparisons, given.rules)
