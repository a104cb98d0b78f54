"""Faults of inductor at one shape."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.replay.parts import Apply, Fit
from benchmarks.replay.programs import Case, Compiled


class Attention(nn.Module):
    """It has as many tokens as heads, and as a head has features, so a wrong order of axes still fits."""

    def __init__(self, in_one_move: bool) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        self.in_one_move = in_one_move

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (4, 4)) for layer in (self.query, self.key, self.value))
        k = k.permute(0, 2, 3, 1) if self.in_one_move else k.transpose(1, 2).contiguous().transpose(-2, -1)
        return ((q.transpose(1, 2) @ k) * 0.5).softmax(-1) @ v.transpose(1, 2)


def permuted_keys(in_one_move: bool = True) -> Compiled:
    return Compiled(Attention(in_one_move), (torch.randn(2, 4, 16),))


def overhanging_window(ceil_mode: bool = True) -> Compiled:
    model = Fit(nn.Conv2d(3, 4, 3), nn.AvgPool2d(3, 2, ceil_mode=ceil_mode), nn.Flatten(), nn.LazyLinear(5))
    x = torch.randn(4, 3, 12, 12)
    model(x)
    return Compiled(model, (x,), training=True)


class Memory(nn.Module):
    """Changes a table in place, which it is given."""

    def __init__(self, change: str) -> None:
        super().__init__()
        self.project, self.change = nn.Linear(8, 8), change

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        rows = torch.arange(len(table))
        match self.change:
            case "write, then mirror":
                table[rows] = table * 0.5
                table += table.flip(0)
            case "mirror as a list":
                torch._foreach_add_([table], [table.flip(0)])
            case "mirror":
                table += table.flip(0)
        return self.project(x) + table


def _memory(change: str) -> Compiled:
    return Compiled(Memory(change), (torch.randn(6, 8), torch.randn(6, 8)))


def mirror_after_write() -> Compiled:
    return _memory("write, then mirror")


def mirror_in_foreach() -> Compiled:
    return _memory("mirror as a list")


class Drain(nn.Module):
    """Reads a queue with new rows in it, and empties the queue."""

    def __init__(self, empties: bool) -> None:
        super().__init__()
        self.project, self.empties = nn.Linear(8, 8), empties

    def forward(self, x: Tensor, queue: Tensor) -> Tensor:
        filled = queue.slice_scatter(self.project(x), dim=0, start=2, end=4)
        if self.empties:
            queue.zero_()
        return filled


def result_in_cleared_input(empties: bool = True) -> Compiled:
    return Compiled(Drain(empties), (torch.randn(2, 8), torch.randn(6, 8)))


def _darkest(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).amin(-1).float() / 255


def minimum_of_bytes(dtype: torch.dtype = torch.uint8) -> Compiled:
    model = nn.Sequential(Apply(partial(_darkest, dtype=dtype)))
    return Compiled(model, (torch.randint(20, 255, (4, 8, 64), dtype=torch.uint8),))


CASES = [
    Case(
        "pytorch/pytorch/issues/195320",
        "Inductor's attention fusion takes any permutation of the keys for a transpose",
        permuted_keys,
        twin=partial(permuted_keys, in_one_move=False),
    ),
    Case(
        "pytorch/pytorch/issues/198119",
        "Inductor's gradient of average pooling divides an overhanging window by the whole kernel",
        overhanging_window,
        twin=partial(overhanging_window, ceil_mode=False),
    ),
    Case(
        "pytorch/pytorch/issues/198270",
        "After `index_put_`, inductor reads a flipped tensor while it writes it",
        mirror_after_write,
        twin=partial(_memory, "mirror"),
    ),
    Case(
        "pytorch/pytorch/issues/198033",
        "Inductor's `_foreach_add_` reads its target while it writes it",
        mirror_in_foreach,
        twin=partial(_memory, "mirror"),
    ),
    Case(
        "pytorch/pytorch/pull/198096",
        "Inductor keeps a result in an input that is cleared later",
        result_in_cleared_input,
        twin=partial(result_in_cleared_input, empties=False),
    ),
    Case(
        "pytorch/pytorch/pull/191543",
        "Inductor's minimum of 8-bit integers includes lanes that hold no data",
        minimum_of_bytes,
        twin=partial(minimum_of_bytes, dtype=torch.int32),
    ),
]
