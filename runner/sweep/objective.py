"""What a job returns to a sweeper that optimizes, such as Optuna's."""

import math

from runner.errors import suggest
from runner.protocol.result import Result


def value(result: Result, metric: str) -> float | None:
    """None makes it a failed trial. A NaN would not: Optuna's sweeper may keep that as the best."""
    found = result.metrics.get(metric, math.nan)
    return found if result.verdict == "passed" and not result.device.stand_in and math.isfinite(found) else None


def warning(result: Result, metric: str) -> str | None:
    """Why a job that passed returns nothing."""
    if result.verdict != "passed" or value(result, metric) is not None:
        return None
    if result.device.stand_in:
        return f"objective={metric}: a job on a stand-in returns nothing. Choose device={result.device.executed_on}"
    return f"objective={metric}: a job has no value of that metric. {suggest(metric, result.metrics)}"
