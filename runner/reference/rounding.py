"""Eager PyTorch in other arithmetic: a device's, to measure how far rounding alone moves a result, and float64."""

from __future__ import annotations

import functools
import math
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from runner.devices.base import Arithmetic
from runner.formats import FORMATS, HALF_TYPES, Format
from runner.step import Step

FLOAT32_MANTISSA = 23
SLICE = 1 << 21  # elements of a matrix that are in float64 at one time
MOST_PARTS = 32  # into which a device may cut a sum, and round after each
CODE_BITS = 15  # before a value becomes a code. So the reruns flip every code that a device may flip
LARGEST_LOGIT = 64  # beyond it, a row's top logit is taken for a mask
RERUNS = 12  # a rerun has less than an even chance to flip the same ReLU as the device did
WIDENED = {torch.float16, torch.bfloat16, torch.float32}  # a cast to 8 bits is part of what the code computes

_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # with the position of the left operand
_CONVOLUTIONS = ("convolution", "convolution_backward")
_CHOICES = ("max", "min", "amax", "amin", "adaptive_max")
_RESIZES = ("upsample_bi", "_upsample_bi")
_MOVES = ("clone", "copy", "cat", "stack", "_to_copy", "_unsafe_view", "_local_scalar", "empty", "zero", "ones", "new_")


def format_of(step: Step, arithmetic: Arithmetic) -> Format:
    """The device's format, or the format of the model's weights if that is coarser."""
    own = [HALF_TYPES[x.dtype] for x in step.model.parameters() if x.dtype in HALF_TYPES]
    return min([FORMATS[arithmetic], *own], key=lambda each: each.bits)


class Rounding(TorchDispatchMode):
    """Rounds the operands of every operator, in the backward pass too.

    Rerun 0 has the format's own grid of numbers. Each other one stretches it: that is as coarse, and errs in other
    directions.
    """

    def __init__(self, number_format: Format, rerun: int = 0) -> None:
        super().__init__()
        self._format, self._rerun = number_format, rerun
        self._stretch = 2 ** -(rerun * 0.618034 % 1)
        # A device may also split an operator, and round between the pieces. docs/limits.md has the rule.
        self._keeps_running_sums = number_format.is_narrow and rerun % 4 == 3
        self._decomposes_softmax = number_format.is_narrow and rerun % 4 == 2
        self._has_blocks_of_pixels = rerun % 2 == 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_nested(args):
            return NotImplemented
        if func is torch.ops.aten.topk.default and _is_float(args[0]) and args[0].ndim:
            return self._top_k(func, *args, **(kwargs or {}))
        if func.__name__.startswith(_RESIZES) and args[0].dtype == torch.uint8:
            return self._resized_exactly(func, *args, **(kwargs or {}))
        # A wide format stores a tensor as it was computed, so choosing among its elements adds no noise.
        if not self._format.is_narrow and func.__name__.startswith(_CHOICES):
            return func(*args, **(kwargs or {}))
        if (bits := _bits_before_codes(func, kwargs or {})) and _is_float(args[0]):
            return func(self._rounded_to(args[0], min(self._format.bits, bits)), *args[1:], **(kwargs or {}))
        operands, axes = list(args), self._summed_axes(func.overloadpacket.__name__)
        for position in _operand_positions(func):
            if position < len(args) and _is_float(x := args[position]):
                operands[position] = self._in_blocks(x, axes[position]) if position in axes else self.round(x)
        if func is torch.ops.aten.convolution_backward.default and self._keeps_running_sums:
            return self._in_parts_of_the_batch(func, *operands)
        if func is torch.ops.aten._softmax_backward_data.default and self._decomposes_softmax:
            return self._softmax_backward_in_steps(*operands[:3])
        if func is torch.ops.aten._log_softmax.default and _is_float(args[0]):
            return self._with_error_of_the_sum(func(*operands), *operands[:2])
        return func(*operands, **(kwargs or {}))

    def _top_k(self, top_k: Any, scores: Tensor, k: int, dim: int = -1, *options: Any) -> tuple[Tensor, Tensor]:
        """Each rerun decides the near ties anew, and the exact ones too."""
        generator = torch.Generator().manual_seed(self._rerun)
        order = torch.randperm(scores.shape[dim], generator=generator).to(scores.device)
        jitter = 1 + (2 * torch.rand(scores.shape, generator=generator).double() - 1) * 2.0 ** (1 - self._format.bits)
        indices = order[top_k((scores * jitter.to(scores.device)).index_select(dim, order), k, dim, *options)[1]]
        return scores.gather(dim, indices), indices

    def _resized_exactly(self, resize: Any, image: Tensor, *options: Any, **keywords: Any) -> Tensor:
        """torch resizes bytes in fixed point, and is off by one here and there. A device may round only once."""
        exact = resize(image.float(), *options, **keywords) + (-1) ** self._rerun * 2.0**-10  # a half goes either way
        return exact.round().clamp(0, 255).to(image.dtype)

    def _with_error_of_the_sum(self, log_probabilities: Tensor, logits: Tensor, axis: int) -> Tensor:
        """A row's sum in float32 may lose its smallest terms, and its logarithm has the precision of the top logit.

        That error is most of a loss next to zero, and rounding the logits does not show it.
        """
        epsilon = torch.finfo(torch.float32).eps
        terms = log_probabilities.float().exp()
        lost = terms.masked_fill_(terms > epsilon / 2, 0).sum(axis, keepdim=True)
        top = logits.amax(axis, keepdim=True).float().abs().clamp(1, LARGEST_LOGIT)
        return (log_probabilities + (-1) ** self._rerun * (lost + top * epsilon)).to(log_probabilities.dtype)

    def _softmax_backward_in_steps(self, gradient: Tensor, y: Tensor, axis: int) -> Tensor:
        """A graph has no such operator, so a compiler rounds each row's sum. That error is the same along the row."""
        products = self.round(gradient * y)
        return products - self.round(y * self.round(products.sum(axis, keepdim=True)))

    def _in_parts_of_the_batch(self, backward: Any, gradient: Tensor, x: Tensor, *rest: Any) -> tuple[Any, ...]:
        """The samples' terms of a weight's gradient mostly cancel, so rounding their running sum shows."""
        of_inputs, sums = [], [None, None]
        for part in zip(gradient.chunk(MOST_PARTS), x.chunk(MOST_PARTS)):
            of_input, *terms = backward(*part, *rest)
            of_inputs.append(of_input)
            sums = [term if total is None else self.round(total) + term for total, term in zip(sums, terms)]
        return None if of_input is None else torch.empty_like(x).copy_(torch.cat(of_inputs)), *sums

    def round(self, x: Tensor) -> Tensor:
        return self._rounded_to(x, self._format.bits)

    def _rounded_to(self, x: Tensor, mantissa: int) -> Tensor:
        # Masks and indices are exact on a device too, and a model may rely on that.
        stretch = 1.0 if _holds_whole_numbers(x) else self._stretch
        dropped = FLOAT32_MANTISSA - min(mantissa, HALF_TYPES.get(x.dtype, self._format).bits)
        bits = (x.float() * stretch).view(torch.int32).add_(1 << (dropped - 1)).bitwise_and_(-1 << dropped)
        rounded = bits.view(torch.float32).div_(stretch).to(x.dtype)
        # A mask of the type's lowest number must stay finite, and one of -inf must not become finite.
        return rounded if math.isfinite(rounded.sum()) else torch.where(rounded.isfinite(), rounded, x)

    def _summed_axes(self, operator: str) -> dict[int, int | None]:
        """For block floating point: by operand, the axis along which blocks run. None is all but the first."""
        if self._format.block == 1:
            return {}
        if operator in _MATRIX_PRODUCTS:
            return {_MATRIX_PRODUCTS[operator]: -1, _MATRIX_PRODUCTS[operator] + 1: -2}
        # A convolution sums over channels and over pixels, in an order that only its compiler knows.
        operands = range(2 + _CONVOLUTIONS.index(operator)) if operator in _CONVOLUTIONS else ()
        return dict.fromkeys(operands, None if self._has_blocks_of_pixels else 1)

    def _in_blocks(self, x: Tensor, axis: int | None) -> Tensor:
        rows, axis = (x.flatten(1), 1) if axis is None else (x, axis % x.ndim)
        rows, length, block = rows.float() * self._stretch, rows.shape[axis], min(self._format.block, rows.shape[axis])
        if length % block:
            rows = functional.pad(rows, [0, 0] * (rows.ndim - 1 - axis) + [0, -length % block])
        blocks = rows.unflatten(axis, (-1, block))
        exponents = torch.frexp(blocks.abs().amax(axis + 1, keepdim=True)).exponent.clamp(min=-100)
        spacing = torch.exp2((exponents - self._format.bits).float())
        rows = blocks.div_(spacing).round_().mul_(spacing / self._stretch).flatten(axis, axis + 1)
        return torch.empty_like(x).copy_(rows.narrow(axis, 0, length).reshape(x.shape))


def roundings(number_format: Format, first: int = 0) -> Iterator[Rounding]:
    return (Rounding(number_format, first + rerun) for rerun in range(RERUNS))


class Float64(TorchDispatchMode):
    """Computes each operator that sums in float64, and stores its result in the model's own type.

    The model itself stays as it is, since its casts and its uses of `finfo` are part of what it computes.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        narrow = [x for x in args if _is_float(x)]
        has_dtype = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        if not narrow or has_dtype or not _sums(func):
            return func(*args, **kwargs)
        if func is torch.ops.aten.convolution.default and len(args[0]) > 1:
            # In float64 torch unfolds the whole batch at once, into many times its size.
            rest = [x.double() if _is_float(x) else x for x in args[1:]]
            return torch.cat([func(x.double(), *rest).to(x.dtype) for x in args[0].split(1)])
        if (left := _MATRIX_PRODUCTS.get(func.overloadpacket.__name__)) is not None and args[left].ndim == 2:
            return _product_in_slices(func, args[:left], args[left], args[left + 1], kwargs)
        wide = [x.double() if _is_float(x) else x for x in args]
        result = func(*wide, **{key: x.double() if _is_float(x) else x for key, x in kwargs.items()})
        for position in _written_positions(func):
            if _is_float(args[position]):
                args[position].copy_(wide[position])

        def stored(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x.to({torch.float64: narrow[0].dtype, torch.complex128: torch.complex64}.get(x.dtype, x.dtype))

        return type(result)(map(stored, result)) if isinstance(result, (tuple, list)) else stored(result)


class Widened(TorchDispatchMode):
    """Keeps every tensor in `dtype` at least. Unlike `Float64`, it skips the code's own casts to narrower types."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._narrower = WIDENED - {dtype}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_nested(args):
            return NotImplemented
        # Autograd casts the gradient of a tensor that the code has captured, and insists on that type.
        casts_back = func is torch.ops.aten._to_copy.default and torch._C._current_autograd_node()
        if func.is_view or func._schema.is_mutable or casts_back:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(self._widened, (args, kwargs or {}))
        return tree_map(self._widened, func(*args, **kwargs))

    def _widened(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.to(self._dtype) if x.dtype in self._narrower else x
        return self._dtype if isinstance(x, torch.dtype) and x in self._narrower else x


def has_nested(args: Any) -> bool:
    """A nested tensor first turns the operator into some on its values."""
    return any(isinstance(x, Tensor) and x.is_nested for x in args)


def _product_in_slices(func: Any, added: Any, left: Tensor, right: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """One of the three matrices may be a large weight or its gradient, so its longest side is cut."""
    (rows, terms), columns = left.shape, right.shape[1]
    longest = max(rows, terms, columns)
    length = max(SLICE * longest // max(rows * terms, terms * columns, rows * columns, 1), 1)
    added = [x.expand(rows, columns) for x in added]
    if length >= longest:
        return func(*(x.double() for x in (*added, left, right)), **kwargs).to(left.dtype)
    if longest == terms:
        total = sum(a.double() @ b.double() for a, b in zip(left.split(length, 1), right.split(length)))
        total = total * kwargs.get("alpha", 1)
        return sum((x.double() * beta for x in added if (beta := kwargs.get("beta", 1))), total).to(left.dtype)
    result, axis = left.new_empty(rows, columns), 0 if longest == rows else 1
    other = (right if axis == 0 else left).double()
    for part, *addend, operand in zip(*(x.split(length, axis) for x in (result, *added, (left, right)[axis]))):
        operands = (operand.double(), other) if axis == 0 else (other, operand.double())
        part.copy_(func(*(x.double() for x in addend), *operands, **kwargs))
    return result


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.element_size() in (2, 4) and x.numel() > 0


def _bits_before_codes(func: Any, kwargs: dict[str, Any]) -> int | None:
    """None unless the operator makes codes. Hardware often reaches float8 by way of float16."""
    if func is torch.ops.aten._to_copy.default:
        return FORMATS["fp16"].bits if "float8" in str(kwargs.get("dtype")) else None
    return (
        CODE_BITS if func.__name__.startswith(("round.", "fake_quantize", "_fake_quantize", "quantize_per")) else None
    )


def _holds_whole_numbers(x: Tensor) -> bool:
    first_row = x[(0,) * (x.ndim - 1)] if x.ndim else x
    return not (first_row.frac().any() or x.frac().any())


@functools.lru_cache(None)
def _computes(func: Any) -> bool:
    is_view = any(each.alias_info and not each.alias_info.is_write for each in func._schema.returns)
    return not (is_view or func.__name__.startswith(_MOVES))


@functools.lru_cache(None)
def _sums(func: Any) -> bool:
    """Whether the operator may add up many terms. An elementwise one is accurate enough in its own type."""
    takes_lists = any("List[Tensor]" in str(each.type) for each in func._schema.arguments)
    return _computes(func) and not (func._schema.is_mutable or takes_lists or torch.Tag.pointwise in func.tags)


@functools.lru_cache(None)
def _written_positions(func: Any) -> list[int]:
    """BatchNorm writes its statistics, though its schema does not say so."""
    statistics = ("running_mean", "running_var") if "backward" not in func.__name__ else ()
    return [
        position
        for position, each in enumerate(func._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in statistics
    ]


@functools.lru_cache(None)
def _operand_positions(func: Any) -> list[int]:
    positions = range(len(func._schema.arguments) if _computes(func) else 0)
    return [position for position in positions if position not in _written_positions(func)]
