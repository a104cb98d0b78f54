"""`replacement`: it really runs, and it draws the random numbers that its original draws.

The other checks compare the two with their randomness off, and would pass an original against itself.
"""

from __future__ import annotations

import dataclasses
from typing import Sequence

from runner.checks.judging import Finding
from runner.checks.randomness.draws import Draw, find_draws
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
        if complaint := _other_randomness(original.for_modes, replacement):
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


def _other_randomness(original: Reference, replacement: Reference) -> str | None:
    if original.is_random != replacement.is_random:
        return f"only the {'original' if original.is_random else 'replacement'} draws random numbers"
    if not original.is_random or replacement.stays_random:  # a kernel's own draws cannot be seen
        return None
    draws = {"original": find_draws(original), "replacement": find_draws(replacement)}
    for side, other in (("original", "replacement"), ("replacement", "original")):
        for draw in draws[side]:
            if not any(_is_alike(draw, each) for each in draws[other]):
                found = f"{draw.kind} with a keep rate of {draw.rate:.3g} in {draw.module or 'the model'}"
                return f"the {side} has {found}, and the {other} has none like it"
    return None


def _is_alike(one: Draw, other: Draw) -> bool:
    """A fused module may do what one of its parts did, and with another operator."""
    shorter, longer = sorted((f"{each.module}.".lstrip(".") for each in (one, other)), key=len)
    are_siblings = one.module.rpartition(".")[0] == other.module.rpartition(".")[0]
    return abs(one.rate - other.rate) < 1e-6 and (longer.startswith(shorter) or are_siblings)
