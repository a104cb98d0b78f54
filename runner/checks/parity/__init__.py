"""`parity`: the job's own program against the reference. Each file has the check for one mode."""

from __future__ import annotations

from runner.checks.given import Given
from runner.checks.judging import Finding
from runner.checks.parity import inference, training


def check(given: Given) -> Finding:
    """On the step's sample."""
    return training.check(given) if given.step.training else inference.check(given)
