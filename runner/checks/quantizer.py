"""`quantizer`: the scales and zero points that a quantizer has stored, against the float weights.

Both sides compute with the stored ones, so no comparison with a device could show them wrong.
"""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor, nn

from runner.checks.judging import Finding
from runner.errors import listing
from runner.protocol.result import Check
from runner.quantization.layers import Quantized, quantized_layers

SLACK = 0.01  # of a step, beyond the half that rounding may move a weight
FITTED_WITHIN = 0.33  # steps, as a root mean square. Rounding to the nearest gives 0.29
MOST_ROWS = 256  # of a weight. They are spread over it


def check(model: nn.Module, in_float: nn.Module | None) -> Finding:
    float_weights = {name: getattr(each, "weight", None) for name, each in (in_float or nn.Module()).named_modules()}
    complaints, moved, count = list(_invalid_scales(model)), [], 0
    changed = [name for name, layer in quantized_layers(model) if layer.was_changed]
    for name, layer in quantized_layers(model):
        weight = float_weights.get(name)
        if name in changed or weight is None or layer.weight_scale is None or weight.shape != layer.weight_codes.shape:
            continue
        blocks, count = _Blocks(layer, weight.detach()), count + 1
        if blocks.are_nearest():
            continue
        if wrong := blocks.other_rule() or blocks.other_scales():
            complaints.append(f"{name or 'the model'}: {wrong}")
        else:
            moved.append(name)
    if complaints:
        return Finding(Check(False, reason=complaints[0], notes=complaints[1:]))
    notes = [f"these codes are not the nearest to the weights, as with GPTQ: {listing(moved)}"] if moved else []
    if changed:
        notes.append(f"not compared, since model.quantize changed them before it made codes: {listing(changed)}")
    reason = f"the scales are valid, and {count - len(moved)} weights are within half a step of their codes"
    return Finding(Check(True, reason=reason if count else "the scales are valid", notes=notes))


def _invalid_scales(model: nn.Module) -> Iterator[str]:
    for name, x in model.named_buffers():
        is_scale = name.rpartition(".")[2] in ("weight_scale", "input_scale", "output_scale", "bias_scale")
        if is_scale and not (x.isfinite() & (x != 0)).all():
            yield f"{name} holds a scale that is zero or not finite"
    for name, layer in quantized_layers(model):
        for what, codes in (("code", layer.weight_codes), ("zero point", layer.weight_zero_point)):
            if codes is not None and codes.dtype == torch.int8 and not _fits(codes, layer.bits):
                yield f"{name or 'the model'} has a {what} that does not fit into {layer.bits} bits"


def _fits(x: Tensor, bits: int) -> bool:
    return -(2 ** (bits - 1)) <= int(x.min()) and int(x.max()) < 2 ** (bits - 1)


def _spacing(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Between each code and the next one further from zero."""
    if not dtype.is_floating_point:
        return torch.ones_like(codes)
    info = torch.finfo(dtype)
    return codes.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps


class _Blocks:
    """Some rows of a weight, as a matrix with a row for each scale."""

    def __init__(self, layer: Quantized, weight: Tensor) -> None:
        assert layer.weight_scale is not None
        rows = slice(None, None, -(-len(weight) // MOST_ROWS))
        by_row = (len(weight), -1)
        scale = layer.weight_scale.flatten(1).expand(by_row)[rows]
        zero_point = torch.zeros(1, 1) if layer.weight_zero_point is None else layer.weight_zero_point.flatten(1)
        self._scale = scale.float().reshape(-1, 1)
        self._zero_point = zero_point.expand(len(weight), scale.shape[1])[rows].float().reshape(-1, 1)
        self._codes = layer.weight_codes[rows].float().reshape(len(self._scale), -1)
        self._weight = weight[rows].float().reshape(self._codes.shape)
        self._spacing = _spacing(self._codes, layer.weight_codes.dtype)
        is_square = weight.shape[:2] == (layer.weight_scale.numel(),) * 2
        self._across = (
            layer.weight_scale.float().transpose(0, 1).expand(weight.shape)[0].flatten() if is_square else None
        )
        # The lowest and the highest codes also stand for all that was clipped.
        self._used = (self._codes > self._codes.amin(1, True)) & (self._codes < self._codes.amax(1, True))
        coarsest = max(torch.finfo(each.dtype).eps for each in (weight, layer.weight_scale))
        largest = torch.maximum(self._codes.abs(), (self._codes - self._zero_point).abs())  # on the way to each code
        self._reach = 0.5 + SLACK + coarsest * largest / self._spacing

    def are_nearest(self) -> bool:
        return self._is_near(self._steps(self._weight))

    def other_rule(self) -> str | None:
        """If a known mistake explains every code. None does where a quantizer has moved them on purpose."""
        if self._is_near(self._steps(self._weight) - self._weight.sign() / 2):
            return "its codes are rounded towards zero, and not to the nearest"
        if self._weight.shape[1] % 2 == 0:
            swapped = self._weight.unflatten(1, (-1, 2)).flip(2).flatten(1)
            if self._is_near(self._steps(swapped)):
                return "each pair of its codes is swapped, as when the two halves of a byte are"
        if self._across is not None and self._is_near(self._steps(self._weight * self._scale / self._across)):
            return "its codes were made with a scale for each input, but it has those scales for its outputs"
        return None

    def other_scales(self) -> str | None:
        """If the codes are the nearest ones for other scales or zero points: how those differ."""
        codes, weight = (x - self._mean(x) for x in (self._codes, self._weight))
        squares = self._mean(codes * codes)
        fitted = torch.where(squares > 0, self._mean(codes * weight) / squares, self._scale)
        steps = (weight / fitted - codes) / self._spacing
        if not steps[self._used].square().mean().sqrt() < FITTED_WITHIN:
            return None
        factors = (self._scale / fitted).flatten()
        shifts = self._mean(self._weight / fitted + self._zero_point - self._codes)
        if abs(float(shifts.median())) > 0.25:
            return f"its codes are {abs(float(shifts.median())):.2g} steps off. The zero point or the rounding is wrong"
        is_common = (factors / factors.median() - 1).abs().median() < abs(float(factors.median()) - 1)
        size = f"{float(factors.median()):.3g} times" if is_common else "not"
        return f"its scales are {size} those that its codes were made with"

    def _mean(self, x: Tensor) -> Tensor:
        """Of each block. A code counts for less as its step is wider, or float8's large codes would drown the rest."""
        shares = self._used / self._spacing.square()
        return (x * shares).sum(1, keepdim=True) / shares.sum(1, keepdim=True).clamp(min=torch.finfo().tiny)

    def _steps(self, weight: Tensor) -> Tensor:
        """From each code to its weight."""
        return (weight / self._scale + self._zero_point - self._codes) / self._spacing

    def _is_near(self, steps: Tensor) -> bool:
        return bool(((steps * self._used).abs() <= self._reach).all())
