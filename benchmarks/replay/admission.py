"""Whether a fault reproduces on this machine, and its twin does not. It is decided without runner."""

import math

from torch import Tensor

from benchmarks.replay.plain import Tensors

FLOOR = 1e-5
TIMES_EAGER = 10


def wrongness(found: dict[str, Tensors]) -> float:
    """The largest relative error against float64, of the tensors in which rounding does not explain it. Or zero."""
    wrong = [0.0]
    for name, exact in found["float64"].items():
        error = _error(found["actual"][name], exact)
        if error > max(FLOOR, TIMES_EAGER * _error(found["eager"][name], exact)):
            wrong.append(error)
    return max(wrong)


def _error(x: Tensor, exact: Tensor) -> float:
    if x.shape != exact.shape or not x.isfinite().all():
        return math.inf
    return float((x - exact).norm() / exact.norm().clamp(min=1e-30))
