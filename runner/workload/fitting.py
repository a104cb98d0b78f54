"""Refusing a batch that cannot fit in the host's memory, before that memory fills."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from runner.errors import InvalidInput
from runner.host.limits import total_bytes
from runner.reference import Reference
from runner.step import Step, Tensors, signature

log = logging.getLogger(__name__)

COPIES = 3  # of a batch: its examples, their stack, and the model's own
LARGE_BATCH_BYTES = 16 << 20  # a smaller one is not worth a pass to find out
BYTES_PER_INDEX = 1 << 10  # a token becomes an embedding


def require_batch_fits(example: Tensors, size: int) -> None:
    needed = COPIES * size * sum(x.numel() * x.element_size() for x in example.values())
    _require(needed, f"a batch of {size} examples of {_shapes(example)}")


def require_pass_fits(step: Step) -> None:
    """Runs the forward pass on tensors that have only shapes. If it needs values, the part before that counts."""
    batch = step.split(step.sample)[0]
    weight = sum(x.numel() * (x.element_size() if x.is_floating_point() else BYTES_PER_INDEX) for x in batch.values())
    if weight < LARGE_BATCH_BYTES:
        return
    own, tally = (reference := Reference(step)).copy(), _Tally()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            reference.call(own, {key: fake.from_tensor(x) for key, x in batch.items()}, tally)
    except Exception:
        log.info("The estimate of memory stops early", exc_info=True)
    _require(tally.peak, f"eager PyTorch's forward pass on {_shapes(batch)}")


def _shapes(batch: Tensors) -> str:
    return ", ".join(f"{key} {kind}" for key, kind in signature(batch).items())


def _require(needed: int, what: str) -> None:
    if needed > (total := total_bytes()):
        raise InvalidInput(
            f"{what} takes at least {needed / 1e9:.3g} GB, beyond the memory of {total / 1e9:.3g} GB. "
            "Lower batch_size or the size of each input; mode.global_batch_size trains on a large batch in parts"
        )


class _Tally(TorchDispatchMode):
    """Adds up the storages that operators have made, for as long as a tensor of them lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
        for x in tree_flatten(result)[0]:
            if isinstance(x, Tensor) and x.layout == torch.strided:
                self._live[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result
