"""`randomness`: what the other checks switch off.

`draws` tests each random operator, and `slope` tests the program that trains.
"""

from __future__ import annotations

from runner.checks.blame import name_wrong_layers
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, conclude
from runner.checks.randomness.draws import compare_draws, find_draws
from runner.checks.randomness.slope import masks_change, slope_fits_gradient


def check(given: Given) -> Finding:
    if not given.reference.is_random:
        return Finding.not_needed("the model draws no random numbers")
    step, rules = given.step, given.rules
    comparisons: list[Comparison] = []
    notes = []
    if given.loss_only:
        notes.append("keep rates and scales were not measured: the device returns no output but the loss")
    elif draws := find_draws(given.replacement or given.reference):
        comparisons += compare_draws(step, draws, given.compile, rules)
    else:
        notes.append("keep rates and scales were not measured: the model's random operators are not known")
    # The job's own program is tested only if its state can be restored afterwards.
    own = given.executable if given.can_reset and step.device_iterations == 1 else None
    if own:
        comparisons += masks_change(own, step, given.reference, rules.format)
    # A wrong gradient would fail the slope too, and another check has named it already.
    slope = []
    if own and given.agrees and not rules.format.is_narrow:
        slope = slope_fits_gradient(own, step, given.reference)
    if not (comparisons or slope):
        return Finding.not_run(notes[0])
    if not slope:
        notes.append("the slope of the loss could not be measured on the program that trains")
    return name_wrong_layers(step, conclude([*comparisons, *slope], rules)).noting(notes)
