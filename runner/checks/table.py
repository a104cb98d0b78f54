"""tensors.csv: a row for each tensor that a check compared."""

from __future__ import annotations

import csv
import math
from pathlib import Path
from typing import Mapping, Sequence

from runner.checks.judging import Comparison
from runner.files import atomically, spreadsheet_cell

COLUMNS = (
    *("check", "tensor", "module", "phase", "shape", "result", "norm"),
    *("error", "limit", "scale_error", "scale_limit", "element_error", "element_limit"),
    *("worst_index", "worst_device", "worst_reference"),
)


def write_table(path: Path, comparisons: Mapping[str, Sequence[Comparison]]) -> None:
    with atomically(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        writer.writerows(_row(check, each) for check, own in comparisons.items() for each in own)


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
