"""Correct arithmetic in two 16-bit formats. It shares no code with the checks' own imitation of rounding."""

import random

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
MATRIX_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
PRODUCTS = (*MATRIX_PRODUCTS, aten.convolution, aten.convolution_backward)


def is_single(x):
    return isinstance(x, torch.Tensor) and x.dtype == torch.float32


def to_bfloat16(x):
    if not is_single(x):
        return x
    rounded = x.bfloat16().float()
    # A mask of float32's lowest number must not become infinite.
    return rounded if rounded.sum().isfinite() else x.clamp(-3e38, 3e38).where(x.isfinite(), x).bfloat16().float()


class Bfloat16(TorchDispatchMode):
    """Products read bfloat16 and sum in float32. Every result is stored in bfloat16, but for a norm's statistics."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in PRODUCTS:
            args = [to_bfloat16(x) for x in args]
        result = func(*args, **kwargs or {})
        name = func.__name__
        if func.is_view or name.startswith(("empty", "new_empty", "_unsafe_view", "clone", "copy", "_to_copy")):
            return result
        results = result if isinstance(result, tuple) else [result]
        for x in results if "backward" in name else results[:1]:
            if is_single(x) and 0 not in x.stride():
                self.stored(x)
        return result

    def stored(self, x):
        return x.data.copy_(to_bfloat16(x))


class UnorderedBfloat16(Bfloat16):
    """Sums over a convolution's channels in another order each time, as a GPU may."""

    order = random.Random(0)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is aten.convolution and args[-1] == 1:
            x, weight, *rest = args
            channels = self.order.sample(range(x.shape[1]), x.shape[1])
            args = (x[:, channels], weight[:, channels], *rest)
        return super().__torch_dispatch__(func, types, args, kwargs)


class BlockFloatingPoint(TorchDispatchMode):
    """MN-Core's products: along the summed axis, `size` values share one exponent, and the largest keeps `bits`."""

    def __init__(self, size=16, bits=9):
        super().__init__()
        self.size, self.bits = size, bits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in MATRIX_PRODUCTS:
            *added, left, right = args
            return self.stored(func(*added, self.blocks(left, -1), self.blocks(right, -2), **kwargs))
        if func.overloadpacket is aten.convolution:
            x, weight, *rest = args
            return self.stored(func(self.by_channels(x, rest[-1]), self.blocks(weight, 1), *rest))
        if func.overloadpacket is aten.convolution_backward:
            return self.convolution_backward(func, *args)
        return func(*args, **kwargs)

    def convolution_backward(self, func, dy, x, weight, *rest):
        """The input's gradient is a sum over output channels, and the weight's is one over pixels."""
        *geometry, (for_input, *for_parameters) = rest
        groups, dx, others = geometry[-1], None, (None, None)
        if for_input:
            filters = self.by_channels(weight.transpose(0, 1), groups).transpose(0, 1)
            dx = func(self.by_channels(dy, groups), x, filters, *geometry, [True, False, False])[0]
        if any(for_parameters):
            others = func(self.by_pixels(dy), self.by_pixels(x), weight, *geometry, [False, *for_parameters])[1:]
        return tuple(None if each is None else self.stored(each) for each in (dx, *others))

    def by_channels(self, x, groups):
        return self.blocks(x.unflatten(1, (groups, -1)), 2).flatten(1, 2)

    def by_pixels(self, x):
        return self.blocks(x.flatten(2), 2).reshape(x.shape)

    def blocks(self, x, axis):
        axis, length = axis % x.ndim, x.shape[axis]
        size = min(self.size, length)
        missing = [0, 0] * (x.ndim - 1 - axis) + [0, -length % size]
        groups = (functional.pad(x, missing) if length % size else x).unflatten(axis, (-1, size))
        largest = groups.abs().amax(axis + 1, keepdim=True).clamp_(min=1e-30)
        unit = largest.log2_().floor_().add_(1 - self.bits).exp2_()
        rounded = (groups / unit).round_().mul_(unit).flatten(axis, axis + 1).narrow(axis, 0, length)
        return rounded if rounded.stride() == x.stride() else torch.empty_like(x).copy_(rounded)

    def stored(self, x):
        """With a hidden bit, so with one digit more. This is Veltkamp's splitting, which huge numbers are spared."""
        scaled = x * (2.0 ** (23 - self.bits) + 1)
        rounded = scaled.add_(x - scaled)
        return x.copy_(rounded if rounded.sum().isfinite() else rounded.where(rounded.isfinite(), x))
