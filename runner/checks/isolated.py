"""What the checks share that compile a program of their own: what they are given, and how they name wrong layers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Callable, ContextManager

from runner.checks.judging import Finding, Rules, worst_first
from runner.devices.base import Executable
from runner.errors import listing
from runner.step import Step

OUTSIDE = "(loss)"  # in place of a module's name: the code around a classifier


# Compiles a step that is derived from the job's, and frees it after the block. It takes a name for the program, and
# a text that tells it from any other of that name.
Compile = Callable[[Step, str, str], ContextManager[Executable]]


@dataclass(frozen=True)
class CheckInput:
    step: Step  # the job's own. A check derives its program from it
    compile: Compile
    rules: Rules
    is_random: bool  # the model draws random numbers
    loss_alone: bool  # Device.trains_with_loss_alone
    can_reset: bool  # the optimizer's state can be read and set
    executable: Executable | None = None  # the job's own program
    matched: bool = False  # all comparisons so far have passed
    why_no_reference: str | None = None  # if eager PyTorch cannot repeat the model's passes


def name_wrong_layers(step: Step, finding: Finding) -> Finding:
    """The reason gives the worst layer with its phase, and a note gives each other one."""
    check, modules = finding.check, dict(step.model.named_modules())
    if check.passed is not False:
        return finding
    complaints: dict[str, str] = {}
    for each in worst_first([each for each in finding.comparisons if not each.passed]):
        name = each.subject.module
        layer = "the loss" if name == OUTSIDE else f"{name or 'the model'} ({type(modules[name]).__name__})"
        complaints.setdefault(f"{layer} {each.subject.phase}", each.complaint())
    first, *others = (f"{layer}: {complaint}" for layer, complaint in complaints.items())
    reason = first + (f"; also wrong: {listing(list(complaints)[1:], shown=3)}" if others else "")
    return dataclasses.replace(finding, check=dataclasses.replace(check, reason=reason, notes=[*others, *check.notes]))
