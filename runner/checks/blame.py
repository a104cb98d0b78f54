"""Naming the layers at fault in a finding whose tensors each belong to a module."""

from __future__ import annotations

import dataclasses

from runner.checks.judging import Finding, worst_first
from runner.errors import listing
from runner.step import Step

OUTSIDE = "(loss)"  # in place of a module's name: the code that computes the loss
UNNAMED = {"": "the model", OUTSIDE: "the loss"}


def name_wrong_layers(step: Step, finding: Finding) -> Finding:
    """The reason gives the worst layer with its phase, and a note gives each other one."""
    check, modules = finding.check, dict(step.model.named_modules())
    if check.passed is not False:
        return finding
    reasons: dict[str, str] = {}
    for each in worst_first([each for each in finding.comparisons if not each.passed]):
        name = each.subject.module
        layer = UNNAMED.get(name, name) + ("" if name == OUTSIDE else f" ({type(modules[name]).__name__})")
        reasons.setdefault(f"{layer} {each.subject.phase}", each.complaint())
    first, *others = (f"{layer}: {complaint}" for layer, complaint in reasons.items())
    reason = first + (f"; also wrong: {listing(list(reasons)[1:], shown=3)}" if others else "")
    return dataclasses.replace(finding, check=dataclasses.replace(check, reason=reason, notes=[*others, *check.notes]))
