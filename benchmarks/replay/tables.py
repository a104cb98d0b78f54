"""Prints what the trials found."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.peers import RULES, References
from benchmarks.markdown import header, row, share
from benchmarks.replay import trials
from benchmarks.replay.admission import wrongness
from benchmarks.replay.cases import AREAS
from benchmarks.replay.plain import Tensors
from benchmarks.replay.programs import Case

OURS = "`runner.check`"
PEERS = ("dynamo's `same`", "`allclose` at 1e-2")
CRASHED = {"verdict": "crashed", "checks": [], "message": ""}


@dataclass(frozen=True)
class Side:
    plain: dict[str, Tensors]
    checked: dict[str, Any]

    def is_accused_by(self, rule: str) -> bool:
        if rule == OURS:
            return self.checked["verdict"] == "failed"
        eager, exact, actual = (self.plain[key] for key in ("eager", "float64", "actual"))
        if any(actual[name].shape != x.shape for name, x in eager.items()):
            return True
        narrow = {name: x.float() for name, x in eager.items()}
        references = References(narrow, exact, narrow)
        return not all(RULES[rule](actual[name].float(), name, references) for name in eager)


def admitted(cases: Sequence[Case], folder: Path) -> list[Case]:
    """Prints each case's error against float64."""
    kept = []
    header("Case", "Error of the fault", "Error of the twin", "Admitted")
    for case in cases:
        found = [trials.read("plain", case, side, folder) for side in trials.SIDES]
        fault, twin = (None if each is None else wrongness(each) for each in found)
        if fault and twin == 0:
            kept.append(case)
        errors = ("crashed" if error is None else f"{error:.2g}" for error in (fault, twin))
        row(f"`{case.name}`", *errors, "yes" if case in kept else "**no**")
    return kept


def report(cases: Sequence[Case], folder: Path) -> None:
    faults, twins = ({case.name: _side(case, side, folder) for case in cases} for side in trials.SIDES)
    header("Fault", "Release", OURS, *PEERS)
    for case in cases:
        fault = faults[case.name]
        ours = ", ".join(f"`{name}`" for name in fault.checked["checks"]) or f"**{fault.checked['verdict']}**"
        peers = ("caught" if fault.is_accused_by(rule) else "**passed**" for rule in PEERS)
        row(f"[{case.fault}](https://github.com/{case.report})", case.library or "", ours, *peers)
    rules = (OURS, *PEERS)
    header("Caught", *rules)
    groups = {area: [case for case in members if not case.known] for area, members in {**AREAS, "All": cases}.items()}
    for area, members in {**groups, "Known before": [case for case in cases if case.known]}.items():
        sides = [faults[case.name] for case in members if case in cases]
        row(area, *(share(side.is_accused_by(rule) for side in sides) for rule in rules))
    row("False alarms on the twins", *(share(side.is_accused_by(rule) for side in twins.values()) for rule in rules))
    header("Neither caught nor a passed twin", "Verdict", "Message")
    for kind, found, right in (("fault", faults, "failed"), ("twin", twins, "passed")):
        for name, side in found.items():
            if side.checked["verdict"] != right:
                row(f"`{name}`, {kind}", side.checked["verdict"], " ".join(side.checked["message"].split()))


def _side(case: Case, side: str, folder: Path) -> Side:
    return Side(trials.read("plain", case, side, folder), trials.read("checking", case, side, folder) or CRASHED)
