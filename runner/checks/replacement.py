"""`replacement`: it really runs, and it draws as many random numbers as its original.

The other checks compare the two with their randomness off, and would pass an original against itself.
"""

from __future__ import annotations

import dataclasses
from typing import Sequence

from runner.checks.judging import Finding
from runner.checks.randomness.tally import Tally
from runner.errors import listing
from runner.host.seeding import seeded
from runner.protocol.result import Check
from runner.reference import Reference
from runner.reference.footprint import footprint

UNCHANGED = "it changes nothing: the same lines of code call the same operators as in the original"
RUNS = "other code runs than in the original"


def check(sides: Sequence[tuple[Reference, Reference]], left_out: Sequence[str] = ()) -> Finding:
    """`sides` has the original and the replacement of each program. `left_out` are outputs of the original alone."""
    for original, replacement in sides:
        if complaint := _other_randomness(original, replacement):
            return Finding(Check(False, reason=complaint))
    if not any(_differs(*each) for each in sides):
        return Finding.not_run(UNCHANGED)
    notes = [f"it returns the loss without {listing(left_out)}"] if left_out else []
    return Finding(Check(True, reason=RUNS, notes=notes))


def may_be_fused(output: str) -> bool:
    """Whether a fused loss may leave it out: the logits, or what follows the loss in a tuple."""
    return "logits" in output or output.startswith("output.")


def _differs(original: Reference, replacement: Reference) -> bool:
    """In the replacement's place, since torch chooses other operators in another."""
    footprints = set()
    for side in (dataclasses.replace(replacement, step=original.step), replacement):
        with seeded(side.step.seed):
            footprints.add(footprint(side))
    return len(footprints) > 1


def draws_otherwise(original: Reference, replacement: Reference) -> bool:
    """Whether the two cannot be compared, since their randomness cannot be switched off alike."""
    if not (original.is_random and replacement.is_random):
        return False
    return replacement.stays_random or not _tally(replacement).is_comparable(_tally(original))


def _other_randomness(original: Reference, replacement: Reference) -> str | None:
    if original.is_random != replacement.is_random:
        return f"only the {'original' if original.is_random else 'replacement'} draws random numbers"
    if not original.is_random or draws_otherwise(original, replacement):
        return None
    return _tally(replacement).difference(_tally(original))


def _tally(side: Reference) -> Tally:
    with seeded(side.step.seed):
        side.call(own := side.copy(), own.split(own.sample)[0], tally := Tally())
    return tally
