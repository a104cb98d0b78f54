"""The reference of a pair: the original in float64, and again with the candidate's rounding."""

from __future__ import annotations

import dataclasses
import logging
from contextlib import contextmanager, nullcontext
from typing import Iterator

import torch

from runner.checks.layers.verdicts import FINEST_BITS
from runner.checks.pair.sides import Caller, Case, main_place
from runner.errors import InvalidInput, raising
from runner.formats import Format
from runner.measuring import measure
from runner.reference.arithmetic import computing
from runner.reference.kinks import KinkFinder
from runner.reference.rounding import WIDENED, Rounding, Widened, roundings
from runner.step import Step

log = logging.getLogger(__name__)

GARBAGE = 0.5  # the error of a kernel that reads float64 as if it were its own type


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
        for rounding in roundings(number_format):
            yield self._in(torch.float32 if self.dtype else None, rounding)  # or each tensor would be rounded twice

    def _takes(self, dtype: torch.dtype, sample: Case) -> bool:
        """The original may be a kernel itself."""
        try:
            outputs = self._in(dtype).forward(sample).outputs
        except Exception:
            log.info("The reference does not run in %s", dtype, exc_info=True)
            return False
        real = {key: x.detach() for key, x in self.first.outputs.items() if x.dtype in WIDENED and x.isfinite().all()}
        return all(measure(outputs[key].detach(), x).error < GARBAGE for key, x in real.items() if x.any())

    def _in(self, dtype: torch.dtype | None, rounding: Rounding | None = None) -> Caller:
        @contextmanager
        def arithmetic() -> Iterator[None]:
            step = Step(self._caller.side, {})
            with computing(step, self._place, rounding), Widened(dtype) if dtype else nullcontext():
                yield

        return dataclasses.replace(self._caller, dtype=dtype, arithmetic=arithmetic)
