"""Hooks that see, and can replace, each floating-point tensor that enters or leaves a module."""

from __future__ import annotations

from typing import Any, Collection, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from runner.checks.choices import CHOICE, Choice, intercept_choices
from runner.checks.codes import CODES
from runner.origins import hook_modules
from runner.step import Tensors


class TapId(NamedTuple):
    """Identifies a tap. It is the same in every pass through a model, on any device."""

    path: str  # of the module, in the step's
    call: int  # how often that module was called before
    side: str  # "input", "output", or for a choice in the module's own code: "choice" for a top-k, or "codes"
    position: int  # among the floating-point tensors on that side, or among the choices

    @property
    def is_choice(self) -> bool:
        return self.side in (CHOICE, CODES)


class BoundaryHooks:
    """A compiler traces these methods along with the model, so they keep to plain Python."""

    def __init__(self, root: nn.Module, taps: Collection[TapId] | None = None, *, alone: bool = False) -> None:
        """Given `taps`, it looks only where those are, since tracing a hook takes longer than tracing most modules.

        `alone`: any other module counts as its caller's code, even if it makes a choice.
        """
        self._sites = None if taps is None else {(tap.path, tap.side) for tap in taps}
        paths = None if taps is None else {"", *(tap.path for tap in taps)}
        if taps is None or any(tap.is_choice for tap in taps):
            intercept_choices(root, self._choose)
            paths = paths if alone else None  # a choice belongs to the innermost module
        self._choices: dict[tuple[str, int], int] = {}
        self.running: list[tuple[str, int]] = []  # the calls in progress. Empty while a checkpoint recomputes
        self._calls: dict[str, int] = {}
        hooked = hook_modules(root, self._enter, self._leave, paths)
        self._last_hooks = [(each.module, each.leaving.id) for each in hooked]

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        """Returns the tensor with which the model goes on."""
        raise NotImplementedError

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        """Returns the indices with which the model goes on."""
        raise NotImplementedError

    def choose_again(self, choice: Choice) -> Tensor:
        """As `choose`, while a checkpoint recomputes."""
        return choice.indices

    def begin(self, batch: Tensors) -> None:
        """Called at the start of a forward pass."""

    def finish(self, outputs: Tensors) -> Tensors:
        return outputs

    def _choose(self, choice: Choice) -> Tensor:
        if not self.running:
            return self.choose_again(choice)
        path, call = self.running[-1]
        position = self._choices.get((path, call), 0)
        self._choices[path, call] = position + 1
        return self.choose(TapId(path, call, choice.side, position), choice)

    def _enter(self, path: str, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        if not path:
            self._keep_hooks_last()
            self.running, self._calls, self._choices = [("", 0)], {}, {}
            self.begin(keywords)
            return None
        call = self._calls.get(path, 0)
        replaced = self._map(TapId(path, call, "input", 0), (arguments, keywords))
        if self.running:
            self._calls[path] = call + 1
            self.running.append((path, call))
        return replaced

    def _leave(self, path: str, module: nn.Module, arguments: Any, result: Any) -> Any:
        result = self._map(TapId(path, self.running[-1][1] if self.running else 0, "output", 0), result)
        if self.running:
            self.running.pop()
        return result if path else self.finish(result)

    def _map(self, first: TapId, structure: Any) -> Any:
        if self._sites is not None and (first.path, first.side) not in self._sites:
            return structure
        if isinstance(structure, Tensor):  # which is much quicker to trace
            return self.cross(first, structure) if structure.is_floating_point() else structure
        leaves, layout = tree_flatten(structure)
        position, changed = 0, False
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                leaves[number] = self.cross(TapId(first.path, first.call, first.side, position), leaf)
                position, changed = position + 1, changed or leaves[number] is not leaf
        return tree_unflatten(leaves, layout) if changed else structure

    def _keep_hooks_last(self) -> None:
        """A device may add hooks of its own as it compiles. What they do to a module's output is that module's work."""
        for module, key in self._last_hooks:
            if list(module._forward_hooks)[-1] != key:
                module._forward_hooks[key] = module._forward_hooks.pop(key)
