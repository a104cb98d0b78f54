"""How far a device's tensors may lie from the reference's. docs/limits.md gives the reasons for these numbers."""

from __future__ import annotations

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Callable, Dict, Iterable, Literal, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

from runner.errors import Phase, listing
from runner.formats import Format
from runner.measuring import Measurement, measure, ratio
from runner.protocol.result import Check
from runner.step import Step

Kind = Literal[
    "output",
    "contrast",
    "buffer",
    "change",
    "slot",
    "gradient",
    "curve",
    "layer",
    "block",
    "branch",
    "update",
    "argument",
    "pair",
]
Found = TypeVar("Found", bound="Finding")


class Errors(NamedTuple):
    """One number for each of the three measures."""

    l2: float
    scale: float
    element: float


# Relative errors that always pass.
FLOORS: dict[Kind, Errors] = {
    "output": Errors(1e-4, 1e-4, 1e-3),
    "argument": Errors(1e-4, 1e-4, 1e-3),
    "contrast": Errors(1e-3, 1e-3, 1e-2),
    "buffer": Errors(1e-3, 1e-3, 1e-2),
    "change": Errors(5e-4, 3e-4, 5e-3),
    "slot": Errors(5e-4, 3e-4, 5e-3),
    "gradient": Errors(5e-4, 3e-4, 5e-3),  # of a parameter, in a whole step
    "curve": Errors(1e-2, 1e-2, 0.1),
    "layer": Errors(1e-4, 1e-4, 1e-3),
    "pair": Errors(1e-4, 1e-4, 1e-3),  # any tensor of a function that is compared with its original
    "block": Errors(1e-4, 1e-4, 1e-3),  # a gradient that has passed through several layers in 16 bits
    "branch": Errors(0.5, 1e-4, math.inf),  # it has the noise of a much larger tensor, so only its scale counts
    "update": Errors(3e-4, 3e-4, 1e-3),  # float32 holds 1 - 0.999 to four digits
}
FLIP = 1e-2  # how far one ReLU that flips may turn the gradients before it. No rerun need flip the same one
KINKED_FLOORS: dict[Kind, Errors] = dict.fromkeys(("change", "slot", "gradient", "block"), Errors(3 * FLIP, 1e-3, 2.0))
FORMAT_FLOOR_MULTIPLES = Errors(1, 1, 4)
NOISE_MULTIPLES = Errors(4, 6, 4)  # a scale error is one number, so it varies more between reruns than a norm does
ALIGNED_DEVIATIONS = 8  # standard deviations, for `aligned_share`
UNJUDGED_LIMIT = 0.9  # a tensor that is zero or doubled has an error of 1, so a limit near that shows nothing
UNJUDGED_MULTIPLE = 3  # such a tensor is mostly noise, whose size varies. It fails only far beyond its limit
NEGLIGIBLE = 1e-3  # of the typical gradient in the model
DOUBTFUL_SEVERITY = 0.1  # an error over its limit
HOPELESS = 1e4  # a severity, to the power of the number of reruns. No further rerun would explain such an error
NAN_IN_EAGER = "holds a NaN in eager PyTorch itself, so look at the model and its input, not at the device"

_PHRASES: dict[Kind, str] = {
    "output": "output {}",
    "argument": "argument {} after the step",
    "contrast": "the variation of {} over the batch",
    "buffer": "the change of buffer {}",
    "change": "the change of {}",
    "slot": "optimizer state {}",
    "gradient": "the gradient of {}",
    "curve": "the curve of the {}",
}


class Subject(NamedTuple):
    kind: Kind
    name: str
    module: str = ""  # whose code computed the tensor, where a check can tell
    phase: Phase | None = None

    def __str__(self) -> str:
        return _PHRASES.get(self.kind, "{}").format(self.name)


# Each tensor is made when it is asked for: all at once, they would be several copies of a large model.
Observed = Dict[Subject, Callable[[], Tensor]]


class Resolution(NamedTuple):
    """The error that comes from how a tensor is stored or read: as an L2 norm, and for one element."""

    norm: float = 0.0
    element: float = 0.0

    @classmethod
    def of(cls, stored: Tensor, divisor: float = 1.0) -> Resolution:
        """For a difference of two values near `stored`, divided by `divisor`."""
        if not (stored.is_floating_point() and stored.numel()):
            return cls()
        finite, unit = stored.detach().float(), 2 * torch.finfo(stored.dtype).eps / divisor
        if not math.isfinite(norm := float(finite.norm())):
            finite = finite.nan_to_num(0.0, 0.0, 0.0)
            norm = float(finite.norm())
        return cls(unit * norm, unit * max(abs(float(end)) for end in finite.aminmax()))


class Slack(NamedTuple):
    """What widens one tensor's limits, apart from the noise of rounding."""

    resolution: Resolution = Resolution()
    new_share: float = 1.0  # of the tensor, that this step computed. The rest is momentum, which both sides were given


@dataclass(frozen=True)
class Comparison:
    subject: Subject
    measured: Measurement
    allowed: float  # the L2 distance
    scale_limit: float = math.inf
    element_limit: float = math.inf
    judged: bool = True  # false where rounding could hide a tensor of zeros
    when: str = ""

    @property
    def errors(self) -> Errors:
        return Errors(self.measured.error, abs(self.measured.scale_error), self.measured.element_error)

    @property
    def limits(self) -> Errors:
        return Errors(ratio(self.allowed, self.measured.size), self.scale_limit, self.element_limit)

    @property
    def severities(self) -> Errors:
        """Each error over its limit."""
        if math.isnan(self.measured.distance):
            return Errors(math.inf, 0.0, 0.0)
        others = (0.0 if math.isinf(limit) else ratio(x, limit) for x, limit in zip(self.errors[1:], self.limits[1:]))
        return Errors(ratio(self.measured.distance, self.allowed), *others)

    @property
    def passed(self) -> bool:
        return max(self.severities) <= 1

    def complaint(self) -> str:
        subject, measured, limits = f"{self.subject}{self.when}", self.measured, self.limits
        if measured.expects_nan:
            return f"{subject} {NAN_IN_EAGER}"
        if math.isnan(measured.distance):
            return f"{subject} is not finite" if measured.worst else f"{subject} is missing, or has the wrong shape"
        if not self.judged:
            return f"{subject} should be next to zero, but is off by {measured.distance:.3g}"
        if measured.worst and not measured.shape:
            return f"{subject} is {measured.worst.actual:.5g}, and should be {measured.worst.expected:.5g}"
        if self.severities.l2 > 1:
            return f"{subject} is off by {measured.error:.3g} of its size (limit {limits.l2:.3g})"
        if self.severities.scale > 1:
            return f"{subject} is {1 + measured.scale_error:.5g} times the reference's (limit 1 +- {limits.scale:.3g})"
        assert measured.worst
        index, actual, expected = dataclasses.astuple(measured.worst)
        return f"{subject} is {actual:.5g} at {list(index)}, where the reference has {expected:.5g}"


@dataclass(frozen=True)
class Finding:
    """A check, and every tensor that it compared."""

    check: Check
    comparisons: Sequence[Comparison] = ()
    failed_step: Step | None = None  # with its batch as the sample, where a check has run more than the job's own

    @classmethod
    def not_run(cls, reason: str) -> Finding:
        return cls(Check.not_run(reason))

    @classmethod
    def not_due(cls, reason: str) -> Finding:
        return cls(Check.not_due(reason))

    @classmethod
    def not_needed(cls, reason: str) -> Finding:
        return cls(Check.not_needed(reason))

    def noting(self: Found, notes: Sequence[str]) -> Found:
        return dataclasses.replace(self, check=dataclasses.replace(self.check, notes=[*self.check.notes, *notes]))

    def adding(self: Found, sentence: str) -> Found:
        """To its reason."""
        reason = f"{self.check.reason}. {sentence}"
        return dataclasses.replace(self, check=dataclasses.replace(self.check, reason=reason))


@dataclass(frozen=True)
class Rules:
    """What sets a job's limits."""

    format: Format
    tolerance: float | None = None  # mode.tolerance
    has_kinks: bool = True  # the model may have, as far as is known
    shares_kernels: bool = True  # Device.runs_torch_kernels
    has_jumps: Callable[[], bool] = lambda: True  # to find out takes a pass, which only a failure needs
    has_failed: bool = False  # an earlier check has, so this one only says where

    def has_steady_noise(self, subject: Subject) -> bool:
        """Whether all reruns move this tensor about as far. Otherwise a late one may be the first to flip something."""
        if subject.kind in ("output", "contrast", "buffer") or subject.phase == "forward":
            is_continuous = True
        else:
            is_gradient = subject.kind in ("gradient", "slot", "layer")
            is_continuous = is_gradient and (self.has_failed or not self.has_kinks)
        return is_continuous and not self.format.is_narrow and not self.has_jumps()

    def may_flip(self, kind: Kind) -> bool:
        return self.has_kinks and kind in KINKED_FLOORS

    def floors(self, kind: Kind) -> Errors:
        least = max(self.format.floor, self.tolerance or 0.0)
        floors = KINKED_FLOORS[kind] if self.may_flip(kind) else FLOORS[kind]
        return Errors(*(max(floor, least * multiple) for floor, multiple in zip(floors, FORMAT_FLOOR_MULTIPLES)))


def compare(
    actual: Observed,
    expected: Observed,
    reruns: Iterable[Observed],
    rules: Rules,
    *,
    always_rerun: bool = False,
    when: str = "",
) -> list[Comparison]:
    """`Judge.settle`, for tensors without any slack."""
    return Judge(actual, expected, rules, when=when).settle(reruns, always_rerun=always_rerun)


class Judge:
    """Measures the tensors that both sides have, one at a time, and then finds their limits."""

    def __init__(
        self,
        actual: Observed,
        expected: Observed,
        rules: Rules,
        *,
        slack: Callable[[Subject], Slack] = lambda subject: Slack(),
        knows_noise: bool = True,
        when: str = "",
    ) -> None:
        """Without `knows_noise` a device is compared with itself, so its noise cannot be told from its faults."""
        self._expected, self._rules, self._knows_noise, self._when = expected, rules, knows_noise, when
        self._measured: dict[Subject, Measurement] = {}
        self._slack: dict[Subject, Slack] = {}
        for subject in expected:
            if subject in actual:
                self._measured[subject] = measure(actual[subject](), expected[subject]())
                self._slack[subject] = slack(subject)
        kinds = ("change", "slot", "gradient")
        self._negligible = {kind: NEGLIGIBLE * _median_size(self._measured, kind) for kind in kinds}
        self.pending: list[Subject] = []  # those that the next rerun is needed for

    def settle(
        self, reruns: Iterable[Observed], *, always_rerun: bool = False, locating: bool = False
    ) -> list[Comparison]:
        """`reruns` yields the reference's tensors in the device's arithmetic.

        A limit grows with the largest error of any rerun, and never depends on the device's tensors. So drawing reruns
        only while some tensor is beyond its limit gives the verdict of drawing them all. `always_rerun` draws the
        first for every tensor, to learn each one's limit. They also stop once a tensor is beyond hope. If the check is
        `locating`, each tensor that still fails must be.
        """
        comparisons = {subject: self._limited(subject, None) for subject in self._measured}
        finite = [subject for subject, each in self._measured.items() if not math.isnan(each.distance)]
        self.pending = [subject for subject in finite if always_rerun or not comparisons[subject].passed]
        noises, draws = dict.fromkeys(self.pending, Errors(0, 0, 0)), iter(reruns)
        count = 0
        while self.pending and (rerun := next(draws, None)) is not None:
            for subject in filter(rerun.__contains__, self.pending):
                noise = measure(rerun[subject](), self._expected[subject]())
                if not math.isnan(noise.distance):
                    drawn = (noise.distance, abs(noise.scale_error), noise.element_error)
                    noises[subject] = Errors(*map(max, noises[subject], drawn))
                    comparisons[subject] = self._limited(subject, noises[subject])
            self.pending = [subject for subject in self.pending if not comparisons[subject].passed]
            del rerun  # before the next is made
            count += 1
            hopeless = [subject for subject in self.pending if _is_hopeless(comparisons[subject], count)]
            if (hopeless == self.pending or not locating) and any(map(self._rules.has_steady_noise, hopeless)):
                break
        return list(comparisons.values())

    def _limited(self, subject: Subject, drawn: Errors | None) -> Comparison:
        """`drawn` is the noise of the reruns so far, and its `l2` is a distance."""
        rules, measured, (resolution, new_share) = self._rules, self._measured[subject], self._slack[subject]
        size, noise, underflow = measured.size, drawn or Errors(0, 0, 0), rules.format.smallest
        floors = Errors(0, 0, 0) if measured.of_integers else rules.floors(subject.kind)
        # A gradient that is zero in exact arithmetic, such as that of a bias before BatchNorm, is noise on both sides.
        # It only has to be negligible on the device too.
        is_noisy = not self._knows_noise or (drawn and NOISE_MULTIPLES.l2 * noise.l2 >= floors.l2 * size)
        negligible = self._negligible.get(subject.kind, 0.0) if is_noisy else 0.0
        least = negligible if size < negligible else 0.0
        unresolved = resolution.norm + underflow * math.sqrt(math.prod(measured.shape))
        if rules.tolerance is not None and subject.kind in (*_PHRASES, "pair"):  # it replaces only parity's limits
            allowed = max(rules.tolerance * size + unresolved, least)
            return Comparison(subject, measured, allowed, judged=size > 0, when=self._when)
        allowed = max(floors.l2 * size, NOISE_MULTIPLES.l2 * noise.l2) + unresolved
        mostly_noise = NOISE_MULTIPLES.l2 * noise.l2 > UNJUDGED_LIMIT * size * new_share
        if mostly_noise or allowed >= UNJUDGED_LIMIT * size or size < negligible:
            return Comparison(subject, measured, max(UNJUDGED_MULTIPLE * allowed, least), judged=False, when=self._when)
        share = aligned_share(measured.shape)
        aligned = max(min(share, 0.5) * noise.l2 / size, share * FLIP if rules.may_flip(subject.kind) else 0.0)
        scale = max(floors.scale, NOISE_MULTIPLES.scale * noise.scale, aligned) + unresolved / size
        element = max(floors.element, NOISE_MULTIPLES.element * noise.element)
        element += ratio(resolution.element + underflow, measured.typical)
        return Comparison(subject, measured, allowed, scale, element, when=self._when)


def is_in_doubt(comparisons: Iterable[Comparison]) -> bool:
    """Whether a tensor of a whole step has come near its limit. Such a step dilutes the fault of one branch."""
    judged = [each for each in comparisons if each.judged]
    return not judged or any(max(each.severities) > DOUBTFUL_SEVERITY for each in judged)


def aligned_share(shape: Sequence[int]) -> float:
    """How much of an error in a tensor of this shape may lie along that tensor by chance, and so pass for a scale."""
    return min(ALIGNED_DEVIATIONS / math.sqrt(math.prod(shape)), 1.0)


def conclude(comparisons: Sequence[Comparison], rules: Rules) -> Finding:
    """It passes if no tensor is beyond its limit and any could be judged. The others are listed."""
    # An update that is right for the device's own gradients says nothing about those, so it adds to no figure.
    has_gradients = any(each.subject.kind == "gradient" for each in comparisons)
    counted = [each for each in comparisons if not (has_gradients and each.subject.kind == "update")]
    judged = [each for each in counted if each.judged]
    # A tensor that should be zero, such as the change of a frozen weight, is not listed as unjudged.
    unjudged = {each.subject for each in counted if each.measured.size} - {each.subject for each in judged}
    notes = [] if rules.tolerance is None else [f"the limit is mode.tolerance={rules.tolerance:g}, not a measured one"]
    if judged and unjudged:
        notes.append(f"too small to judge beside rounding to {rules.format.name}: {listing(unjudged, shown=2)}")

    if failures := worst_first([each for each in comparisons if not each.passed]):
        named, others = failures[0], len({each.subject for each in failures}) - 1
        reason = named.complaint() + (f"; {others} more tensors differ" if others else "")
    elif judged:
        named = max(judged, key=lambda each: each.severities.l2)
        reason = f"nearest its limit: {named.subject}{named.when}"
    else:
        return Finding(Check(None, reason=_why_unjudged(unjudged, rules.format), notes=notes), comparisons)
    measure_shown = next((number for number, each in enumerate(named.severities) if each > 1), 0)
    check = Check(not failures, named.errors[measure_shown], named.limits[measure_shown], reason, notes)
    check = dataclasses.replace(check, judged=len({each.subject for each in judged}), unjudged=len(unjudged))
    return Finding(_with_extremes(check, judged), comparisons)


def worst_first(failures: Sequence[Comparison]) -> list[Comparison]:
    return sorted(failures, key=lambda each: (each.judged, each.severities.l2 > 1, max(each.severities)), reverse=True)


def _is_hopeless(comparison: Comparison, reruns: int) -> bool:
    """The chance that each of these reruns drew a noise that much too small is about one in `HOPELESS`."""
    is_real = comparison.judged and not comparison.measured.of_integers
    return is_real and max(comparison.severities) > HOPELESS ** (1 / reruns)


def _with_extremes(check: Check, judged: Sequence[Comparison]) -> Check:
    if not judged:
        return check
    largest = max(math.inf if math.isnan(each.errors.l2) else each.errors.l2 for each in judged)
    limits = [each.limits.l2 for each in judged]
    widest, median = max(limits), statistics.median(limits)
    return dataclasses.replace(check, largest_error=largest, widest_limit=widest, median_limit=median)


def _median_size(measured: Mapping[Subject, Measurement], kind: str) -> float:
    sizes = [each.size for subject, each in measured.items() if subject.kind == kind and each.size]
    return statistics.median(sizes or [0.0])


def _why_unjudged(unjudged: set[Subject], number_format: Format) -> str:
    if not unjudged:
        return "the reference's outputs are all zero, so a match would show nothing"
    advice = "a larger batch_size or trained weights" if number_format.name == "fp32" else "device.precision=fp32"
    return f"rounding to {number_format.name} alone could hide a fault in {listing(unjudged)}; try {advice}"
