"""The faults of each kernel. The list was written before the check first ran, and keeps those that it misses."""

import torch
from torch import Tensor

FAULTS = {
    "RMSNorm": [
        "tail left out of the mean square",
        "eps outside the root",
        "eps of 1e-5 for 1e-6",
        "projection dropped in backward",
        "squares summed in the input's type",
        "weight gradient summed in the input's type",
        "strides of the input ignored",
        "strides of the incoming gradient ignored",
    ],
    "LayerNorm": [
        "one-pass variance",
        "variance divided by n - 1",
        "padding counted in the variance",
        "mean dropped in backward",
        "last rows left out of the bias gradient",
        "statistics saved in the input's type",
    ],
    "add + RMSNorm": [
        "incoming gradient of the sum ignored",
        "mean over the padded width",
        "input saved in place of the sum",
        "incoming gradient overwritten too early",
        "weight cached from an earlier call",
        "weight gradient not cleared between calls",
    ],
    "rotary": [
        "wrong sign in backward",
        "positions off by one",
        "angles in the input's type",
        "angles cached from an earlier call",
        "first half overwritten too early",
        "strides of the input ignored",
    ],
    "SwiGLU": [
        "tail not written",
        "term of the derivative dropped",
        "sigmoid overflows",
        "gate overwritten too early",
        "gradient of up 2% too large",
        "strides of the input ignored",
    ],
    "GeGLU": [
        "erf in place of tanh",
        "sigmoid in place of tanh",
        "factor 3 dropped in backward",
        "tanh overflows",
        "digit of the constant dropped",
        "strides of the incoming gradient ignored",
    ],
    "attention": [
        "mask off by one",
        "wrong head grouping",
        "no maximum subtracted",
        "accumulator not rescaled",
        "last keys skipped",
        "scale 3% too large",
        "row term dropped in backward",
        "key gradient not summed over the group",
        "output summed in the input's type",
        "log-sum-exp saved in the input's type",
    ],
    "cross-entropy": [
        "incoming gradient ignored",
        "ignored labels counted",
        "no maximum subtracted",
        "probabilities rounded to the input's type",
        "smoothing left out of the gradient",
        "padding read as zero logits",
        "ignored rows keep their logits",
        "label's logit overwritten too early",
    ],
    "linear cross-entropy": [
        "mean of the chunks' means",
        "last rows skipped",
        "incoming gradient ignored for the weight",
        "count cached from an earlier call",
        "probabilities rounded to the input's type",
        "weight gradient summed in the input's type",
    ],
    "KL divergence": [
        "incoming gradient ignored",
        "wrong sign in backward",
        "tail left out of the loss",
        "no guard for a target of zero",
        "eps of 1e-6 added to the target",
        "terms summed in the input's type",
    ],
}


def applies(fault: str, dtype: torch.dtype) -> bool:
    """Where the input's type is float32, using it in place of float32 changes nothing."""
    return dtype != torch.float32 or not fault.endswith("the input's type")


class Fault:
    """What is planted in one kernel, which is nothing by default. Each method is harmless under another name."""

    def __init__(self, name: str = "") -> None:
        self._name = name
        self._kept: dict[torch.Size, Tensor] = {}

    def has(self, name: str) -> bool:
        return name == self._name

    def accumulator(self, name: str, x: Tensor) -> torch.dtype:
        return x.dtype if self.has(name) else torch.float32

    def load(self, name: str, x: Tensor) -> Tensor:
        """The fault reads the memory as if it were contiguous. A read past its end raises."""
        if self.has(name):
            x = x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())
        return x.float()

    def cached(self, name: str, x: Tensor) -> Tensor:
        """The fault returns the first value that had this shape."""
        return self._kept.setdefault(x.shape, x.clone()) if self.has(name) else x

    def zeros(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        """The fault reuses a buffer, and clears it only once."""
        buffer = torch.zeros(size, dtype=dtype)
        return self._kept.setdefault(buffer.shape, buffer) if self.has(name) else buffer
