"""Recording what the checks find: in the result, and in tensors.csv with a row for each compared tensor."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Sequence

from runner.checks.isolated import OUTSIDE
from runner.checks.judging import Comparison, Finding
from runner.protocol.events import Reporter, Update
from runner.protocol.result import COMPARISONS, ISOLATED_CHECKS, TENSORS, missing_comparisons
from runner.step import Step, Tensors
from runner.storage.files import csv_writer, spreadsheet_cell

COLUMNS = (
    *("check", "tensor", "module", "phase", "shape", "result", "norm"),
    *("error", "limit", "scale_error", "scale_limit", "element_error", "element_limit"),
    *("worst_index", "worst_device", "worst_reference"),
)


class CheckLog:
    def __init__(self, report: Reporter, folder: Path, mode: str) -> None:
        self._expected = ["parity", *(name for name, modes in ISOLATED_CHECKS.items() if mode in modes)]
        self.failed_batch: Tensors | None = None  # the first on which inference differed from the reference
        self.failed_step: Step | None = None  # in a job with several
        self._report, self._folder = report, folder
        self._comparisons: dict[str, Sequence[Comparison]] = {}

    @property
    def agrees(self) -> bool:
        """Whether parity has passed, and no other comparison has failed so far."""
        outcomes = {name: check.passed for name, check in self._report.checks.items() if name in COMPARISONS}
        return bool(outcomes["parity"]) and False not in outcomes.values()

    @property
    def matched(self) -> bool:
        """Whether, beyond that, every comparison that is due has been made."""
        checks = self._report.checks
        return all(name in checks for name in self._expected) and self.agrees and not missing_comparisons(checks)

    def wrong_modules(self) -> list[str]:
        """Those that `layers` has named."""
        modules = [each.subject.module for each in self._comparisons.get("layers", ()) if not each.passed]
        return [name for name in dict.fromkeys(modules) if name and name != OUTSIDE]

    def record(self, name: str, finding: Finding) -> None:
        self._report.check(name, finding.check)
        if name in COMPARISONS:
            self._report.send(Update(evidence="matched" if self.matched else "ran"))
        if finding.comparisons:
            self._comparisons[name] = finding.comparisons
            with csv_writer(self._folder / TENSORS, COLUMNS) as writer:
                writer.writerows(_row(check, each) for check, own in self._comparisons.items() for each in own)


def _row(check: str, comparison: Comparison) -> list[object]:
    subject, measured, limits = comparison.subject, comparison.measured, comparison.limits
    result = "failed" if not comparison.passed else "passed" if comparison.judged else "not judged"
    names = (f"{subject}{comparison.when}", subject.module, subject.phase or "")
    figures = [measured.size, measured.error, limits.l2]
    figures += [measured.scale_error, limits.scale, measured.element_error, limits.element]
    worst = measured.worst
    element = (list(worst.index), f"{worst.actual:.9g}", f"{worst.expected:.9g}") if worst else ("", "", "")
    numbers = ("" if math.isinf(x) else f"{x:.4g}" for x in figures)
    return [check, *map(spreadsheet_cell, names), list(measured.shape), result, *numbers, *element]
