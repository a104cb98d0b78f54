"""How far one tensor lies from another. Nothing here knows what is acceptable."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK = 1 << 17  # elements: the temporaries of one chunk stay in the processor's cache
ACCELERATOR_CHUNK = 1 << 24  # few launches, and temporaries that are small beside a large tensor
HUGE = 1e3  # a mask is at least this large
GAP = 5  # powers of two without any element, between a mask and the values beside it
SQUARABLE = (1e-12, 1e12)  # beyond these magnitudes, squares are taken in float64


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: float
    expected: float


@dataclass(frozen=True)
class Measurement:
    """`distance` is NaN where the tensors have other shapes, or where one holds a NaN or an unmatched infinity."""

    shape: tuple[int, ...]
    size: float  # the L2 norm of the expected tensor
    distance: float  # the L2 norm of the difference
    typical: float = 0.0  # the magnitude of the elements that make up most of `size`
    scale_error: float = 0.0  # the factor between them, less 1. See `_scale_error`
    element_error: float = 0.0  # the largest difference, over that element's magnitude plus `typical`
    worst: Element | None = None  # where that is
    expects_nan: bool = False
    of_integers: bool = False  # or of booleans

    @property
    def error(self) -> float:
        return ratio(self.distance, self.size)


def measure(actual: Tensor, expected: Tensor) -> Measurement:
    """It computes where `expected` lies, and waits for that device a fixed number of times, whatever the size."""
    of_integers = not (expected.is_floating_point() or expected.is_complex())
    measured = dataclasses.replace(_measure(actual, expected), of_integers=of_integers)
    if of_integers and measured.distance == 0 and actual.dtype == expected.dtype == torch.int64:
        return _exactly(measured, actual.to(expected.device), expected)
    return measured


def _exactly(measured: Measurement, actual: Tensor, expected: Tensor) -> Measurement:
    """Above 2^53, float64 cannot tell neighbouring integers apart."""
    if actual.equal(expected):
        return measured
    differences = _flat(actual - expected)
    worst = _element(actual, expected, int(differences.abs().argmax()))
    return dataclasses.replace(measured, distance=norm(differences), worst=worst)


def _measure(actual: Tensor, expected: Tensor) -> Measurement:
    shape = tuple(expected.shape)
    if actual.shape != expected.shape:
        return Measurement(shape, norm(expected), math.nan)
    if not expected.numel():
        return Measurement(shape, 0.0, 0.0)
    ours, theirs = _comparable(actual.to(expected.device), expected)
    length = CHUNK if theirs.is_cpu else ACCELERATOR_CHUNK
    chunks = list(zip(ours.split(length), theirs.split(length)))
    squares, magnitudes = map(sum, _columns([(wanted.dot(wanted), wanted.abs().sum()) for _, wanted in chunks]))
    typical = ratio(squares, magnitudes)

    def relative(difference: Tensor, wanted: Tensor) -> Tensor:
        return difference.abs_().div_(wanted.abs().add_(typical or 1.0))

    def errors(found: Tensor, wanted: Tensor) -> tuple[Tensor, ...]:
        difference = found - wanted
        return difference.dot(difference), difference.dot(wanted), relative(difference, wanted).amax()

    offs, alongs, largest = _columns([errors(*chunk) for chunk in chunks])
    number = max(range(len(chunks)), key=lambda each: (math.isnan(largest[each]), largest[each]))
    found, wanted = chunks[number]
    position = number * length + (int(relative(found - wanted, wanted).argmax()) if largest[number] else 0)
    worst = _element(actual, expected, position // (2 if expected.is_complex() else 1))
    if not math.isfinite(off := sum(offs)):
        return Measurement(shape, norm(theirs), math.nan, worst=worst, expects_nan=bool(theirs.isnan().any()))
    scale_error = _scale_error(ratio(sum(alongs), squares), ratio(off, squares))
    return Measurement(shape, math.sqrt(squares), math.sqrt(off), typical, scale_error, largest[number], worst)


def _scale_error(fit: float, squared_error: float) -> float:
    """`fit` is that of least squares. It is below zero if some elements are lost and others gained, as when ReLUs flip.

    So a tensor counts as too small only as far as its norm is too small as well.
    """
    if fit >= 0:
        return fit
    return min(math.sqrt(max(1 + 2 * fit + squared_error, 0)) - 1, 0.0)


def same_bits(one: Tensor, other: Tensor) -> bool:
    """As `torch.equal`, but a NaN equals a NaN."""
    return torch.equal(one, other) or (one.shape == other.shape and bool(one.isclose(other, 0, 0, True).all()))


def is_finite(x: Tensor) -> bool:
    """Whether each element is. Its sum mostly shows that, far sooner than `torch.isfinite` does."""
    wide = x.detach().float() if x.element_size() < 4 else x.detach()
    return bool(wide.sum().isfinite() or wide.isfinite().all())


def norm(x: Tensor) -> float:
    """The L2 norm of the finite elements."""
    return float(_flat(x).double().nan_to_num(0.0, 0.0, 0.0).norm())


def dot(x: Tensor, y: Tensor) -> float:
    """In float64."""
    pieces = zip(_flat(x).split(CHUNK), _flat(y).split(CHUNK))
    return float(torch.stack([one.double().dot(other.double()) for one, other in pieces]).sum())


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else (part * math.inf if part else 0.0)


def _columns(rows: list[tuple[Tensor, ...]]) -> list[list[float]]:
    """Fetches all these numbers at once."""
    columns = torch.stack([torch.stack(column) for column in zip(*rows)])
    return columns.to("cpu", copy=True).tolist()  # torch's `lazy` device needs the copy


def _flat(x: Tensor) -> Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).detach().reshape(-1)


def _comparable(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Flat, in a type that holds their squares. Equal infinities become zero, and masks are scaled down."""
    ours, theirs = _flat(actual), _flat(expected)
    dtype = torch.float32 if theirs.is_floating_point() and theirs.element_size() <= 4 else torch.float64
    ours, theirs = ours.to(dtype), theirs.to(dtype)
    peak = max(map(abs, torch.stack(theirs.aminmax()).tolist()))
    if math.isinf(peak):
        agreed = theirs.isinf() & (ours == theirs)
        ours, theirs = ours.masked_fill(agreed, 0), theirs.masked_fill(agreed, 0)
        peak = float(theirs.abs().max())
    if not SQUARABLE[0] < peak < SQUARABLE[1]:
        ours, theirs = ours.double(), theirs.double()
    if HUGE <= peak < math.inf:
        weights = _mask_weights(theirs.abs())
        return ours * weights, theirs * weights
    return ours, theirs


def _mask_weights(magnitudes: Tensor) -> Tensor | float:
    """Factors that give each huge element the size of an ordinary one. A score of -1e9 would hide all the others."""
    present = torch.frexp(magnitudes[magnitudes > 0]).exponent.unique().tolist()
    gaps = [low for low, high in zip(present, present[1:]) if high - low > GAP and 2.0**high > HUGE]
    if not gaps:
        return 1.0
    ordinary = magnitudes < 2.0 ** gaps[0]
    return torch.where(ordinary, 1.0, magnitudes[ordinary & (magnitudes > 0)].square().mean().sqrt() / magnitudes)


def _element(actual: Tensor, expected: Tensor, flat_index: int) -> Element:
    index: tuple[int, ...] = ()
    for length in reversed(expected.shape):
        flat_index, position = divmod(flat_index, length)
        index = (position, *index)
    return Element(index, *(complex(x[index].item()).real for x in (actual, expected)))
