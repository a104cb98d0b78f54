"""`layers`: each block, and then each module in doubt, on the inputs and incoming gradients that the device really had.

A tap is a tensor that enters or leaves a module. `taps` finds the taps, and `cuts` chooses among them. `program` makes
a step that returns their values and gradients, and `replay` repeats it on the reference with the device's tensors.
`comparing` runs the two for each part of a cut, and `verdicts` judges what they return.
"""

from __future__ import annotations

from typing import Callable, Collection, Sequence

from runner.checks.blame import name_wrong_layers
from runner.checks.changes import with_missing
from runner.checks.given import Given
from runner.checks.greedy import run_once
from runner.checks.judging import FLOORS, Comparison, Finding, Rules, conclude, worst_first
from runner.checks.layers import cuts
from runner.checks.layers.comparing import Comparer
from runner.checks.layers.taps import Key, Nodes
from runner.checks.layers.verdicts import Compared
from runner.checks.points import Point
from runner.measuring import measure
from runner.step import Tensors

# A block dilutes the fault of one module in it. So an error of this share of the floor is a reason to look closer.
DOUBTFUL_SHARE = 0.25
FUSED, ACROSS = " (fused)", " (fused across blocks)"
AT_THE_SECOND = " (fused, at the second point)"
ONLY_WHEN_FUSED = "Each module there is right by itself, so it is wrong only when fused"


def check(given: Given) -> Finding:
    rules, floors = given.rules, given.rules.floors("layer")

    def is_in_doubt(each: Comparison) -> bool:
        return each.judged and any(error > DOUBTFUL_SHARE * floor for error, floor in zip(each.errors, floors))

    comparer = Comparer(given, Point(given.failed_batch or given.step.sample))
    has_codes = cuts.has_codes(comparer.nodes)
    levels = [cuts.at_codes(comparer.nodes)] if has_codes else _blocks_first(comparer, rules)
    found = [each for _, each in _descend(comparer, levels, comparer.nodes, FUSED, is_in_doubt)]
    notes = tie_to_the_job(given, comparer.first_outputs) if has_codes and given.agrees else []
    # Otherwise parity has shown as much. In 16 bits, or where codes flip, its limits are too wide for that.
    if all(each.passed for each in found) and (rules.format.is_narrow or given.in_doubt or has_codes):
        comparer = Comparer(given, given.second) if given.second else comparer
        levels = [cuts.at_codes(comparer.nodes) if has_codes else cuts.across_blocks(comparer.step, comparer.nodes)]
        when = AT_THE_SECOND if has_codes else ACROSS
        found += [each for _, each in _descend(comparer, levels, comparer.nodes, when, lambda each: False)]
    finding = name_wrong_layers(comparer.step, conclude(found, given.rules))
    if any(each.when for each in worst_first([each for each in found if not each.passed])[:1]):
        finding = finding.adding(ONLY_WHEN_FUSED)
    parts = comparer.most_parts
    if parts > 1:
        notes.append(f"checked in {parts} parts, to fit the memory and the device")
    return finding.noting(notes)


def tie_to_the_job(given: Given, with_taps: Tensors) -> list[str]:
    """The job's own program shows no codes. If its outputs are the same, no code has flipped against the copy's."""
    if given.step.training or given.reference.traits.changes_buffers or not with_taps:
        return []
    own = with_missing(run_once(given.program, given.step.sample)[0], with_taps)
    error = max(measure(own[key], x).error for key, x in with_taps.items())
    if error <= FLOORS["output"].l2:
        return ["the job's own program gives the same outputs as this copy, so these limits hold for it too"]
    return [f"the job's own program is {error:.2g} from this copy, so only the limits of parity hold for it"]


def _blocks_first(comparer: Comparer, rules: Rules) -> list[Nodes]:
    levels = [cuts.around_blocks(comparer.step, comparer.nodes)]
    if rules.format.is_narrow and rules.has_kinks:  # ReLUs that flip within a block blur its gradients
        levels.append(cuts.before_products(comparer.step, comparer.nodes))
    return levels


def _descend(
    comparer: Comparer,
    levels: Sequence[Nodes],
    keys: Collection[Key],
    when: str,
    is_in_doubt: Callable[[Comparison], bool],
) -> list[Compared]:
    """Goes on behind each tensor that is wrong or in doubt: to the next finer cut, and at last to the modules."""
    if not levels:
        return comparer.compare(comparer.nodes, keys)
    cut, *finer = levels
    if len(cut) == len(finer[0] if finer else comparer.nodes):  # the two are the same
        return _descend(comparer, finer, keys, when, is_in_doubt)
    fused = comparer.compare(cut, cut.keys() & keys, when)
    behind = {
        source: cuts.keys_behind(cut, source.node, backward=source.is_gradient)
        for source, each in fused
        if not each.passed or is_in_doubt(each)
    }
    closer = _descend(comparer, finer, set().union(*behind.values()), when, is_in_doubt)
    wrong = {source.node for source, each in closer if not each.passed}
    # A block that is wrong because of a part of it is not blamed as well.
    unexplained = [each for each in fused if each.comparison.passed or wrong.isdisjoint(behind[each.source])]
    return [*unexplained, *closer]
