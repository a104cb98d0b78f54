"""Whether a model has a kink or a jump, such as ReLU's. There the smallest rounding can move a gradient a long way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ACTIVATIONS = ("relu", "leaky_relu", "_prelu_kernel", "rrelu", "elu", "threshold", "hard", "softshrink")
_CHOICES = ("max", "min", "amax", "amin", "fmax", "fmin", "arg", "cumm", "topk", "sort", "kthvalue", "median")
_POOLS = ("adaptive_max", "fractional_max", "_embedding_bag", "scatter_reduce", "grid_sampler")
_STEPS = ("clamp", "abs", "sign", "sgn", "round", "floor", "ceil", "trunc", "frac", "remainder", "fmod", "heaviside")
_OTHERS = ("gt.", "ge.", "lt.", "le.", "bucketize", "searchsorted", "fake_quantize", "multi_margin", "multilabel")
_STARTS_OF_NAMES = (*_ACTIVATIONS, *_CHOICES, *_POOLS, *_STEPS, *_OTHERS)


class KinkFinder(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.found and _has_kink(func, args, kwargs or {}):
            self.found = any(_may_lie_near_it(x) for x in args if isinstance(x, Tensor) and x.is_floating_point())
        return func(*args, **(kwargs or {}))


def _has_kink(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten._to_copy.default:  # a cast to a coarser type is a staircase
        return kwargs.get("dtype") not in (None, args[0].dtype, torch.float32, torch.float64)
    return func.namespace != "aten" or func.__name__.startswith(_STARTS_OF_NAMES)


def _may_lie_near_it(x: Tensor) -> bool:
    """A mask has only two values, and rounding takes neither to the other."""
    return x.requires_grad or (x.numel() > 0 and bool(((x != x.min()) & (x != x.max())).any()))
