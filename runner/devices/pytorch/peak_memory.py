"""The most memory that torch's tensors take during a call, beyond what they took before it."""

from __future__ import annotations

import itertools
import os
from typing import Any, Callable
from unittest import mock

import torch

SILENT = "6"  # or the profiler would report an error on a machine without a GPU


def peak_bytes(place: torch.device, call: Callable[[], object]) -> int | None:
    """None where torch does not count them."""
    if place.type == "cpu":
        return _on_the_host(call)
    counter = getattr(torch, place.type, None)
    if counter is None or not hasattr(counter, "reset_peak_memory_stats"):
        return None
    counter.reset_peak_memory_stats(place)
    before = counter.memory_allocated(place)
    call()
    return int(counter.max_memory_allocated(place) - before)


def _on_the_host(call: Callable[[], object]) -> int | None:
    """The process's own size would not do, since the allocator keeps what has been freed."""
    if torch.autograd._profiler_enabled():  # the caller's, which a second one would end
        return None
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with mock.patch.dict(os.environ, KINETO_LOG_LEVEL=os.environ.get("KINETO_LOG_LEVEL", SILENT)), profiler:
        call()
    changes = [event.nbytes() for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(max(itertools.accumulate(changes), default=0))
