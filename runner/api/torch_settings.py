"""torch's process-wide settings, which a device changes and the caller of the Python API must get back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


_BACKENDS: Any = torch.backends
# The older switches come first, since setting one changes the newer ones.
_SETTINGS: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),
    (_current_gpu, lambda index: torch.cuda.set_device(index or 0)),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute(_BACKENDS.cudnn, "allow_tf32"),
    *(
        _attribute(each, "fp32_precision")
        for each in (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn)
    ),
]


class TorchSettings:
    """The settings that one compiled step runs under."""

    def __init__(self) -> None:
        self._changed: dict[Setting, Any] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A change made in one block applies to later blocks, but never outside. Random generators are restored."""
        callers = _read()
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            _write(self._changed)
            try:
                yield
            finally:
                self._changed |= {each: value for each, value in _read().items() if value != callers.get(each, value)}
                _write(callers)


def _read() -> dict[Setting, Any]:
    values = {}
    for setting in _SETTINGS:
        with suppress(RuntimeError):  # an older switch, once the newer ones have been used
            values[setting] = setting[0]()
    return values


def _write(values: dict[Setting, Any]) -> None:
    for (read, write), value in values.items():
        with suppress(RuntimeError):
            if read() == value:
                continue
        write(value)
