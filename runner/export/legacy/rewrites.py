"""Calls that torch's TorchScript exporter refuses or gets wrong, rewritten as calls that it gets right.

A rewrite takes the arguments of the torch function, and returns None where the exporter needs no help.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.export import resampling
from runner.export.tables import Table

REWRITES = Table()
rewrites = REWRITES.register


@contextmanager
def untraced() -> Iterator[None]:
    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


@rewrites(functional.embedding)
def embedding(tokens: Tensor, table: Tensor, padding_idx: int | None, **options: Any) -> Tensor | None:
    """The exporter forgets that the padding row gets no gradient."""
    if padding_idx is None:
        return None
    rows = functional.embedding(tokens, table, **options)
    return torch.where((tokens == padding_idx % len(table)).unsqueeze(-1), rows.detach(), rows)


@rewrites(functional.rms_norm, torch.rms_norm)
def rms_norm(x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    mean_square = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normalized = x * torch.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return normalized if weight is None else normalized * weight


@rewrites(Tensor.__getitem__)
def index(x: Tensor, key: Any) -> Tensor | None:
    """The exporter merges several index tensors into one as if none were negative."""
    if not isinstance(key, tuple) or sum(map(_is_positions, key)) < 2:
        return None
    widths = [0 if part is None or part is ... else part.ndim if _is_mask(part) else 1 for part in key]
    parts, axis = [], 0
    for part, width in zip(key, widths, strict=True):
        parts.append(torch.as_tensor(part) % x.shape[axis] if _is_positions(part) else part)
        axis += x.ndim - sum(widths) if part is ... else width
    with torch._C.DisableTorchFunction():
        return x[tuple(parts)]


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)


def _is_positions(part: Any) -> bool:
    if isinstance(part, list):
        return not any(isinstance(item, bool) for item in part)
    return isinstance(part, Tensor) and not _is_mask(part)


@rewrites(torch.index_add, Tensor.index_add)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """The exporter keeps only one of the slices that go to the same position."""
    positions = index.long().reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
    return x.scatter_add(dim, positions.expand(source.shape), source * alpha)


@rewrites(Tensor.index_add_)
def index_add_in_place(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return x.copy_(index_add(x, *arguments, **options))


def _extreme(name: str, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
    """Among ties torch gives the gradient to the position that it returns, where ReduceMax shares it out."""
    if others or not (isinstance(dim, int) and x.requires_grad):
        return None
    positions = getattr(torch, f"arg{name}")(x, dim, keepdim=True)
    parts = [part if keepdim else part.squeeze(dim) for part in (x.gather(dim, positions), positions)]
    return getattr(torch.return_types, name)(parts)


REWRITES |= dict.fromkeys([torch.max, Tensor.max], functools.partial(_extreme, "max"))
REWRITES |= dict.fromkeys([torch.min, Tensor.min], functools.partial(_extreme, "min"))


@rewrites(Tensor.mT.__get__)  # type: ignore[attr-defined]
def transposed_matrices(x: Tensor) -> Tensor:
    return x.transpose(-2, -1)


@rewrites(Tensor.unfold)
def windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """The exporter needs the length of the axis, and loses track of it after padding."""
    axis = dimension % x.ndim
    positions = torch.arange(0, x.shape[axis] - size + 1, step)[:, None] + torch.arange(size)
    gathered = x.index_select(axis, positions.flatten()).reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
    return gathered.permute(*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1)


@rewrites(functional.pad)
def pad(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """The exporter loses track of the shape here, and then refuses operators that need it."""
    with torch._C.DisableTorchFunction():
        padded = functional.pad(x, *arguments, **options)
    return padded.reshape(padded.shape)


@rewrites(torch.channel_shuffle)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.reshape(len(x), groups, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


@rewrites(functional.scaled_dot_product_attention)
def grouped_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if not options.pop("enable_gqa", False):
        return None
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], x.ndim - 3) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, *others, **options)


@rewrites(functional.cross_entropy)
def cross_entropy(scores: Tensor, target: Tensor, label_smoothing: float, **options: Any) -> Tensor | None:
    """ONNX's loss knows neither label smoothing nor targets that are probabilities."""
    if not (label_smoothing or target.is_floating_point()) or scores.ndim < 2:
        return None
    classes, weight = scores.shape[1], options["weight"]
    column = (classes, *[1] * (scores.ndim - 2))
    weight = scores.new_ones(column) if weight is None else weight.reshape(column)
    if target.is_floating_point():
        counted, count = scores.new_ones(()), scores.new_full((), scores.numel() // classes)
    else:
        counted = target != options["ignore_index"]
        target = (target.unsqueeze(1) == torch.arange(classes).reshape(column)).to(scores.dtype)
        count = ((target * weight).sum(1) * counted).sum()
    smoothed = target * (1 - label_smoothing) + label_smoothing / classes
    losses = -(scores.log_softmax(1) * smoothed * weight).sum(1) * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[options["reduction"]]


def _resampled(operator: Callable[[Tensor], Tensor], x: Tensor, rank: int) -> Tensor:
    space = tuple(x.shape[-rank:])
    with untraced():
        matrices = resampling.measure(lambda impulses: operator(torch.from_numpy(impulses)).numpy(), space)
    for axis, matrix in enumerate(matrices, start=-rank):
        x = (x.transpose(axis, -1) @ torch.tensor(matrix, dtype=x.dtype)).transpose(axis, -1)
    return x


@rewrites(functional.interpolate)
def interpolate(x: Tensor, **options: Any) -> Tensor | None:
    if not (options["antialias"] or options["mode"] in ("area", "nearest-exact")):
        return None
    return _resampled(lambda impulses: functional.interpolate(impulses, **options), x, x.ndim - 2)


def _average_pool(pool: Callable[..., Tensor], rank: int, x: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
    """The exporter ignores a divisor."""
    if not (any(arguments[5:]) or options.get("divisor_override")):
        return None
    return _resampled(lambda impulses: pool(impulses, *arguments, **options), x, rank)


def _uneven_windows(x: Tensor, size: int | Sequence[int | None], rank: int) -> list[int] | None:
    """The size that adaptive pooling gives, unless plain pooling, which is all that the exporter writes, gives it."""
    pairs = list(zip(x.shape[-rank:], [size] * rank if isinstance(size, int) else size, strict=True))
    if all(count and length % count == 0 for length, count in pairs):
        return None
    return [count or length for length, count in pairs]


def _adaptive_average_pool(pool: Callable[..., Tensor], rank: int, x: Tensor, output_size: Any) -> Tensor | None:
    size = _uneven_windows(x, output_size, rank)
    return _resampled(lambda impulses: pool(impulses, size), x, rank) if size else None


def _adaptive_max_pool(rank: int, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    if return_indices or not (size := _uneven_windows(x, output_size, rank)):
        return None
    for axis in reversed(range(x.ndim - rank, x.ndim)):  # in this order ties go to the first element, as in torch
        length, count = x.shape[axis], size[axis - x.ndim]
        bounds = [(n * length // count, -(-(n + 1) * length // count)) for n in range(count)]
        windows = (x.narrow(axis, start, stop - start) for start, stop in bounds)
        x = torch.cat([window.max(axis, keepdim=True).values for window in windows], axis)
    return x


for _rank in (1, 2, 3):
    _fixed, _adaptive = getattr(functional, f"avg_pool{_rank}d"), getattr(functional, f"adaptive_avg_pool{_rank}d")
    REWRITES[_fixed] = functools.partial(_average_pool, _fixed, _rank)
    REWRITES[_adaptive] = functools.partial(_adaptive_average_pool, _adaptive, _rank)
    REWRITES[getattr(functional, f"adaptive_max_pool{_rank}d")] = functools.partial(_adaptive_max_pool, _rank)
