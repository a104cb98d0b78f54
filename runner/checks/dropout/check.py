"""Both tests, as far as the device allows them."""

from __future__ import annotations

from runner.checks.culprits import name_culprits
from runner.checks.dropout.draws import compare_draws, find_draws
from runner.checks.dropout.slope import masks_change, slope_fits_gradient
from runner.checks.gradients import Compile
from runner.checks.judging import Comparison, Finding, Rules, conclude
from runner.devices.base import Executable
from runner.step import Step


def check_randomness(
    step: Step, trains: Executable | None, compile_step: Compile, rules: Rules, *, loss_alone: bool, right_so_far: bool
) -> Finding:
    """`trains` is the job's own program, if its state can be put back. A wrong gradient would fail its slope too."""
    comparisons: list[Comparison] = []
    notes = []
    if not loss_alone and (draws := find_draws(step)):
        comparisons += compare_draws(step, draws, compile_step, rules)
    else:
        why = (
            "the device returns no output but the loss" if loss_alone else "the model's random operators are not known"
        )
        notes.append(f"keep rates and scales were not measured: {why}")
    if trains:
        comparisons += masks_change(trains, step, rules.format)
    slope = slope_fits_gradient(trains, step) if trains and right_so_far and not rules.format.is_narrow else []
    if not (comparisons or slope):
        return Finding.not_run(notes[0])
    notes += [] if slope else ["the slope of the loss could not be measured on the program that trains"]
    return name_culprits(step, conclude([*comparisons, *slope], rules)).noting(notes)
