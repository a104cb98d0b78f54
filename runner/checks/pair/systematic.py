"""A wrong formula whose error is smaller than the rounding of 16 bits, such as a variance over n - 1.

Most kernels take float32 too, where such an error stands out. It counts only if it is no rounding within the kernel,
and if the results in 16 bits have it as well.
"""

from __future__ import annotations

import dataclasses
import logging
import math

import torch
from torch import Tensor

from runner.checks.judging import NOISE_MULTIPLES, Comparison
from runner.checks.pair.original import Original
from runner.checks.pair.sides import Caller, Case, Incoming, Results
from runner.formats import HALF_TYPES
from runner.measuring import dot, measure, norm, ratio

log = logging.getLogger(__name__)

LIMIT = 1e-3  # above the error of a GPU's quick approximations, and of TF32
JITTER = 0.0057  # enough for all roundings to fall anew
WHEN = " in float32, and as much in 16 bits,"


def systematic_errors(
    candidate: Caller, original: Original, sample: Case, keys: list[str], drawn: Incoming
) -> list[Comparison]:
    """Those that fail. It finds none in a kernel that refuses float32."""
    wide = dataclasses.replace(candidate, dtype=torch.float32)
    expected = original.exact.results(sample, keys, drawn)
    try:
        found = wide.results(sample, keys, drawn)
        errors = _errors(found, expected)
    except Exception:
        log.info("The candidate does not run in float32", exc_info=True)
        return []
    suspects = [each for each, error in errors.items() if LIMIT * norm(expected[each]) < norm(error) < math.inf]
    if not suspects:
        return []
    moved = _jittered(sample)
    again = _errors(wide.results(moved, keys, drawn), original.exact.results(moved, keys, drawn))
    in_16_bits = _errors(candidate.results(sample, keys, drawn), expected)
    of_original = _errors(original.as_given.results(sample, keys, drawn), expected)
    comparisons = []
    for subject in suspects:
        error = errors[subject]
        is_smooth = NOISE_MULTIPLES.l2 * norm(again[subject] - error) < norm(error)
        if is_smooth and _holds(in_16_bits[subject], error) and not _holds(of_original[subject], error):
            measured = measure(found[subject], expected[subject])
            comparisons.append(Comparison(subject, measured, LIMIT * measured.size, when=WHEN))
    return comparisons


def _errors(found: Results, expected: Results) -> Results:
    real = {each: x for each, x in expected.items() if x.is_floating_point() and x.element_size() > 1 and x.numel()}
    return {each: (found[each].to(x) - x).nan_to_num(0, 0, 0) for each, x in real.items()}


def _holds(total: Tensor, error: Tensor) -> bool:
    """Rounding is independent of the error, so a fit finds it even far below the noise."""
    return abs(ratio(dot(total, error), dot(error, error)) - 1) < 0.5


def _jittered(sample: Case) -> Case:
    """One factor for a whole tensor keeps any structure that it has."""
    halves = {name: x.float() * (1 - JITTER) for name, x in sample.tensors.items() if x.dtype in HALF_TYPES}
    return Case(sample.title, {**sample.tensors, **halves}, of_incoming=lambda x: x * (1 + JITTER))
