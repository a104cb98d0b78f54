"""The benchmark's results for one group of faults, as Markdown."""

from collections.abc import Sequence

from benchmarks import markdown
from benchmarks.faults.groups import Group
from benchmarks.faults.trials import OURS, Outcome


def report(group: Group, outcomes: Sequence[Outcome], rules: Sequence[str], *, by_layer: bool) -> None:
    """`by_layer` also counts the faults for which our checks name the right layer."""
    faulty: dict[str, list[Outcome]] = {each.arithmetic: [] for each in outcomes}
    correct: dict[str, list[Outcome]] = {name: [] for name in faulty}
    for each in outcomes:
        if not each.problem:
            (faulty if each.fault else correct)[each.arithmetic].append(each)
    print(f"\n## {group.title}\n")
    markdown.header("Rule", *(f"{name}: {what}" for name in faulty for what in ("caught", "false alarms")))
    for rule in rules:
        columns = (column for name in faulty for column in (faulty[name], correct[name]))
        markdown.row(rule, *(markdown.share(rule in each.accusers for each in column) for column in columns))
    for what in ("at_the_right_layer", "at_that_layer_alone") if by_layer else ():
        shares = (markdown.share(getattr(each, what) for each in column) for column in faulty.values())
        markdown.row(f"{OURS}, {what.replace('_', ' ')}", *(cell for share in shares for cell in (share, "")))
    print()
    _by_kind(group, faulty)
    print(f"\nMissed{', or not at the right layer' if by_layer else ''}, false alarms, and errors:")
    for each in outcomes:
        if each.problem or not _is_right(each, by_layer):
            print(f"- {each}")
    print(f"\n{len(outcomes)} trials took {sum(each.seconds for each in outcomes) / 60:.1f} minutes of CPU time.")


def _by_kind(group: Group, faulty: dict[str, list[Outcome]]) -> None:
    markdown.header(f"Caught by {OURS}", *faulty)
    for kind in group.kinds:
        columns = [[each for each in column if each.case.kind == kind] for column in faulty.values()]
        if any(columns):
            markdown.row(kind.name, *(markdown.share(bool(each.failed) for each in column) for column in columns))


def _is_right(outcome: Outcome, by_layer: bool) -> bool:
    if not outcome.fault:
        return not outcome.failed
    return outcome.at_the_right_layer if by_layer else bool(outcome.failed)
