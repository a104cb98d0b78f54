"""How far one tensor lies from another. Nothing here knows what is acceptable."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.host.memory import page_out

CHUNK = 1 << 17  # elements: the temporaries of one chunk stay in the processor's cache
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
    scale_error: float = 0.0  # <actual, expected> / <expected, expected> - 1
    element_error: float = 0.0  # the largest difference, over that element's magnitude plus `typical`
    worst: Element | None = None  # where that is
    expects_nan: bool = False

    @property
    def error(self) -> float:
        return ratio(self.distance, self.size)


def measure(actual: Tensor, expected: Tensor) -> Measurement:
    page_out()  # the tensors that were measured before
    shape = tuple(expected.shape)
    if actual.shape != expected.shape:
        return Measurement(shape, norm(expected), math.nan)
    if not expected.numel():
        return Measurement(shape, 0.0, 0.0)
    ours, theirs = _comparable(actual, expected)
    squares = sum(float(chunk.dot(chunk)) for chunk in theirs.split(CHUNK))
    typical = ratio(squares, sum(float(chunk.abs().sum()) for chunk in theirs.split(CHUNK)))

    off, along, worst, place = 0.0, 0.0, -1.0, 0
    for start in range(0, len(theirs), CHUNK):
        wanted = theirs[start : start + CHUNK]
        difference = ours[start : start + CHUNK] - wanted
        off, along = off + float(difference.dot(difference)), along + float(difference.dot(wanted))
        relative = difference.abs_().div_(wanted.abs().add_(typical or 1.0))
        if not math.isnan(worst) and not (largest := float(relative.amax())) <= worst:
            worst, place = largest, start + int(relative.numpy().argmax())

    element = _element(actual, expected, place // (2 if expected.is_complex() else 1))
    if not math.isfinite(off):
        return Measurement(shape, norm(theirs), math.nan, worst=element, expects_nan=bool(theirs.isnan().any()))
    return Measurement(shape, math.sqrt(squares), math.sqrt(off), typical, ratio(along, squares), worst, element)


def norm(x: Tensor) -> float:
    """The L2 norm of the finite elements."""
    return float(_flat(x).double().nan_to_num(0.0, 0.0, 0.0).norm())


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else (part * math.inf if part else 0.0)


def _flat(x: Tensor) -> Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).detach().reshape(-1)


def _comparable(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Flat, in a type that holds their squares. Equal infinities become zero, and masks are scaled down."""
    ours, theirs = _flat(actual), _flat(expected)
    dtype = torch.float32 if theirs.is_floating_point() and theirs.element_size() <= 4 else torch.float64
    ours, theirs = ours.to(dtype), theirs.to(dtype)
    peak = max(map(abs, map(float, theirs.aminmax())))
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


def _element(actual: Tensor, expected: Tensor, place: int) -> Element:
    index: tuple[int, ...] = ()
    for length in reversed(expected.shape):
        place, position = divmod(place, length)
        index = (position, *index)
    return Element(index, *(complex(x[index].item()).real for x in (actual, expected)))
