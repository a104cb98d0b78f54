"""Whether a model has a kink or a jump, such as ReLU's. There the smallest rounding can move a gradient a long way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_ACTIVATIONS = ("relu", "leaky_relu", "_prelu_kernel", "rrelu", "elu", "threshold", "hard", "softshrink")
_CHOICES = ("max", "min", "amax", "amin", "fmax", "fmin", "arg", "cumm", "topk", "sort", "kthvalue", "median")
_POOLS = ("adaptive_max", "fractional_max", "_embedding_bag", "scatter_reduce", "grid_sampler")
_STEPS = ("clamp", "abs", "sign", "sgn", "round", "floor", "ceil", "trunc", "frac", "remainder", "fmod", "heaviside")
_OTHERS = ("gt.", "ge.", "lt.", "le.", "bucketize", "searchsorted", "fake_quantize", "multi_margin", "multilabel")
_STARTS_OF_NAMES = (*_ACTIVATIONS, *_CHOICES, *_POOLS, *_STEPS, *_OTHERS)

# Kinks at which only the gradient jumps. A pool's indices are for its backward pass.
_CONTINUOUS = ("relu", "leaky_relu", "elu", "hardtanh", "hardswish", "hardsigmoid", "clamp", "abs", "amax", "amin")
_CONTINUOUS_CHOICES = ("maximum", "minimum", "max_pool", "adaptive_max")
_TO_PYTHON = ("_local_scalar", "equal", "allclose")
_BRANCH_CUTS = ("atan2", "angle", "copysign", "div.Tensor_mode", "div.Scalar_mode", "linalg_", "_linalg_", "hist")


class KinkFinder(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.found and _has_kink(func, args, kwargs or {}):
            self.found = any(_may_lie_near_it(x) for x in args if isinstance(x, Tensor) and x.is_floating_point())
        return func(*args, **(kwargs or {}))


class JumpFinder(TorchDispatchMode):
    """For the forward pass itself: a choice, a comparison, a rounding, or an operator that we do not know."""

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = func.__name__, [x for x in args if isinstance(x, Tensor)]
        result = func(*args, **(kwargs or {}))
        if self.found or name.startswith((*_CONTINUOUS, *_CONTINUOUS_CHOICES)):
            return result
        results = [x for x in tree_flatten(result)[0] if isinstance(x, Tensor) and x.numel()]
        is_discrete = name.startswith(_TO_PYTHON) or not all(x.is_floating_point() for x in results)
        if is_discrete or name.startswith(_BRANCH_CUTS) or _has_kink(func, args, kwargs or {}):
            self.found = any(map(_is_inexact, operands))
        self.found = self.found or any(x.is_complex() for x in operands)  # whose roots and logarithms have cuts
        return result


def _has_kink(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten._to_copy.default:  # a cast to a coarser type is a staircase
        return kwargs.get("dtype") not in (None, args[0].dtype, torch.float32, torch.float64)
    return func.namespace != "aten" or func.__name__.startswith(_STARTS_OF_NAMES)


def _may_lie_near_it(x: Tensor) -> bool:
    """A mask has only two values, and rounding takes neither to the other."""
    return x.requires_grad or (x.numel() > 0 and bool(((x != x.min()) & (x != x.max())).any()))


def _is_inexact(x: Tensor) -> bool:
    """Masks and positions are whole numbers, which no rounding moves."""
    return x.is_floating_point() and (x.is_nested or x.layout != torch.strided or bool(x.float().frac().any()))
