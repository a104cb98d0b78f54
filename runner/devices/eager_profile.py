"""Timing each ATen operator of an eager step."""

from __future__ import annotations

import inspect
import time
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from runner.devices.base import Span
from runner.origins import Origin, OriginTracker
from runner.step import Step


class Stopwatch(TorchDispatchMode):
    """On a GPU it waits for each operator, so their sum is above a step's time."""

    def __init__(self, step: Step, place: torch.device) -> None:
        super().__init__()
        self.origins = OriginTracker(step.model)
        self.spans: list[Span] = []
        self._owners = {id(p): name.rpartition(".")[0] for name, p in step.trainable().items()}
        self._on_gpu = place.type == "cuda"
        self._update: Origin | None = None
        self._unclaimed: list[Span] = []

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        code = inspect.unwrap(type(optimizer).step).__code__
        self._update = Origin("", "update", f"{code.co_filename}:{code.co_firstlineno}")

    def end_update(self) -> None:
        self.spans += self._unclaimed
        self._update, self._unclaimed = None, []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origin = self._update or self.origins.origin_in_dispatch()
        started = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if self._on_gpu:
            torch.cuda.synchronize()
        span = Span(str(func.overloadpacket), origin, started, time.perf_counter() - started)
        if func.namespace != "profiler":  # the optimizer's marks for torch's own profiler
            (self._unclaimed if self._update else self.spans).append(span)
        if self._update and func._schema.is_mutable:
            self._claim([leaf for leaf in tree_flatten(args[0])[0] if isinstance(leaf, Tensor)])
        return result

    def _claim(self, written: list[Tensor]) -> None:
        """An update's operators belong to the parameter that is written next."""
        if self._update and len(written) == 1 and id(written[0]) in self._owners:
            origin = Origin(self._owners[id(written[0])], "update", self._update.source)
            self.spans += [Span(span.operator, origin, span.start, span.seconds) for span in self._unclaimed]
            self._unclaimed = []
