"""How many random numbers of each kind a pass draws. A replacement must draw as many as its original."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.checks.randomness.draws import KINDS, LOWER_QUARTILES, rate_of


class Tally(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.masks: Counter[Any] = Counter()  # elements, by their keep rate
        self.numbers: Counter[Any] = Counter()  # from a continuous distribution, by its name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in KINDS and 0 < (rate := rate_of(func, args, kwargs or {})) < 1:
            if KINDS[func] in LOWER_QUARTILES:
                self.numbers[KINDS[func]] += result.numel()
            else:
                self.masks[round(rate, 6)] += _mask_size(func, args, kwargs or {}, result)
        return result

    def is_comparable(self, original: Tally) -> bool:
        """A mask from a threshold on uniform numbers may be right, but their mean does not turn it off."""
        return self.numbers.keys() == original.numbers.keys()

    def difference(self, original: Tally) -> str | None:
        for ours, theirs, phrase in (
            (self.masks, original.masks, "elements at a keep rate of {:.3g}"),
            (self.numbers, original.numbers, "{} numbers"),
        ):
            for key in sorted(ours.keys() | theirs.keys()):
                if ours[key] != theirs[key]:
                    return f"it draws {ours[key]:,} {phrase.format(key)}, and the original {theirs[key]:,}"
        return None


def _mask_size(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if KINDS[func] != "attention":
        has_channels = KINDS[func] in ("dropout1d", "dropout2d", "dropout3d")
        return math.prod(result.shape[: -int(KINDS[func][-2])] if has_channels else result.shape)
    query: Tensor = args[0] if args else kwargs["query"]
    key: Tensor = args[1] if len(args) > 1 else kwargs["key"]
    if func is functional.scaled_dot_product_attention:
        return math.prod(query.shape[:-1]) * key.shape[-2]
    return math.prod(query.shape[:-1]) * len(key) * int(args[4])  # with the number of heads
