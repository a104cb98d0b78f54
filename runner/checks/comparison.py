"""How far a device's tensors may lie from the reference's. docs/checks.md gives the reasons for these numbers."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Callable, Dict, Iterable, Literal, NamedTuple, Sequence

import torch
from torch import Tensor

from runner.errors import listing
from runner.result import Check

Kind = Literal["output", "contrast", "buffer", "change", "slot", "curve"]

# Relative errors that always pass. A gradient's is wide because one ReLU that flips moves it by up to 1%.
FLOORS: dict[Kind, float] = {
    "output": 1e-4,
    "contrast": 1e-3,
    "buffer": 1e-3,
    "change": 3e-2,
    "slot": 3e-2,
    "curve": 1e-2,
}
NOISE_MULTIPLE = 3.0
BLIND = 0.9  # a tensor that is zero or doubled has an error of 1, so a limit near that shows nothing
NEGLIGIBLE = 1e-3  # of the typical gradient in the model

_PHRASES: dict[Kind, str] = {
    "output": "output {}",
    "contrast": "the variation of {} over the batch",
    "buffer": "the change of buffer {}",
    "change": "the change of {}",
    "slot": "optimizer state {}",
    "curve": "the curve of the {}",
}


class Subject(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        return _PHRASES[self.kind].format(self.name)


# Each tensor is made when it is asked for: all at once, they would be several copies of a large model.
Observed = Dict[Subject, Callable[[], Tensor]]


@dataclass(frozen=True)
class Difference:
    """L2 norms: of the reference's tensor, of the device's distance from it, and of the distance allowed."""

    subject: Subject
    size: float
    distance: float
    allowed: float
    negligible: bool = False  # too small to be judged by its own size; it must be as small on the device
    when: str = ""

    @property
    def passed(self) -> bool:
        return self.distance <= self.allowed  # false for NaN

    @property
    def blind(self) -> bool:
        return not self.negligible and self.allowed >= BLIND * self.size

    @property
    def severity(self) -> float:
        return math.inf if math.isnan(self.distance) else _ratio(self.distance, self.allowed)

    @property
    def error(self) -> float:
        return _ratio(self.distance, self.size)

    @property
    def limit(self) -> float:
        return _ratio(self.allowed, self.size)


def compare(
    actual: Observed,
    expected: Observed,
    rounded: Iterable[Observed] | None,
    *,
    resolution: dict[Subject, float] | None = None,
    tolerance: float | None = None,
    when: str = "",
) -> list[Difference]:
    """Compare what both sides have.

    `rounded` yields reruns of the reference in the device's arithmetic. They are drawn only while some tensor is
    beyond its limit, and widen only the limits of such tensors. `resolution` is the distance that storing a tensor in
    float32 accounts for. A rerun may overwrite the tensors behind `expected`. None stands for a device held against
    itself, whose noise cannot be measured apart from its faults.
    """
    subjects = [subject for subject in expected if subject in actual]
    sizes, distances, floors = {}, {}, {}
    for subject in subjects:
        tensor = expected[subject]()
        sizes[subject], distances[subject] = norm(tensor), _distance(actual[subject](), tensor)
        floors[subject] = FLOORS[subject.kind] * sizes[subject] if tensor.is_floating_point() else 0.0
    small = {kind: NEGLIGIBLE * _typical(sizes, kind) for kind in ("change", "slot")}

    def judge(subject: Subject, noise: float | None) -> Difference:
        size, unresolved = sizes[subject], (resolution or {}).get(subject, 0.0)
        floor = floors[subject]
        allowed = max(floor, NOISE_MULTIPLE * (noise or 0.0)) if tolerance is None else tolerance * size
        negligible = subject.kind != "contrast" and unresolved >= size / 2
        # A gradient that is zero in exact arithmetic, such as that of a bias before BatchNorm, is noise on both sides.
        is_noisy = rounded is None or (noise is not None and NOISE_MULTIPLE * noise >= floor)
        if is_noisy and size < small.get(subject.kind, 0.0):
            allowed, negligible = max(allowed, small[subject.kind]), True
        return Difference(subject, size, distances[subject], allowed + unresolved, negligible, when)

    differences = {subject: judge(subject, None) for subject in subjects}
    noises = dict.fromkeys(subjects, 0.0)
    reruns = iter(rounded or ())
    kept = {subject: expected[subject]().clone() for subject in subjects if not differences[subject].passed}
    while beyond := [s for s in subjects if not differences[s].passed and math.isfinite(distances[s])]:
        rerun = next(reruns, None)
        if rerun is None:
            break
        for subject in beyond:
            noise = _distance(rerun[subject](), kept[subject])
            noises[subject] = max(noises[subject], noise if math.isfinite(noise) else 0.0)
            differences[subject] = judge(subject, noises[subject])
    return list(differences.values())


def conclude(differences: Sequence[Difference], arithmetic: str, tolerance: float | None, notes: list[str]) -> Check:
    if tolerance is not None:
        notes = [f"the limit is mode.tolerance={tolerance:g}, not the measured one", *notes]
    if failures := [difference for difference in differences if not difference.passed]:
        worst = max(failures, key=lambda difference: (not difference.negligible, difference.severity))
        others = len({failure.subject for failure in failures}) - 1
        reason = _complaint(worst) + (f"; {others} more tensors differ" if others else "")
        return Check(False, worst.error, worst.limit, reason, notes)
    judged = [d for d in differences if not d.negligible and (tolerance is not None or not d.blind)]
    seen = {difference.subject for difference in judged}
    blind = {difference.subject for difference in differences if difference.blind} - seen
    if blind or not judged:
        return Check(None, reason=_why_blind(blind, arithmetic), notes=notes)
    if negligible := {difference.subject for difference in differences if difference.subject.kind != "buffer"} - seen:
        notes = [*notes, f"next to zero on both sides: {listing(negligible, shown=2)}"]
    worst = max(judged, key=lambda difference: difference.severity)
    return Check(True, worst.error, worst.limit, f"nearest its limit: {worst.subject}{worst.when}", notes)


def norm(x: Tensor) -> float:
    """Of the finite elements."""
    return float(x.double().nan_to_num(0.0, 0.0, 0.0).norm())


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Equal infinities agree. A NaN on either side, or another shape, gives NaN."""
    if actual.shape != expected.shape:
        return math.nan
    return float(torch.where(actual == expected, 0.0, actual.double() - expected.double()).norm())


def _typical(sizes: dict[Subject, float], kind: str) -> float:
    return statistics.median([size for subject, size in sizes.items() if subject.kind == kind and size] or [0.0])


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else (math.inf if part else 0.0)


def _complaint(difference: Difference) -> str:
    subject = f"{difference.subject}{difference.when}"
    if not math.isfinite(difference.distance):
        return f"{subject} is not finite, or has the wrong shape"
    if difference.negligible:
        return f"{subject} should be next to zero, but is off by {difference.distance:.3g}"
    return f"{subject} is off by {difference.error:.3g} of its size (limit {difference.limit:.3g})"


def _why_blind(blind: set[Subject], arithmetic: str) -> str:
    if not blind:
        return "the reference's outputs are all zero, so a match would show nothing"
    advice = "try a larger batch_size or trained weights" if arithmetic == "fp32" else "try device.precision=fp32"
    return f"rounding to {arithmetic} alone could hide a fault in {listing(blind)}; {advice}"
