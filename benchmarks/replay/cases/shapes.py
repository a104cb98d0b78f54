"""Faults that the first call does not have: they need another size, or another number."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.replay.parts import Apply
from benchmarks.replay.programs import Case, Compiled, Kernel


def _at_lengths(layer: nn.Module, first: int, *others: int) -> Compiled:
    model = nn.Sequential(nn.Linear(8, 8), layer)
    return Compiled(model, (torch.randn(2, first, 8),), [(torch.randn(2, length, 8),) for length in others])


def rounded_length() -> Compiled:
    return _at_lengths(Apply(lambda x: x.sum(1) / round(x.shape[1], -1)), 20, 23, 38)


def _rounded_by_division() -> Compiled:
    return _at_lengths(Apply(lambda x: x.sum(1) / ((x.shape[1] + 5) // 10 * 10)), 20, 23, 38)


def reversed_repeats() -> Compiled:
    model = nn.Sequential(Apply(lambda x: (x.T + 1).flatten().repeat_interleave(2).flip(0)))
    return Compiled(model, (torch.randn(4, 4),), [(torch.randn(6, 6),), (torch.randn(3, 3),)])


def filled_with_a_size(compares: bool = False) -> Compiled:
    """A mask that is true if there is any token after the first."""

    def gate(x: Tensor) -> Tensor:
        count = x.shape[1] - 1
        mask = torch.full((8,), count) > 0 if compares else torch.full((8,), count, dtype=torch.bool)
        return x * mask.sum() / 8

    return _at_lengths(Apply(gate), 4, 6, 9)


def stale_bound(backend: str = "inductor") -> Kernel:
    def capped(x: Tensor, bound: float) -> Tensor:
        return functional.silu(x).clamp(max=bound) * x.clamp(-bound, bound)

    first, *others = ((torch.randn(4, 16, requires_grad=True), bound) for bound in (2.0, 1.5, 1.0, 0.5))
    return Kernel(torch.compile(capped, backend=backend), capped, first, others)


CASES = [
    Case(
        "pytorch/pytorch/issues/198064",
        "torch.compile does not round a symbolic size to tens",
        rounded_length,
        twin=_rounded_by_division,
    ),
    Case(
        "pytorch/pytorch/pull/190966",
        "With symbolic sizes, inductor's index into a flipped, repeated tensor is negative",
        reversed_repeats,
        library="torch-2.10.0",
    ),
    Case(
        "pytorch/pytorch/issues/194062",
        "Inductor's `full` ignores the type if the value is a symbolic size",
        filled_with_a_size,
        twin=partial(filled_with_a_size, compares=True),
    ),
    Case(
        "pytorch/pytorch/issues/194976",
        "Inductor keeps an earlier call's number as the bound of `clamp`",
        stale_bound,
        twin=partial(stale_bound, "aot_eager"),
    ),
]
