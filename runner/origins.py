"""Which module, which phase of the step, and which line of the user's code an operator comes from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Container, ContextManager, Iterator, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from runner.errors import Phase

_OUR_FOLDERS = [f"{Path(__file__).parent / folder}/" for folder in ("export", "devices", "reference", "checks")]
_NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", *_OUR_FOLDERS, __file__, contextlib.__file__, "<")


@dataclass(frozen=True)
class Origin:
    module: str = ""  # as `named_modules` gives it; empty for the model itself
    phase: Phase = "forward"
    source: str = ""  # file:line

    def __str__(self) -> str:
        place = f"module {self.module!r}" if self.module else "the top module"
        return f"{place} ({', '.join(filter(None, [self.phase, self.source]))})"


class Hooked(NamedTuple):
    module: nn.Module
    entering: RemovableHandle
    leaving: RemovableHandle


def hook_modules(
    root: nn.Module, enter: Callable[..., Any], leave: Callable[..., Any], only: Container[str] | None = None
) -> list[Hooked]:
    """Calls `enter(path, module, arguments, keywords)` and `leave(path, module, arguments, result)` around each call.

    As torch's hooks, they may return replacements. What a module's other hooks do counts as that module's work. A
    scripted module takes no hooks, and counts as its caller's code. So does one that torch.compile has wrapped, whose
    graph would ignore them.
    """
    hooked, compiled = [], tuple(f"{path}." for path, module in root.named_modules() if path and _is_compiled(module))
    for path, module in root.named_modules():
        if f"{path}.".startswith(compiled):
            continue
        if (only is None or path in only) and not isinstance(module, torch.jit.ScriptModule):
            entering = module.register_forward_pre_hook(functools.partial(enter, path), with_kwargs=True, prepend=True)
            hooked.append(Hooked(module, entering, module.register_forward_hook(functools.partial(leave, path))))
    return hooked


def _is_compiled(module: nn.Module) -> bool:
    own = vars(module)
    return bool(own.get("_compiled_call_impl")) or hasattr(own.get("forward"), "_torchdynamo_orig_callable")


@contextlib.contextmanager
def watching_modules(root: nn.Module, enter: Callable[..., Any], leave: Callable[..., Any]) -> Iterator[None]:
    """As `hook_modules`, within the block."""
    with contextlib.ExitStack() as stack:
        for each in hook_modules(root, enter, leave):
            stack.enter_context(each.entering)
            stack.enter_context(each.leaving)
        yield


class OriginTracker:
    """Follows a model's passes. After an exception it still points at the module that raised."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._running = [""]
        self._by_autograd_node: dict[int, Origin] = {}

    def following(self) -> ContextManager[None]:
        return watching_modules(self._model, self._enter, self._leave)

    @property
    def module(self) -> str:
        return self._running[-1]

    def origin(self) -> Origin:
        return Origin(self.module, "forward", calling_line())

    def origin_in_dispatch(self) -> Origin:
        """Call within a TorchDispatchMode. A backward operator gets the origin of its forward operator."""
        if autograd_node := torch._C._current_autograd_node():
            forward = self._by_autograd_node.get(autograd_node._sequence_nr(), Origin())
            return dataclasses.replace(forward, phase="backward")
        origin = self.origin()
        # Autograd numbers its node before the operator is dispatched, and the number stays until the next node.
        self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, origin)
        return origin

    def _enter(self, path: str, *_: object) -> None:
        self._running.append(path)

    def _leave(self, *_: object) -> None:
        self._running.pop()


def calling_line(*skipped_files: str) -> str:
    """The innermost line of the user's code that is running."""
    frame = inspect.currentframe()
    while frame and (not is_user_code(file := frame.f_code.co_filename) or file in skipped_files):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def is_user_code(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)
