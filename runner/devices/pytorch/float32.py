"""Whether float32 products are computed in float32. Any code in the process can tell torch to use TF32 or bfloat16."""

from __future__ import annotations

import operator
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Sequence, Tuple

import torch

Values = Tuple[Any, ...]  # of a switch, and then of each of its flags
INHERITED = "none"  # the flag follows a more general one, such as torch.backends.fp32_precision


class Switch:
    """One of torch's older switches, with the `fp32_precision` flags that refine it from torch 2.9 on.

    Both kinds are set together, since torch raises an error where it finds that they disagree.
    """

    def __init__(self, get: Callable[[], Any], set_: Callable[[Any], None], flags: Sequence[str]) -> None:
        self._get, self._set = get, set_
        has_flags = hasattr(torch.backends, "fp32_precision")
        self._owners: list[Any] = [operator.attrgetter(name)(torch.backends) for name in flags if has_flags]

    def read(self) -> Values:
        try:
            switch = self._get()
        except RuntimeError:  # they disagree
            switch = None
        return switch, *(owner.fp32_precision for owner in self._owners)

    def write(self, values: Values) -> None:
        if self.read() == values:
            return
        switch, *precisions = values
        if switch is not None:
            self._set(switch)
        for owner, precision in zip(self._owners, precisions):
            owner.fp32_precision = INHERITED  # reading does not tell an inherited value from the flag's own
            if owner.fp32_precision != precision:
                owner.fp32_precision = precision

    def require(self, switch: Any, *precisions: str) -> None:
        """As `write`, but a flag that was never set stays so. It means "ieee", and a step then loses no time here."""
        pairs = zip(self.read()[1:], precisions)
        self.write((switch, *(old if (old, new) == (INHERITED, "ieee") else new for old, new in pairs)))


PRODUCTS = Switch(
    torch.get_float32_matmul_precision,
    torch.set_float32_matmul_precision,
    ["cuda.matmul", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"],
)
CUDNN = Switch(torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, ["cudnn.conv", "cudnn.rnn"])


@contextmanager
def declared(device_type: str = "cpu", *, tf32: bool = False) -> Iterator[None]:
    """Within the block float32 is exact, except on a GPU with `tf32`."""
    on_gpu = "tf32" if tf32 else "ieee"
    wanted: dict[Switch, Values] = {PRODUCTS: ("high" if tf32 else "highest", on_gpu, "ieee", "ieee", "ieee")}
    if device_type == "cuda":  # where convolutions are in TF32 by default
        wanted[CUDNN] = (tf32, on_gpu, on_gpu)
    with ExitStack() as stack:
        for switch in wanted:
            stack.callback(switch.write, switch.read())
        # torch's own tracers save the flags and write them back, which would make an inherited value their own.
        if getattr(torch.backends, "fp32_precision", INHERITED) != INHERITED:
            stack.enter_context(torch.backends.flags(INHERITED))
        for switch, values in wanted.items():
            switch.require(*values)
        yield
