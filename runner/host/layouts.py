"""How a batch's tensors lie in memory: their strides, their offsets, and which of them share memory."""

from __future__ import annotations

from typing import Mapping

import torch
from torch import Tensor, nn

from runner.host.marks import marked_like

WITHOUT_ADDRESSES = ("lazy", "xla", "meta")  # device types whose tensors have no strides or memory of their own
LARGEST_OFFSET = 1 << 16  # in bytes. Of a larger one the remainder is kept, or a slice would cost all that precedes it


def copy_together(tensors: Mapping[str, Tensor], place: torch.device) -> dict[str, Tensor]:
    """Copies in `place` with the same strides, offsets and overlap, as far as that device type has such things.

    They keep their marks for torch.compile.
    """
    copies: dict[str, Tensor] = {}
    for group in _by_memory(tensors) if place.type not in WITHOUT_ADDRESSES else ():
        first, *others = group.values()
        if others or first.storage_offset() or not first.is_contiguous():
            copies.update(_copy_views(group, place))
    copies.update({key: x.to(place, copy=True) for key, x in tensors.items() if key not in copies})
    return {key: marked_like(copies[key], x) for key, x in tensors.items()}


def copy_apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies with the same strides and offsets, of which no two share memory."""
    return {key: copy_together({key: x}, x.device)[key] for key, x in tensors.items()}


def with_values(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As `copy_together`, and filled with `values` as far as the strides and the overlap allow."""
    copies = copy_together(tensors, torch.device("cpu"))
    for key, x in values.items():
        distinct = tuple(slice(None) if stride else slice(1) for stride in copies[key].stride())
        copies[key][distinct].copy_(x[distinct])
    return copies


def sharing_memory(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of those that lie in one block of memory with another."""
    return [key for group in _by_memory(tensors) if len(group) > 1 for key in group]


def has_address(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_plain and x.device.type not in WITHOUT_ADDRESSES and x.numel() > 0


def addresses(x: Tensor) -> range:
    """From its first byte to its last."""
    return range(x.data_ptr(), x.data_ptr() + _extent(x) * x.element_size())


def _extent(x: Tensor) -> int:
    return 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride()))


def _block_start(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _by_memory(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """By address and not by storage, since two views of one NumPy array each get a storage of their own."""
    plain = {key: x for key, x in tensors.items() if has_address(x) and not (x.is_conj() or x.is_neg())}
    groups: list[dict[str, Tensor]] = []
    end = 0
    for key, x in sorted(plain.items(), key=lambda item: _block_start(item[1])):
        if _block_start(x) >= end:
            groups.append({})
        groups[-1][key] = x
        end = max(end, _block_start(x) + x.untyped_storage().nbytes())
    return groups


def _copy_views(views: Mapping[str, Tensor], place: torch.device) -> dict[str, Tensor]:
    start = min(map(_block_start, views.values()))
    first = min(x.data_ptr() for x in views.values())
    start += (first - start) // LARGEST_OFFSET * LARGEST_OFFSET
    size = max(addresses(x).stop for x in views.values()) - start
    widest = max(x.element_size() for x in views.values())
    block = torch.zeros(size + -size % widest, dtype=torch.uint8, device=place)
    bases = {x.dtype: block.view(x.dtype) for x in views.values()}
    copies = {}
    for key, x in views.items():
        offset, extent = (x.data_ptr() - start) // x.element_size(), _extent(x)
        # With the gaps between its elements, since an expanded tensor cannot be written to.
        bases[x.dtype][offset : offset + extent].copy_(x.as_strided((extent,), (1,)))
        copies[key] = bases[x.dtype].as_strided(x.shape, x.stride(), offset)
    return copies
