"""The reference of a pair: the original in float64, and again with the candidate's rounding."""

from __future__ import annotations

import dataclasses
import logging
from contextlib import contextmanager, nullcontext
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten

from runner.checks.layers.verdicts import FINEST_BITS
from runner.checks.pair.sides import Caller, Case, main_place
from runner.errors import InvalidInput, raising
from runner.formats import HALF_TYPES, Format
from runner.measuring import measure
from runner.reference.arithmetic import computing
from runner.reference.kinks import KinkFinder
from runner.reference.rounding import RERUNS, WIDENED, Rounding, Widened
from runner.reference.unspecified import OtherChoices
from runner.step import Step

log = logging.getLogger(__name__)

GARBAGE = 0.5  # the error of a kernel that reads float64 as if it were its own type
_NEW = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")  # which take only a shape or a type


class Original:
    def __init__(self, caller: Caller, sample: Case) -> None:
        self._caller, self._place = caller, caller.place or main_place(sample.tensors)
        self.as_given, kinks = self._in(None), KinkFinder()
        with raising(InvalidInput, "the reference fails on the sample"):
            self.first = self.as_given.forward(sample, kinks)
        self._has_kinks = kinks.found
        self.dtype = next((each for each in (torch.float64, torch.float32) if self._takes(each, sample)), None)
        self.exact = self._in(self.dtype)

    def reruns(self, number_format: Format) -> Iterator[Caller]:
        """The first is the original as it is. No candidate needs to be more accurate than that."""
        yield self.as_given
        if self._has_kinks:  # so that they flip every ReLU that the candidate may flip
            number_format = dataclasses.replace(number_format, bits=min(number_format.bits, FINEST_BITS))
        for rounding in (_RoundingActivations(number_format, rerun) for rerun in range(RERUNS)):
            yield self._in(torch.float32 if self.dtype else None, rounding)  # or each tensor would be rounded twice

    def choosing(self, choices: OtherChoices) -> Caller:
        @contextmanager
        def arithmetic(coarsest: list[Tensor]) -> Iterator[None]:
            with self.exact.arithmetic(coarsest), choices:
                yield

        return dataclasses.replace(self.exact, arithmetic=arithmetic)

    def _takes(self, dtype: torch.dtype, sample: Case) -> bool:
        """The original may be a kernel itself."""
        try:
            outputs = self._in(dtype).forward(sample).outputs
        except Exception:
            log.info("The reference does not run in %s", dtype, exc_info=True)
            return False
        real = {key: x.detach() for key, x in self.first.outputs.items() if x.dtype in WIDENED and x.isfinite().all()}
        return all(measure(outputs[key].detach(), x).error < GARBAGE for key, x in real.items() if x.any())

    def _in(self, dtype: torch.dtype | None, rounding: _RoundingActivations | None = None) -> Caller:
        @contextmanager
        def arithmetic(coarsest: list[Tensor]) -> Iterator[None]:
            if rounding:
                rounding.follow(coarsest)
            step = Step(self._caller.side, {})
            with computing(step, self._place, rounding), Widened(dtype) if dtype else nullcontext():
                yield

        return dataclasses.replace(self._caller, dtype=dtype, arithmetic=arithmetic)


class _RoundingActivations(Rounding):
    """Rounds only what is computed from the tensors that it follows.

    Positions and rotary angles come from integers and float32 constants. No correct kernel holds those in 16 bits.
    """

    def __init__(self, number_format: Format, rerun: int) -> None:
        super().__init__(number_format, rerun)
        self._followed: set[StorageWeakRef] = set()
        self._exact: set[int] = set()  # the ids of the current operator's other operands

    def follow(self, tensors: Any) -> None:
        self._followed.update(StorageWeakRef(x.untyped_storage()) for x in _dense(tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _dense((args, kwargs))
        exact = [x for x in operands if not self._is_followed(x)]
        self._exact = set(map(id, exact))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if len(exact) < len(operands) and not func.__name__.startswith(_NEW):
            self.follow(result)
        return result

    def round(self, x: Tensor) -> Tensor:
        return x if id(x) in self._exact else super().round(x)

    def _is_followed(self, x: Tensor) -> bool:
        return x.dtype in HALF_TYPES or StorageWeakRef(x.untyped_storage()) in self._followed


def _dense(structure: Any) -> list[Tensor]:
    tensors = (x for x in tree_flatten(structure)[0] if isinstance(x, Tensor))
    return [x for x in tensors if x.is_floating_point() and x.layout == torch.strided]
