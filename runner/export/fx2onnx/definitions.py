"""Operators that ONNX lacks, written in simpler torch operators.

Most are applied like torch's own decompositions, after autograd. Those whose gradient is an operator of its own are
applied before it, so that autograd derives the gradient from the definition.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.export.graph import Unsupported
from runner.export.tables import Table

aten = torch.ops.aten

Definition = Callable[..., Any]
AFTER_AUTOGRAD, BEFORE_AUTOGRAD = Table(), Table()
defines, defines_with_gradient = AFTER_AUTOGRAD.register, BEFORE_AUTOGRAD.register
LONGEST_TRANSFORM = 4096  # a Fourier transform becomes a matrix product, whose matrix is part of the graph


# Element by element.


@defines(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@defines(aten.log10.default)
def log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@defines(aten.signbit.default)
def sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)  # the second finds -0.0


@defines(aten.copysign.Tensor)
def copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    return torch.where(sign_bit(sign), -x.abs(), x.abs())


@defines(aten.copysign.Scalar)
def copy_sign_of_number(x: Tensor, sign: float) -> Tensor:
    return x.abs() * math.copysign(1, sign)


@defines(aten.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = torch.where(y == 0, 0.0, y / x).atan()
    return torch.where(sign_bit(x), angle + torch.where(sign_bit(y), -math.pi, math.pi), angle)


@defines(aten.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    return (x.double().square() + y.double().square()).sqrt().to(torch.result_type(x, y))


@defines(aten.fmax.default)
def maximum_of_numbers(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | y.isnan(), x, y)


@defines(aten.fmin.default)
def minimum_of_numbers(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | y.isnan(), x, y)


@defines(aten.round.decimals)
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


@defines_with_gradient(aten.polar.default)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(size * angle.cos(), size * angle.sin())


# Along an axis.


def _scan(parts: list[Tensor], dim: int, combine: Callable[[list[Tensor], list[Tensor]], list[Tensor]]) -> list[Tensor]:
    """In about log2(length) rounds. `combine` takes the earlier and the later values."""
    length = parts[0].shape[dim] if parts[0].ndim else 1
    distance = 1
    while distance < length:
        earlier, later = ([x.narrow(dim, start, length - distance) for x in parts] for start in (0, distance))
        combined = zip(parts, combine(earlier, later), strict=True)
        parts, distance = [torch.cat([x.narrow(dim, 0, distance), new], dim) for x, new in combined], 2 * distance
    return parts


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor]) -> Definition:
    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        stays = beats(earlier[0], later[0]) | (earlier[0].isnan() & ~later[0].isnan())
        return [torch.where(stays, *pair) for pair in zip(earlier, later, strict=True)]

    return lambda x, dim: tuple(_scan([x, torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1], dim, combine))


AFTER_AUTOGRAD |= {aten.cummax.default: _running_extreme(torch.gt), aten.cummin.default: _running_extreme(torch.lt)}


@defines(aten.logcumsumexp.default)
def log_cumulative_sum(x: Tensor, dim: int) -> Tensor:
    """In float64, like torch's kernel. Its gradient subtracts two such sums, which can be large."""
    return _scan([x.double()], dim, lambda earlier, later: [torch.logaddexp(earlier[0], later[0])])[0].to(x.dtype)


def _of_rank(x: Tensor, ranks: Tensor | int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """NaN sorts last."""
    order = torch.where(x.isnan(), math.inf, x).argsort(dim=dim, stable=True)
    positions = order.gather(dim, torch.zeros_like(order.sum(dim, keepdim=True)) + ranks)
    found = (x.gather(dim, positions), positions)
    return found if keepdim else (found[0].squeeze(dim), found[1].squeeze(dim))


@defines(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _of_rank(x, k - 1, dim, keepdim)


@defines(aten.nanmedian.dim)
def median_of_numbers(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _of_rank(x, ((~x.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2, dim, keepdim)


@defines(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    (value, position), (has_nan, first_nan) = median_of_numbers(x, dim, keepdim), x.isnan().max(dim, keepdim)
    return torch.where(has_nan, math.nan, value) if x.is_floating_point() else value, first_nan.where(has_nan, position)


AFTER_AUTOGRAD[aten.median.default] = lambda x: median(x.flatten(), 0)[0]
AFTER_AUTOGRAD[aten.nanmedian.default] = lambda x: median_of_numbers(x.flatten(), 0)[0]


@defines(aten.searchsorted.Tensor)
def search_sorted(
    bounds: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Tensor:
    """It counts the bounds below each value, so their order does not matter."""
    bounds = bounds if bounds.ndim == 1 else bounds[..., None, :]
    above = bounds > x[..., None] if right or side == "right" else bounds >= x[..., None]
    return (~above).sum(-1).to(torch.int32 if out_int32 else torch.int64)


@defines(aten.histc.default)
def histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high:
        raise Unsupported("histc needs a min and a max")
    positions = ((x - low) * bins / (high - low)).clamp(0, bins - 1).long().flatten()
    return x.new_zeros(bins).scatter_add(0, positions, ((x >= low) & (x <= high)).to(x.dtype).flatten())


# At positions that tensors give.


@defines_with_gradient(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, new: Tensor, reduce: str, *, include_self: bool = True) -> Tensor:
    along = [-1 if axis == dim % new.ndim else 1 for axis in range(new.ndim)]
    return x.scatter_reduce(dim, index.long().reshape(along).expand(new.shape), new, reduce, include_self=include_self)


@defines_with_gradient(aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return torch.where(torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True), value.to(x.dtype), x)


@defines_with_gradient(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].reshape(index.shape)


@defines(aten.put.default)
def put(x: Tensor, index: Tensor, new: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], new.flatten(), accumulate).reshape(x.shape)


@defines_with_gradient(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, new: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0).reshape(mask.shape)
    return torch.where(mask, new.flatten()[positions], x) if new.numel() else x.clone()


@defines_with_gradient(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    tokens: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    ends_with_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    if by_frequency:
        raise Unsupported("an embedding bag must not have scale_grad_by_freq")
    count, tokens = len(offsets) - ends_with_offset, tokens.long()
    starts = tokens.new_zeros(len(tokens) + 1).scatter_add(0, offsets.long(), torch.ones_like(offsets).long())
    bags = torch.where(tokens == padding, count, starts.cumsum(0)[:-1] - 1)  # the bag after the last is dropped
    rows = table[tokens] if weights is None else table[tokens] * weights[:, None]
    reduction = ("sum", "mean", "amax")[mode]
    pooled = index_reduce(table.new_zeros(count + 1, table.shape[1]), 0, bags, rows, reduction, include_self=False)
    return pooled[:count], bags, bags, bags  # only torch's own gradient would read the other three


# Products and distances.


@defines(aten.addbmm.default)
def add_products(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not x.is_floating_point():
        alpha, beta = int(alpha), int(beta)  # as torch does
    total = alpha * left.bmm(right).sum(0, dtype=x.dtype)
    return total + beta * x if beta else total


@defines(aten._grouped_mm.default)
def grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *options: Any) -> Tensor:
    """`offs` are the ends of the groups. Each group is multiplied at full size, with zeros outside it."""
    if any(option is not None for option in options):
        raise Unsupported("a grouped product must not have a bias or another type")
    if offs is None:
        return left @ right
    columns = right.shape[1] if left.ndim == 3 else left.shape[1]
    places = torch.arange(left.shape[0] if right.ndim == 3 else columns)
    inside = (places >= functional.pad(offs[:-1], [1, 0])[:, None]) & (places < offs[:, None])
    if right.ndim == 3:
        return (left.where(inside[:, :, None], 0) @ right).sum(0)
    if left.ndim == 3:
        return (left @ right.where(inside[:, None], 0)).sum(0)
    return left.where(inside[:, None], 0) @ right.where(inside[:, :, None], 0)


@defines_with_gradient(aten._trilinear.default)
def trilinear(first: Tensor, second: Tensor, third: Tensor, *axes: Any) -> Tensor:
    """The first three lists of axes are those that each operand lacks, and the fourth those to sum over."""
    every = range(first.ndim + len(axes[0]))
    present = [[axis for axis in every if axis not in lacked] for lacked in axes[:4]]
    return torch.einsum(first, present[0], second, present[1], third, present[2], present[3])


@defines_with_gradient(aten._weight_norm_interface.default)
def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norm = torch.norm_except_dim(direction, 2, dim)
    return direction * (size / norm), norm


@defines_with_gradient(aten._cdist_forward.default)
def distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], p, dim=-1)


@defines_with_gradient(aten._pdist_forward.default)
def pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    pairs = torch.tensor([(one, other) for one in range(len(x)) for other in range(one + 1, len(x))]).long().view(-1, 2)
    return torch.linalg.vector_norm(x[pairs[:, 0]] - x[pairs[:, 1]], p, dim=-1)


@defines(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """By substitution, one column at a time. Linear attention solves such a system for each chunk."""
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if not unitriangular:
        diagonal = a.diagonal(0, -2, -1)[..., None]
        a, b = a / diagonal, b / diagonal
    strict = a.triu(1) if upper else a.tril(-1)
    for column in reversed(range(a.shape[-1])) if upper else range(a.shape[-1]):
        b = b - strict[..., column : column + 1] * b[..., column : column + 1, :]
    return b


# Fourier transforms.


def _over(dims: Sequence[int], real: Tensor, imaginary: Tensor, normalization: int, forward: bool) -> list[Tensor]:
    """The real and the imaginary part of the transform over these axes."""
    for dim in dims:
        if (length := real.shape[dim]) > LONGEST_TRANSFORM:
            raise Unsupported(f"a Fourier transform may have at most {LONGEST_TRANSFORM} points")
        steps = torch.arange(length)
        angles = (steps[:, None] * steps % length).to(real.dtype) * ((-2 if forward else 2) * math.pi / length)
        cosine, sine = (x * length ** -(normalization / 2) for x in (angles.cos(), angles.sin()))
        a, b = real.movedim(dim, -1), imaginary.movedim(dim, -1)
        real, imaginary = (a @ cosine - b @ sine).movedim(-1, dim), (a @ sine + b @ cosine).movedim(-1, dim)
    return [real, imaginary]


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    real, imaginary = torch.view_as_real(x.resolve_conj()).unbind(-1)
    return real, imaginary


@defines_with_gradient(aten._fft_c2c.default)
def fourier(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return torch.complex(*_over(dims, *_parts(x), normalization, forward))


@defines_with_gradient(aten._fft_r2c.default)
def fourier_of_real(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    length = x.shape[dims[-1]] // 2 + 1 if onesided else x.shape[dims[-1]]
    return torch.complex(*(each.narrow(dims[-1], 0, length) for each in _over(dims, x, x * 0, normalization, True)))


@defines_with_gradient(aten._fft_c2r.default)
def fourier_to_real(x: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    """The half of the spectrum that is left out mirrors the given one, so most frequencies count twice."""
    frequencies = torch.arange(length // 2 + 1)
    counts = 2 - (2 * frequencies % length == 0).long()
    halves = (
        each.movedim(dims[-1], -1)[..., : len(counts)] * counts
        for each in _over(dims[:-1], *_parts(x), normalization, False)
    )
    real, imaginary = (functional.pad(half, [0, length - len(counts)]) for half in halves)
    return _over([-1], real, imaginary, normalization, False)[0].movedim(-1, dims[-1])
