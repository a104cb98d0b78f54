"""Inputs on which kernels go wrong, made from the sample.

Tables, masks and lengths keep their values, since they may have a structure that a kernel relies on.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Callable, Iterator, Mapping

import torch
from torch import Tensor

from runner.checks.other_inputs import other_values
from runner.checks.pair.sides import Arguments, Case
from runner.formats import Format
from runner.measuring import is_finite, norm
from runner.step import Tensors

MOST_ACTIVATIONS = 3  # that are changed, each by itself
LARGE, SMALL = 2.0**6, 2.0**-10  # the squares of the first leave float16's range, and those of the other meet an eps
MEAN_BITS = 0.45  # of the mantissa, that a large mean takes. Its square then leaves hardly any for the variance
CONFIDENCE = 7.0  # the logarithm of the odds of the right label
ENOUGH_FOR_A_MEDIAN = 1 << 16  # elements
GAP = 3  # elements between two rows


def with_other_values(arguments: Arguments, seed: int) -> Case | None:
    """None if no argument can be changed."""
    case = _other_values(arguments, {}, torch.Generator().manual_seed(seed))
    return case and _still_sorted(case, arguments.tensors)


def hard_cases(arguments: Arguments, weights: Mapping[str, Tensor], number_format: Format, seed: int) -> Iterator[Case]:
    """`weights` are those that both sides can be given."""
    return (_still_sorted(case, arguments.tensors) for case in _cases(arguments, weights, number_format, seed))


def _still_sorted(case: Case, sample: Tensors) -> Case:
    """Indices that sort another argument of the sample, as `searchsorted` takes them, sort its new values."""
    orders = {
        name: torch.empty_like(indices).copy_(case.tensors[other].argsort())
        for name, indices in sample.items()
        for other, x in sample.items()
        if case.tensors[other] is not x and _sorts(indices, x)
    }
    return dataclasses.replace(case, tensors={**case.tensors, **orders})


def _sorts(indices: Tensor, x: Tensor) -> bool:
    if not (indices.dtype in (torch.int32, torch.int64) and _is_real(x) and indices.shape == x.shape):
        return False
    is_permutation = (indices.sort().values == torch.arange(x.shape[-1], device=indices.device)).all()
    return bool(is_permutation and (x.gather(-1, indices.to(x.device, torch.int64)).diff() >= 0).all())


def _other_values(arguments: Arguments, weights: Mapping[str, Tensor], generator: torch.Generator) -> Case | None:
    tensors, changeable = arguments.tensors, _changeable(arguments)

    def moved(x: Tensor) -> Tensor:
        """A tensor of one value, such as a new norm's weight, gets many."""
        factors = (0.5 + torch.rand(x.shape, generator=generator)).to(x)
        return x * factors if x.any() else (factors - 1) / 4

    def other(x: Tensor) -> Tensor:
        is_one_value = bool(x.min() == x.max())
        return moved(x) if is_one_value else next(iter(other_values(x)), x)

    others = {name: _changed(tensors[name], other) for name in changeable}
    if changeable:
        others.update(
            {name: _other_indices(x) for name, x in tensors.items() if _is_by_token(x, tensors[changeable[0]])}
        )
        others.update({name: moved(x) for name, x in tensors.items() if _is_new_weight(x, tensors[changeable[0]])})
    if not (others or weights):
        return None
    return Case("other values", {**tensors, **others}, {name: moved(x.detach()) for name, x in weights.items()})


def _cases(arguments: Arguments, weights: Mapping[str, Tensor], number_format: Format, seed: int) -> Iterator[Case]:
    tensors, changeable = arguments.tensors, _changeable(arguments)
    if case := _other_values(arguments, weights, torch.Generator().manual_seed(seed)):
        yield case

    offset = 2 ** round(MEAN_BITS * number_format.bits)
    changes: dict[str, Callable[[Tensor], Tensor]] = {
        "large magnitudes": lambda x: x * LARGE,
        "small magnitudes": lambda x: x * SMALL,
        "a large mean": lambda x: x + math.copysign(offset, float(_finite(x).sum())) * _typical(x),
    }
    most_axes = max((tensors[name].ndim for name in changeable), default=0)
    activations = [name for name in changeable if tensors[name].ndim >= min(most_axes, 2)][:MOST_ACTIVATIONS]
    for name in activations:
        for title, change in changes.items():
            yield Case(f"{title} of {name}", {**tensors, name: _changed(tensors[name], change)})
    yield from _confident(tensors, changeable, weights)
    if sparse := {name: _with_zeros(x) for name, x in tensors.items() if _is_real(x) and _are_probabilities(x)}:
        yield Case("probabilities of zero", {**tensors, **sparse})
    if number_format.is_narrow and activations and tensors[activations[0]].ndim > 1:
        first = tensors[activations[0]]
        alike = [name for name in activations if tensors[name].shape[:-1] == first.shape[:-1]]
        rows = {name: _equal_rows(tensors[name]) for name in alike}
        yield Case("equal rows", {**tensors, **rows}, of_incoming=_equal_rows)
    if any(x.numel() > 1 for x in tensors.values()):
        yield Case("non-contiguous tensors (gaps between rows)", tensors, layout=_with_gaps)
        yield Case("non-contiguous tensors (transposed)", tensors, layout=_transposed)


def _changeable(arguments: Arguments) -> list[str]:
    """Those that require a gradient. If none does, the largest tensors of real numbers."""
    real = {name: x for name, x in arguments.tensors.items() if _is_real(x)}
    if arguments.differentiated:
        return [name for name in real if name in arguments.differentiated]
    varied = {name: x for name, x in real.items() if ((x != x.min()) & (x != x.max())).any()}  # so no mask
    first, largest = next(iter(varied), None), max((x.numel() for x in varied.values()), default=0)
    return [name for name, x in varied.items() if name == first or x.numel() == largest]


def _is_real(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() > 1 and x.layout == torch.strided and x.numel() > 1


def _finite(x: Tensor) -> Tensor:
    return x.flatten() if is_finite(x) else x[x.isfinite()]


def _typical(x: Tensor) -> float:
    some = _finite(x)[:: x.numel() // ENOUGH_FOR_A_MEDIAN | 1]  # an odd step meets each column of most tensors
    return float(some.abs().median()) * 1.5 or norm(x) / math.sqrt(x.numel()) or 1.0


def _changed(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """With the same strides. Probabilities, and their logarithms, still add up to one."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if _are_probabilities(wide):
        values = change(wide.log()).softmax(-1)
    elif x.shape[-1] > 1 and bool(wide.max() < 1) and _is_one(wide.exp().sum(-1)):
        values = change(wide).log_softmax(-1)
    else:
        values = change(wide)
    return torch.empty_like(x).copy_(values)


def _are_probabilities(x: Tensor) -> bool:
    return x.shape[-1] > 1 and bool(x.min() >= 0) and _is_one(x.float().sum(-1))


def _with_zeros(probabilities: Tensor) -> Tensor:
    kept = probabilities.float() * (probabilities >= probabilities.median(-1, keepdim=True).values)
    return torch.empty_like(probabilities).copy_(kept / kept.sum(-1, keepdim=True))


def _equal_rows(x: Tensor) -> Tensor:
    """A running sum in 16 bits then errs in the same direction at every row."""
    return torch.empty_like(x).copy_(x[(0,) * (x.ndim - 1)]) if x.ndim > 1 and x.numel() else x


def _is_new_weight(x: Tensor, activation: Tensor) -> bool:
    return _is_real(x) and x.shape == activation.shape[-1:] and activation.ndim > 1 and bool((x == x[0]).all())


def _is_by_token(x: Tensor, activation: Tensor) -> bool:
    """Whether it holds a label or a position for each token. Offsets of sequences start at zero, and have one more."""
    lengths = {math.prod(activation.shape[:-1]), *activation.shape[1:-1]} if activation.ndim > 1 else set()
    return (
        x.dtype in (torch.int32, torch.int64)
        and x.ndim > 0
        and x.numel() > 1
        and bool({x.numel(), x.shape[-1]} & lengths)
    )


def _other_indices(x: Tensor) -> Tensor:
    """The same ones in other places, so they stay in range. Where some labels are ignored, more are."""
    if set(x.unique().tolist()) <= {0, 1}:  # a mask
        return x
    moved = torch.empty_like(x).copy_(x.roll(1, -1))
    if x.min() < 0:
        moved[..., ::3] = x.min()
    return moved


def _is_one(sums: Tensor) -> bool:
    return bool(((sums - 1).abs() < 0.05).all())


def _confident(tensors: Tensors, changeable: list[str], weights: Mapping[str, Tensor]) -> Iterator[Case]:
    """Where there are labels: logits that are nearly sure of them, or hidden states from which a matrix gives such."""
    for name in changeable:
        x = tensors[name]
        labels = _labels_for(x, tensors)
        if labels is None:
            continue
        matrices = [w for w in (*tensors.values(), *weights.values()) if w is not x and _is_real(w) and w.ndim == 2]
        head = next((w for w in matrices if w.shape[1] == x.shape[-1] and len(w) != len(x)), None)
        if int(labels.max()) < (x.shape[-1] if head is None else len(head)):
            yield Case("confident logits", {**tensors, name: _changed(x, _raising(labels, head))})
            return


def _labels_for(x: Tensor, tensors: Tensors) -> Tensor | None:
    """Those that are ignored become zero."""
    whole = (each for each in tensors.values() if each.dtype in (torch.int32, torch.int64) and each.numel())
    fitting = (each for each in whole if x.ndim > 1 and each.numel() == math.prod(x.shape[:-1]))
    return next((each.reshape(x.shape[:-1]).long().clamp(min=0).to(x.device) for each in fitting), None)


def _raising(labels: Tensor, head: Tensor | None) -> Callable[[Tensor], Tensor]:
    def change(x: Tensor) -> Tensor:
        matrix = None if head is None else head.detach().to(x)
        logits = x if matrix is None else x @ matrix.T
        lacking = logits.logsumexp(-1, keepdim=True) + CONFIDENCE - logits.gather(-1, labels[..., None])
        if matrix is None:
            return x.scatter_add(-1, labels[..., None], lacking)
        return x + lacking * matrix[labels] / matrix[labels].square().sum(-1, keepdim=True)

    return change


def _with_gaps(x: Tensor) -> Tensor:
    """As a slice of a wider tensor has them. They hold its own elements, so that a wrong index is still a valid one."""
    if x.layout != torch.strided or x.numel() < 2:
        return x.clone()
    if x.ndim == 1:
        return torch.stack([x, x.flip(0)], 1)[:, 0]
    return torch.cat([x, x.flip(-1)[..., :GAP]], -1).contiguous()[..., : x.shape[-1]]


def _transposed(x: Tensor) -> Tensor:
    if x.layout != torch.strided or x.ndim < 2:
        return x.clone()
    return x.transpose(-1, -2).clone(memory_format=torch.contiguous_format).transpose(-1, -2)
