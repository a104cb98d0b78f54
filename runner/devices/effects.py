"""What a forward pass does to its arguments, apart from reading them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from runner.host import layouts
from runner.measuring import same_bits
from runner.step import Tensors


class Effects:
    """Made before the pass, in every step. So it only keeps what is there, and compares when it is asked."""

    def __init__(self, batch: Tensors, arguments: Tensors, autocast: torch.dtype | None = None) -> None:
        """`arguments` are the copies of `batch` that the pass is given."""
        self.batch, self.arguments, self.autocast = batch, arguments, autocast
        self._versions = {key: _version(x) for key, x in arguments.items()}
        self._output_addresses: dict[str, int] = {}

    def note_outputs(self, outputs: Any) -> None:
        items = outputs.items() if isinstance(outputs, dict) else ()  # the reference refuses anything else later
        self._output_addresses = {key: x.data_ptr() for key, x in items if layouts.has_address(x)}

    def changed(self) -> list[str]:
        """The arguments that now hold other values."""
        return [key for key, x in self.arguments.items() if not _is_same(x.detach().cpu(), self.batch[key].cpu())]

    def written(self) -> list[str]:
        """Also those that were given the values that they had, and those in one block of memory with a written one."""
        changed = self.changed()
        return [key for key, x in self.arguments.items() if key in changed or _version(x) != self._versions[key]]

    def shared(self) -> set[tuple[str, str]]:
        """Each output that lies within an argument, with that argument."""
        spans = {key: layouts.addresses(x) for key, x in self.arguments.items() if layouts.has_address(x)}
        outputs = self._output_addresses.items()
        return {(output, key) for output, address in outputs for key, span in spans.items() if address in span}

    def touched(self) -> list[str]:
        """The arguments that were written to, or that share memory with an output."""
        return sorted({*self.written(), *(key for _, key in self.shared())})


def follow_effects(module: nn.Module) -> list[Effects]:
    """A list that gets those of each call of a step's module."""
    calls: list[Effects] = []

    def before(module: nn.Module, positional: Any, arguments: Tensors) -> None:
        calls.append(Effects({key: x.clone() for key, x in arguments.items()}, dict(arguments)))

    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
    module.register_forward_hook(lambda module, positional, outputs: calls[-1].note_outputs(outputs))
    return calls


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version  # inference mode counts no writes


def _is_same(one: Tensor, other: Tensor) -> bool:
    if one.layout != torch.strided:
        one, other = one.to_dense(), other.to_dense()
    return same_bits(one, other)
