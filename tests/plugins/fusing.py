"""A correct device that fuses pairs of operators in the forward pass, by their data flow alone.

A result is fused with the first operator that reads it, through any views, if the two are of a fusable sort. That
operator gets the result unrounded. Later readers, and the backward pass, get it as the format stores it. So any other
operator that reads it first, such as a `clone`, breaks the pair.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from runner.origins import OriginTracker
from runner.step import Step
from tests.doubles.arithmetic import Bfloat16, BlockFloatingPoint
from tests.plugins.fault_kinds import NORMS, PRODUCTS
from tests.plugins.simulated import Simulated, SimulatedExecutable

ADDS = ("add", "add_")
ACTIVATIONS = ("relu", "relu_", "hardtanh", "gelu", "silu", "tanh", "sigmoid")
SORTS = {"product": PRODUCTS, "norm": (*NORMS, "native_group_norm"), "activation": ACTIVATIONS, "add": ADDS}
SORT_OF = {name: sort for sort, names in SORTS.items() for name in names}


class Operator(NamedTuple):
    module: str  # only to name the place. It has no part in what is fused
    name: str

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


class Pair(NamedTuple):
    producer: Operator
    consumer: Operator

    def __str__(self) -> str:
        return f"{self.producer}+{self.consumer}"


@dataclass(frozen=True)
class Fusion:
    """One execution of a pair."""

    pair: Pair
    position: int  # of the intermediate, among the consumer's arguments
    producer_node: int  # the sequence numbers of the two in autograd's graph
    consumer_node: int


class _Intermediate(NamedTuple):
    producer: Operator
    node: int
    size: int
    unrounded: Tensor | None  # None if storing it did not round it


class Fusing(Simulated):
    def compile(self, step: Step, folder: Path) -> "FusingExecutable":
        return FusingExecutable(step, self.arithmetic)


class FusingExecutable(SimulatedExecutable):
    def __init__(self, step: Step, arithmetic: str) -> None:
        super().__init__(step, ARITHMETICS[arithmetic])
        self.fuser = Fuser(step.model)
        for module in step.module.modules():
            if isinstance(module, nn.Hardtanh):  # in place, autograd clones its input, which would break the pair
                module.inplace = False

    @contextmanager
    def computing(self) -> Iterator[None]:
        with sdpa_kernel(SDPBackend.MATH), self.arithmetic() as rounding, self.fuser.above(rounding):
            yield


class Fuser(TorchDispatchMode):
    """Any two operators of different SORTS fuse: a product and a norm, an add and a product, and so on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.fusions: list[Fusion] = []  # of the last step
        self._origins = OriginTracker(model)
        self._rounding: _KeepsUnrounded | None = None
        self._unread: WeakKeyDictionary[torch.UntypedStorage, _Intermediate] = WeakKeyDictionary()

    @contextmanager
    def above(self, rounding: "_KeepsUnrounded | None") -> Iterator[None]:
        """Fuses for one step. `rounding` is the mode of a 16-bit format, and is already active."""
        self.fusions, self._rounding = [], rounding
        with self._origins.following(), self:
            yield
        self._unread.clear()
        self._rounding = None

    def run_forward(self, operator: Operator, fusions: list[Fusion], func: Any, args: Any, kwargs: Any) -> Any:
        """Computes an operator of a fusable sort, which is the consumer in `fusions`."""
        return func(*args, **kwargs)

    def run_backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def forget_unrounded(self) -> None:
        """Within `run_forward`: the next operator is to read the result as it is stored."""
        if self._rounding:
            self._rounding.take()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        if torch._C._current_autograd_node():
            return self.run_backward(func, args, kwargs)
        if not _is_fusable(name, args):
            for x in _tensors_in([*args, *kwargs.values()]):
                self._unread.pop(x.untyped_storage(), None)
            return func(*args, **kwargs)
        operator = Operator(self._origins.module, name)
        node = torch.autograd._get_sequence_nr() - 1  # autograd makes its node before the operator is dispatched
        fusions, operands = self._fuse(operator, node, args)
        self.fusions += fusions
        if self._rounding:
            self._rounding.keep_next()
        results = self.run_forward(operator, fusions, func, operands, kwargs)
        self._offer(results[0] if isinstance(results, tuple) else results, operator, node)
        return results

    def _fuse(self, consumer: Operator, node: int, args: Any) -> tuple[list[Fusion], list[Any]]:
        """Returns the pairs that `consumer` ends, and its arguments with their intermediates unrounded."""
        fusions, operands = [], list(args)
        for position, x in enumerate(args):
            read = self._unread.pop(x.untyped_storage(), None) if isinstance(x, Tensor) else None
            if not read or read.size != x.numel() or SORT_OF[read.producer.name] == SORT_OF[consumer.name]:
                continue
            fusions.append(Fusion(Pair(read.producer, consumer), position, read.node, node))
            if read.unrounded is None:
                continue
            unrounded = read.unrounded.as_strided(x.shape, x.stride(), x.storage_offset())
            is_overwritten = position == 0 and consumer.name.endswith("_")
            operands[position] = x.copy_(unrounded) if is_overwritten else unrounded
        return fusions, operands

    def _offer(self, x: Tensor, producer: Operator, node: int) -> None:
        unrounded = self._rounding.take() if self._rounding else None
        if x.nbytes == x.untyped_storage().nbytes():  # otherwise it wrote into a part of a larger tensor
            self._unread[x.untyped_storage()] = _Intermediate(producer, node, x.numel(), unrounded)


def _is_fusable(name: str, args: Any) -> bool:
    if name not in SORT_OF or not args[0].is_floating_point():
        return False
    if name not in ADDS:
        return True
    # A residual sum, and not that with a mask, a constant or a parameter.
    return all(isinstance(x, Tensor) and x.shape == args[0].shape and not _is_parameter(x) for x in args[:2])


def _is_parameter(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            yield value


class _KeepsUnrounded:
    """Makes a format keep one result as it was before it was stored."""

    _is_wanted = False
    _kept: Tensor | None = None

    def keep_next(self) -> None:
        self._is_wanted = True

    def take(self) -> Tensor | None:
        """Also forgets it."""
        kept, self._kept, self._is_wanted = self._kept, None, False
        return kept

    def stored(self, x: Tensor) -> Tensor:
        if self._is_wanted:
            self._kept, self._is_wanted = x.clone(), False
        return super().stored(x)  # type: ignore[misc]


class _Bfloat16(_KeepsUnrounded, Bfloat16):
    pass


class _BlockFloatingPoint(_KeepsUnrounded, BlockFloatingPoint):
    pass


ARITHMETICS = {"fp32": nullcontext, "bf16": _Bfloat16, "mncore_half": _BlockFloatingPoint}
