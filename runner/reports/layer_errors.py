"""The rows of tensors.csv, arranged for people: the error of each layer, and the tensors nearest their limits."""

import math
from typing import NamedTuple

Row = dict[str, str]
ERRORS_DRAWN = (1e-9, 10.0)  # those beyond, such as zero, lie at the edge of a chart


class LayerError(NamedTuple):
    """The error of the layer's worst tensor in one phase, relative to its limit."""

    error: float
    limit: float
    failed: bool

    @property
    def drawn(self) -> float:
        return min(max(self.error, ERRORS_DRAWN[0]), ERRORS_DRAWN[1])


def by_layer(rows: list[Row]) -> dict[str, dict[str, LayerError]]:
    """By module and phase, in the order of the forward pass. A tensor without a finite error has an infinite one."""
    layers: dict[str, dict[str, LayerError]] = {}
    for row in rows:
        if row["check"] == "layers" and row["result"] != "not judged":
            error, limit = float(row["error"] or "inf"), float(row["limit"] or 1)
            found = LayerError(math.inf if math.isnan(error) else error, limit, row["result"] == "failed")
            phases = layers.setdefault(row["module"] or "(model)", {})
            phases[row["phase"]] = max(found, phases.get(row["phase"], found), key=_severity)
    return layers


def _severity(each: LayerError) -> tuple[bool, float]:
    return each.failed, each.error / each.limit if each.limit else each.error


def worst_first(rows: list[Row]) -> list[Row]:
    """Those that failed, then by the largest share of a limit that any of the three measures uses."""

    def severity(row: Row) -> tuple[bool, bool, float]:
        pairs = [("error", "limit"), ("scale_error", "scale_limit"), ("element_error", "element_limit")]
        shares = [
            abs(float(row[error] or "inf")) / float(row[limit]) for error, limit in pairs if float(row[limit] or 0)
        ]
        share = max((math.inf if math.isnan(each) else each for each in shares), default=0.0)
        return row["result"] == "failed", row["result"] == "passed", share

    return sorted(rows, key=severity, reverse=True)
