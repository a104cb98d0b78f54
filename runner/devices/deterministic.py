"""Switching a model's randomness off, so that two runs of it can be compared.

Each draw becomes its distribution's mean, which makes dropout the identity. Exported graphs do the same.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
import random
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.devices.pytorch import places
from runner.recomputation import RecomputedMode, call_under, is_traced_checkpoint, keeping_modes
from runner.step import Step


def without_randomness(step: Step, weights: Mapping[str, Tensor] | None = None) -> Step:
    """As `step.shared`, with a module that draws no random numbers, as far as that can be arranged."""
    deterministic = step.shared(weights)
    remove_randomness(deterministic.module)
    return dataclasses.replace(deterministic, is_deterministic=True)


def remove_randomness(module: nn.Module) -> None:
    module.forward = functools.partial(call_under, _MeanOfDraws, module.forward)
    _zero_dropouts(module)


def generator_states(place: torch.device) -> bytes:
    """Changes whenever NumPy, Python or torch, on the host or on `place`, draws a number from its global generator."""
    of_torch = [state.tolist() for state in places.generator_states(place)]
    return pickle.dumps((of_torch, np.random.get_state(), random.getstate()))


def _zero_dropouts(module: nn.Module) -> dict[nn.Dropout, float]:
    """For a recomputation other than torch's own, which `_MeanOfDraws` cannot follow. Returns the probabilities."""
    probabilities = {each: each.p for each in module.modules() if type(each) is nn.Dropout}
    for dropout in probabilities:
        dropout.p = 0.0
    return probabilities


@contextmanager
def switched_off(module: nn.Module) -> Iterator[None]:
    """Like `without_randomness`, but for the module itself and only within the block."""
    probabilities = _zero_dropouts(module)
    try:
        with keeping_modes(), _MeanOfDraws():
            yield
    finally:
        for dropout, probability in probabilities.items():
            dropout.p = probability


class _MeanOfDraws(RecomputedMode):
    """Works on Python calls, above the level at which any vendor traces."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if is_traced_checkpoint(func):
            return func(functools.partial(call_under, _MeanOfDraws, args[0]), *args[1:], **kwargs)
        if func in _MEANS:
            kwargs.pop("generator", None)
            return _MEANS[func](*args, **kwargs)
        if func in DROPOUT_ARGUMENT:
            position, keyword = DROPOUT_ARGUMENT[func]
            if keyword in kwargs:
                kwargs[keyword] = 0.0
            elif position < len(args) and isinstance(args[position], float):
                args[position] = 0.0
        return func(*args, **kwargs)


def _identity(input: Tensor, *_: Any, **__: Any) -> Tensor:  # noqa: A002
    return input


def _uniform_mean(x: Tensor, *bounds: float, **named: float) -> Tensor:
    low, high = (*bounds, *(named.get("from", 0.0), named.get("to", 1.0))[len(bounds) :])
    return x.fill_((low + high) / 2)


_MEANS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d], _identity),
    torch.dropout: _identity,
    torch.rand: lambda *size, **options: torch.zeros(*size, **options) + 0.5,
    torch.rand_like: lambda x, **options: torch.full_like(x, 0.5, **options),
    torch.randn: torch.zeros,
    torch.randn_like: torch.zeros_like,
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli], lambda x, p=None: x.detach() if p is None else x * 0 + p),
    Tensor.bernoulli_: lambda x, p=0.5: x.copy_(p) if isinstance(p, Tensor) else x.fill_(p),
    Tensor.normal_: lambda x, mean=0.0, std=1.0: x.fill_(mean),
    Tensor.uniform_: _uniform_mean,
}

# Functions with dropout inside them: the position and the name of its probability.
DROPOUT_ARGUMENT: dict[Any, tuple[int, str]] = {
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], (5, "dropout")),
}
