"""The benchmark's results, as Markdown."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from benchmarks import markdown
from benchmarks.kernels.peers import RULES
from benchmarks.kernels.trials import OURS, SAMPLE_ALONE, Outcome


def report(outcomes: Sequence[Outcome]) -> None:
    columns: dict[str, list[Outcome]] = {}
    for name in dict.fromkeys(each.case.arithmetic for each in outcomes):
        own = [each for each in outcomes if each.case.arithmetic == name]
        columns[f"{name}: caught"] = [each for each in own if each.case.fault]
        columns[f"{name}: false alarms"] = [each for each in own if not each.case.fault]
    markdown.header("Rule", *columns)
    for rule in (OURS, SAMPLE_ALONE, *RULES):
        markdown.row(rule, *(_share(rule, column) for column in columns.values()))
    markdown.header(OURS, *columns)
    for kernel in dict.fromkeys(each.case.kernel for each in outcomes):
        parts = ([each for each in column if each.case.kernel == kernel] for column in columns.values())
        markdown.row(kernel.name, *(_share(OURS, part) for part in parts))
    _empty_catches(outcomes)
    _lists(outcomes)


def _empty_catches(outcomes: Sequence[Outcome]) -> None:
    """A catch shows nothing if the rule also fails the correct kernel on the same sample."""
    accusers = {each.case: each.accusers for each in outcomes}
    markdown.header("Rule", "Catches where it fails the correct kernel too")
    for rule in (OURS, *RULES):
        caught = [each.case for each in outcomes if each.case.fault and rule in each.accusers]
        empty = Counter(case.arithmetic for case in caught if rule in accusers.get(replace(case, fault=""), ()))
        markdown.row(rule, ", ".join(f"{count} in {name}" for name, count in empty.items()) or "none")


def _lists(outcomes: Sequence[Outcome]) -> None:
    failed = [each for each in outcomes if OURS in each.accusers]
    caught = [each for each in failed if each.case.fault]
    hard = [each for each in caught if SAMPLE_ALONE not in each.accusers]
    print(f"\n{len(hard)} of our {len(caught)} catches needed a hard input.")
    correct = [each for each in outcomes if not each.case.fault]
    print(f"{sum(each.skipped > 0 for each in correct)} of {len(correct)} correct runs skipped something on them.")
    markdown.header("Missed", "Caught by")
    for each in outcomes:
        if each.case.fault and OURS not in each.accusers:
            markdown.row(str(each.case), ", ".join(sorted(each.accusers)) or "none")
    markdown.header("False alarm", "Message")
    for each in failed:
        if not each.case.fault:
            markdown.row(str(each.case), str(each.message))


def _share(rule: str, outcomes: Sequence[Outcome]) -> str:
    return markdown.share(rule in each.accusers for each in outcomes)
