"""What a quantized format costs against the float model. It is a measurement, and fails nothing."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from runner.measuring import measure, ratio
from runner.quantization.layers import quantized_layers
from runner.reference import Reference
from runner.step import Tensors


class OutputCost:
    """Over many batches."""

    def __init__(self) -> None:
        self._distance = self._size = 0.0
        self._agreed = self._rows = 0

    def add(self, quantized: Tensors, in_float: Tensors) -> None:
        """Each row of `logits` counts for the agreement."""
        for key, x in in_float.items():
            if x.is_floating_point() and key in quantized:
                measured = measure(quantized[key], x)
                self._distance = math.hypot(self._distance, measured.distance)
                self._size = math.hypot(self._size, measured.size)
        ours, theirs = quantized.get("logits"), in_float.get("logits")
        if ours is not None and theirs is not None and ours.shape == theirs.shape:
            agreed = ours.argmax(-1) == theirs.argmax(-1).to(ours.device)
            self._agreed, self._rows = self._agreed + int(agreed.sum()), self._rows + agreed.numel()

    def fields(self) -> dict[str, Any]:
        agreement = self._agreed / self._rows if self._rows else None
        return {"output_error": ratio(self._distance, self._size), "top1_agreement": agreement}


def layer_errors(quantized: Reference, in_float: Reference) -> list[dict[str, Any]]:
    """On the sample, the worst first. Each layer's output is replaced by the float model's, so errors do not add up."""
    ours, theirs = quantized.copy(), in_float.copy()
    float_modules = dict(theirs.model.named_modules())
    layers = {name: layer for name, layer in quantized_layers(ours.model) if name in float_modules}
    expected: dict[str, list[Tensor]] = {name: [] for name in layers}
    errors: dict[str, float] = {}
    for name, layer in layers.items():

        def keep(module: nn.Module, arguments: Any, y: Tensor, name: str = name) -> None:
            expected[name].append(y.clone())

        def replace(module: nn.Module, arguments: Any, y: Tensor, name: str = name) -> Tensor:
            if not expected[name] or (exact := expected[name].pop(0)).shape != y.shape:
                return y
            errors[name] = max(errors.get(name, 0.0), measure(y, exact).error)
            return exact

        float_modules[name].register_forward_hook(keep)
        layer.register_forward_hook(replace, prepend=True)  # before its output is quantized for the next one
    in_float.call(theirs)
    quantized.call(ours)
    return [{"module": name, "error": errors[name]} for name in sorted(errors, key=errors.__getitem__, reverse=True)]
