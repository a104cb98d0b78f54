"""What a job's checks have found so far. It is reported as it comes, with a row in tensors.csv for each tensor."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any, Mapping

from runner.checks.blame import OUTSIDE
from runner.checks.judging import Comparison, Finding, is_in_doubt
from runner.protocol.events import Reporter, Update
from runner.protocol.result import COMPARISONS, ISOLATED_CHECKS, TENSORS, Check, Culprit, Evidence, missing_comparisons
from runner.step import Step
from runner.storage.files import csv_writer, spreadsheet_cell

FIGURES = ("norm", "error", "limit", "scale_error", "scale_limit", "element_error", "element_limit")
NAMES, WORST = ("tensor", "module", "phase"), ("worst_index", "worst_device", "worst_reference")
COLUMNS = ("check", *NAMES, "shape", "result", *FIGURES, *WORST)


class CheckLog:
    def __init__(self, report: Reporter, folder: Path, mode: str) -> None:
        self._report, self._folder = report, folder
        self._expected = ["parity", "end_of_run", *(name for name, modes in ISOLATED_CHECKS.items() if mode in modes)]
        self._findings: dict[str, Finding] = {}
        self.evidence: Evidence | None = None
        self.culprit: Culprit | None = None  # whose fault the failure is, where the job has looked into that
        self.cause: str | None = None  # the same, as a sentence

    @property
    def findings(self) -> Mapping[str, Finding]:
        return self._findings

    @property
    def checks(self) -> dict[str, Check]:
        return {name: finding.check for name, finding in self._findings.items()}

    @property
    def agrees(self) -> bool:
        """Whether parity has passed, and no other comparison has failed so far."""
        outcomes = {name: check.passed for name, check in self.checks.items() if name in COMPARISONS}
        return bool(outcomes.get("parity")) and False not in outcomes.values()

    @property
    def in_doubt(self) -> bool:
        return not self.agrees or is_in_doubt(self._findings["parity"].comparisons)

    @property
    def failed_step(self) -> Step | None:
        """The first that a check has named."""
        return next((each.failed_step for each in self._findings.values() if each.failed_step), None)

    def failure(self) -> str | None:
        """The first check that failed, and `layers` and `update`, which say where."""
        failed = {name: check.reason for name, check in self.checks.items() if check.passed is False}
        shown = [name for number, name in enumerate(failed) if number == 0 or name in ("layers", "update")]
        sentences = [f"{name}: {failed[name]}" for name in shown]
        return ". ".join([*sentences, self.cause] if self.cause else sentences) or None

    def wrong_modules(self) -> list[str]:
        """Those that `layers` has named."""
        comparisons = self._findings["layers"].comparisons if "layers" in self._findings else ()
        modules = dict.fromkeys(each.subject.module for each in comparisons if not each.passed)
        return [name for name in modules if name and name != OUTSIDE]

    def rows(self) -> list[dict[str, Any]]:
        """Those of tensors.csv. An infinite figure is None."""
        return [_row(name, each) for name, finding in self._findings.items() for each in finding.comparisons]

    def record(self, name: str, found: Finding | Check) -> None:
        self._findings[name] = finding = found if isinstance(found, Finding) else Finding(found)
        self._report.send(Update(checks={name: finding.check}))
        if name == "layers":
            self._require_most_judged()
        if name in COMPARISONS:
            is_complete = self._findings.keys() >= set(self._expected) and not missing_comparisons(self.checks)
            self.reach("matched" if is_complete and self.agrees else "ran")
        if finding.comparisons:
            with csv_writer(self._folder / TENSORS, COLUMNS) as writer:
                writer.writerows(map(_cells, self.rows()))

    def reach(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._report.send(Update(evidence=evidence))

    def _require_most_judged(self) -> None:
        """A right loss beside gradients that are all noise is no match, unless `layers` could judge them."""
        parity, layers = self.checks.get("parity"), self.checks["layers"]
        if parity and parity.passed and layers.passed is not False and not any(map(_judges_most, (parity, layers))):
            advice = "try a larger batch_size, trained weights or a wider device.precision"
            reason = f"rounding could hide a fault in {parity.unjudged} tensors, and only {parity.judged} were judged"
            check = Check(None, reason=f"{reason}; {advice}", notes=parity.notes)
            self.record("parity", dataclasses.replace(self._findings["parity"], check=check))


def _judges_most(check: Check) -> bool:
    return bool(check.passed) and (check.judged or 0) >= (check.unjudged or 0)


def _row(check: str, comparison: Comparison) -> dict[str, Any]:
    subject, measured, limits = comparison.subject, comparison.measured, comparison.limits
    result = "passed" if comparison.judged else "not judged"
    names = f"{subject}{comparison.when}", subject.module, subject.phase or ""
    figures = [measured.size, measured.error, limits.l2]
    figures += [measured.scale_error, limits.scale, measured.element_error, limits.element]
    worst = measured.worst
    element = (str(list(worst.index)), f"{worst.actual:.9g}", f"{worst.expected:.9g}") if worst else ("", "", "")
    cells = [check, *names, str(list(measured.shape)), result if comparison.passed else "failed"]
    return dict(zip(COLUMNS, [*cells, *(None if math.isinf(x) else x for x in figures), *element]))


def _cells(row: dict[str, Any]) -> list[object]:
    figures = {name: "" if row[name] is None else f"{row[name]:.4g}" for name in FIGURES}
    return list({**row, **{name: spreadsheet_cell(row[name]) for name in NAMES}, **figures}.values())
