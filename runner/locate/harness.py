"""One module as a whole step, between the inputs and the incoming gradients that it had in its model.

A device shows gradients only through its update, so each input that needs one has a parameter added to it. The loss is
a weighted squared distance to targets that lie so that its gradient is the recorded one.

This file imports only torch, since a copy of it goes into each reproducer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

INPUT, OUTPUT, TARGET = "input_", "output_", "target_"
SLOT = "tensor:"  # followed by a key of the batch, it stands for that tensor among the arguments
NEXT_TO_ZERO = 1e-20  # and not zero throughout, or parity would replace it with random values


class ModuleHarness(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        path: str,
        call: tuple[Any, Any] | None,
        offsets: dict[str, list[int]],
        weights: dict[str, float],
        in_training: bool,
        is_symbolic: bool = False,
    ) -> None:
        """`call` holds the arguments and keywords. Without it the parameters are the outputs: an update alone."""
        super().__init__()
        self._path, self._call, self._weights, self._in_training = path, call, weights, in_training
        self._is_symbolic = is_symbolic
        self._offsets = nn.ParameterDict({key: _next_to_zero(shape) for key, shape in offsets.items()})
        owner, (*containers, name) = self, path.split(".")
        for container in containers:  # so that its tensors keep their names
            owner.add_module(container, nn.Module())
            owner = owner.get_submodule(container)  # type: ignore[assignment]
        owner.add_module(name, module)

    def train(self, mode: bool = True) -> ModuleHarness:
        """The module stays in its model's mode, also where only its forward pass is compiled."""
        super().train(self._in_training)
        self.training = mode
        return self

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        def argument(leaf: Any) -> Any:
            if not (isinstance(leaf, str) and leaf.startswith(SLOT)):
                return leaf
            key = leaf[len(SLOT) :]
            if key not in self._offsets:
                return batch[key].clone()
            x, offset = batch[key], self._offsets[key]
            if self._is_symbolic:  # a parameter's shape is static, and would fix the sizes of `x` too
                offset = offset.flatten().index_select(0, torch.arange(x.numel(), device=x.device)).reshape(x.shape)
            return x + offset.to(x.dtype)

        module = self.get_submodule(self._path)
        if self._call is None:
            outputs = numbered(OUTPUT, list(module.parameters()))
        else:
            arguments, keywords = tree_map(argument, self._call)
            outputs = numbered(OUTPUT, module(*arguments, **keywords))
        terms = [_total((outputs[key] - batch[TARGET + key]).square()) * w for key, w in self._weights.items()]
        return {**(outputs if self._call else {}), **({"loss": sum(terms[1:], terms[0])} if terms else {})}


def numbered(prefix: str, structure: Any) -> dict[str, Tensor]:
    tensors = [leaf for leaf in tree_flatten(structure)[0] if isinstance(leaf, Tensor)]
    return {f"{prefix}{number}": tensor for number, tensor in enumerate(tensors)}


def _total(x: Tensor) -> Tensor:
    """An axis at a time: one long sum in float32 would be off by enough to blame the module."""
    while x.ndim:
        x = x.sum(-1)
    return x


def _next_to_zero(shape: list[int]) -> nn.Parameter:
    return nn.Parameter(torch.linspace(0, NEXT_TO_ZERO, torch.Size(shape).numel()).reshape(shape))
