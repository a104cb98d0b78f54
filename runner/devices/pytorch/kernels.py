"""Which of torch's own kernels run within a call, and whether anything else has computed a value there."""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from runner.host.layouts import has_address

ALLOCATES = ("empty", "new_empty")  # by their prefixes
MOVES = (*ALLOCATES, "clone", "copy", "_to_copy", "_unsafe_view", "_local_scalar", "lift_fresh", "zero", "set_")


class Kernels(TorchDispatchMode):
    """Counts the operators that compute. Any compiler may leave views, copies and allocations to torch."""

    supports_higher_order_operators = True

    def __init__(self, source: str = "") -> None:
        """`source` is that of the graph. A custom operator that it does not name is the compiler's own."""
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._source = source

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_torchs(func) and tensors_in((args, kwargs)) and not (_is_view(func) or _starts(func, MOVES)):
            self.counts[_name(func)] += 1
        return func(*args, **(kwargs or {}))

    def _is_torchs(self, func: Any) -> bool:
        library = func.namespace
        return library in ("aten", "prims", "higher_order") or f"ops.{library}.{_name(func)}" in self._source


class Values(Kernels):
    """Also follows the values. One that torch reads, and has neither made nor been given, is a compiler's work.

    It goes by the content of memory, since a compiler may write into a tensor that torch has made.
    """

    def __init__(self, source: str, given: Iterable[Tensor]) -> None:
        super().__init__(source)
        self.compiler_ran = False
        self._given = {x.untyped_storage().data_ptr() for x in given if has_address(x)}
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tensors_in((args, kwargs))
        if _starts(func, "lift_fresh"):  # a literal of the model's, unless the memory is borrowed, as from NumPy
            self._note(x for x in operands if not _is_borrowed(x))
        if _is_view(func):
            return func(*args, **(kwargs or {}))
        if operands and not self._is_torchs(func):  # a profiler's mark takes no tensor
            self.compiler_ran = True
        self.read(operands)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if _starts(func, ALLOCATES):  # it may hold what a compiler wrote there in the last step, and will write again
            _bytes_of(result).zero_()
        self._note(operands + tensors_in(result))  # some operators write to operands, though their schema is silent
        return result

    def read(self, tensors: Iterable[Tensor]) -> None:
        self.compiler_ran = self.compiler_ran or any(each not in self._made for each in self._checksums(tensors))

    def _note(self, tensors: Iterable[Tensor]) -> None:
        if not self.compiler_ran:
            self._made.update(self._checksums(tensors))

    def _checksums(self, tensors: Iterable[Tensor]) -> list[int]:
        computed = [x for x in tensors if has_address(x) and x.untyped_storage().data_ptr() not in self._given]
        return [zlib.crc32(_bytes_of(x).cpu().numpy().data) for x in computed]


def tensors_in(structure: Any) -> list[Tensor]:
    return [x for x in tree_flatten(structure)[0] if isinstance(x, Tensor)]


def _bytes_of(x: Tensor) -> Tensor:
    """Of its whole storage, which a write through any view changes."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def _is_borrowed(x: Tensor) -> bool:
    storage = x.untyped_storage()
    return hasattr(storage, "resizable") and not storage.resizable()  # the oldest torch cannot tell


def _name(func: Any) -> str:
    return str(func.__name__).partition(".")[0]


def _starts(func: Any, prefixes: str | tuple[str, ...]) -> bool:
    return _name(func).startswith(prefixes)


def _is_view(func: Any) -> bool:
    return bool(getattr(func, "is_view", False))
