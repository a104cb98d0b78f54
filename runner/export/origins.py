"""Which module, and which line of the user's code, is running."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from runner.export.graph import Origin

_TORCH = str(Path(torch.__file__).parent) + "/"
_EXPORTERS = str(Path(__file__).parent) + "/"


class Whereabouts:
    """Follows a model's forward pass. After an exception it still points at the module that raised."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._running = [""]

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._paths:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    @property
    def module(self) -> str:
        return self._running[-1]

    def origin(self) -> Origin:
        frame = inspect.currentframe()
        while frame and not is_user_code(frame.f_code.co_filename):
            frame = frame.f_back
        return Origin(self.module, "forward", f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "")

    def _enter(self, module: nn.Module, *_: object) -> None:
        self._running.append(self._paths[module])

    def _leave(self, *_: object) -> None:
        self._running.pop()


def is_user_code(file: str) -> bool:
    return not file.startswith((_TORCH, _EXPORTERS, contextlib.__file__, "<"))
