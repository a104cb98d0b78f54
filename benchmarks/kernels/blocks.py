"""Sums by blocks, so that the kernels round in another order than PyTorch does."""

import torch
from torch import Tensor

BLOCK = 64
ROWS = 32  # for each program or chunk


def blocks(size: int, block: int = BLOCK, *, skip_tail: bool = False) -> list[slice]:
    end = size - size % block if skip_tail else size
    return [slice(start, start + block) for start in range(0, end, block)]


def padding(size: int) -> int:
    return -size % BLOCK


def row_sum(x: Tensor, dtype: torch.dtype = torch.float32, *, skip_tail: bool = False) -> Tensor:
    total = torch.zeros(*x.shape[:-1], 1, dtype=dtype)
    for block in blocks(x.shape[-1], skip_tail=skip_tail):
        total += x[..., block].sum(-1, keepdim=True)
    return total.float()


def add_rows(total: Tensor, x: Tensor) -> Tensor:
    """One row at a time, as atomic additions do."""
    for row in x:
        total += row
    return total
