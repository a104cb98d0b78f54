"""The benchmark's results, as Markdown."""

from collections.abc import Sequence

from benchmarks import markdown
from benchmarks.quantization.trials import LEAST_DECIBELS, Outcome


def report(outcomes: Sequence[Outcome]) -> None:
    faulty = [each for each in outcomes if each.case.kind]
    correct = [each for each in outcomes if not each.case.kind and each.was_compared]
    rows = {kind: [each for each in faulty if each.case.kind == kind] for kind in (each.case.kind for each in faulty)}
    rows["all in devices"] = [each for each in faulty if not each.case.function]
    rows["all in quantizers"] = [each for each in faulty if each.case.function]
    markdown.header("Fault", "`runner`", "at the right layer", f"{LEAST_DECIBELS} dB")
    for name, own in {**rows, "all": faulty}.items():
        scores = ("accused", "at_the_right_layer", "accused_by_peer")
        markdown.row(name, *(markdown.share(getattr(each, score) for each in own) for score in scores))
    alarms = (
        markdown.share(not each.checked for each in correct),
        markdown.share(each.accused_by_peer for each in correct),
    )
    markdown.row("false alarms", alarms[0], "", alarms[1])
    print(f"\nIn {len(outcomes) - len(faulty) - len(correct)} more correct runs the device was its own reference.")
    print("\nMissed, not at the right layer, and false alarms:")
    for each in (*faulty, *correct):
        if not (each.at_the_right_layer if each.case.kind else each.checked):
            print(f"- {each}")


def report_smallest(smallest: dict[str, float | None]) -> None:
    print()
    markdown.header("A weight's scale that is wrong in the job's own program alone", "Caught from")
    for place, size in smallest.items():
        markdown.row(place, f"{100 * size:g}%" if size else "never")
