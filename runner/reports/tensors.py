"""Reading a job's tensors.csv."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from runner.result import TENSORS

Row = dict[str, str]


class LayerError(NamedTuple):
    """Of the layer's tensor that is nearest its limit in one phase, or furthest beyond it."""

    error: float
    limit: float
    failed: bool


def read_tensors(folder: Path) -> list[Row]:
    if not (folder / TENSORS).exists():
        return []
    with (folder / TENSORS).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def by_layer(rows: list[Row]) -> dict[str, dict[str, LayerError]]:
    """By module and phase, in the order of the forward pass. A tensor without a finite error has an infinite one."""
    layers: dict[str, dict[str, LayerError]] = {}
    for row in rows:
        if row["check"] == "layers" and row["result"] != "not judged":
            error = float(row["error"] or "inf")
            found = LayerError(
                math.inf if math.isnan(error) else error, float(row["limit"] or 1), row["result"] == "failed"
            )
            phases = layers.setdefault(row["module"] or "(model)", {})
            phases[row["phase"]] = max(found, phases.get(row["phase"], found), key=_severity)
    return layers


def _severity(each: LayerError) -> tuple[bool, float]:
    return each.failed, each.error / each.limit if each.limit else each.error
