"""torch's process-wide settings, which a device changes and the caller of the Python API must get back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from runner.devices.pytorch import float32

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


_SETTINGS: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),
    (_current_gpu, lambda index: torch.cuda.set_device(index or 0)),
    (float32.PRODUCTS.read, float32.PRODUCTS.write),
    (float32.CUDNN.read, float32.CUDNN.write),
    # A transform may set these.
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.mem_efficient_sdp_enabled, torch.backends.cuda.enable_mem_efficient_sdp),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
]


class TorchSettings:
    """The settings that one compiled step runs under."""

    def __init__(self) -> None:
        self._changed: dict[Setting, Any] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A change made in one block applies to later blocks, but never outside. Random generators are restored."""
        with ExitStack() as stack:
            stack.callback(_write, _read())
            stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
            stack.enter_context(float32.declared())
            before = _read()
            _write(self._changed)
            try:
                yield
            finally:
                self._changed |= {each: value for each, value in _read().items() if value != before[each]}


def _read() -> dict[Setting, Any]:
    return {setting: setting[0]() for setting in _SETTINGS}


def _write(values: dict[Setting, Any]) -> None:
    for (read, write), value in values.items():
        if read() != value:
            write(value)
