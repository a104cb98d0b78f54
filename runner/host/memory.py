"""The one owner of memory policy: when a copy may share its original's memory, and when it waits in a file.

Every function returns tensors that behave as copies, so no caller needs to know which it has got.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import logging
import mmap
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Iterable, Mapping

import torch
from torch import Tensor, nn

from runner.host.limits import total_bytes
from runner.host.shards import is_distributed, whole

log = logging.getLogger(__name__)

SMALL_BYTES = 256 << 10  # of a tensor. Copying a smaller one is quicker than avoiding that
LARGE_BYTES = 256 << 20  # of a model. For a smaller one, freeing memory early costs more time than it is worth
SCARCE_SHARE = 0.6  # of the machine's memory. The rest is left to the pass that runs while a state waits
_COPIES_ON_WRITE = torch.__version__ >= "2.5"  # before that, most operators took reading for writing


def share(x: Tensor) -> Tensor:
    """A copy that takes no memory until either tensor is written to.

    Never pass a device's own tensor: a write would move it, and a compiler may have kept its address.
    """
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and x.device.type in ("cpu", "cuda")
    if _COPIES_ON_WRITE and is_plain and SMALL_BYTES < _bytes(x) == x.untyped_storage().nbytes():
        # Memory from torch.load has no allocator, and so is not resizable. Writing to a lazy clone of it would crash.
        if x.untyped_storage().resizable():
            with suppress(RuntimeError):  # torch does not own its memory
                return torch._lazy_clone(x.detach())
        if isinstance(x, nn.Parameter):  # as one that was loaded from a mapped file. It will be shared again
            x.data = x.detach().clone()
            return torch._lazy_clone(x.detach())
    return x.detach().clone()


def zeros_like(x: Tensor) -> Tensor:
    """Contiguous and on the host. They take no memory until they are written to."""
    if _bytes(x) <= SMALL_BYTES:
        return torch.zeros(x.shape, dtype=x.dtype)
    return torch.frombuffer(mmap.mmap(-1, _bytes(x), mmap.MAP_PRIVATE), dtype=x.dtype).view(x.shape)


def keep(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Contiguous copies on the host, made one at a time.

    Zeros take no memory, nor does a tensor that equals the one of its name in `like`. Once memory is scarce, the
    others go to a temporary file.
    """
    kept: dict[str, Tensor] = {}
    stored: dict[str, tuple[int, Tensor]] = {}  # each one's offset, and a tensor of its type and shape
    with ExitStack() as stack:
        file = functools.lru_cache(1)(lambda: stack.enter_context(tempfile.TemporaryFile(buffering=0)))
        for name, x in tensors.items():
            x, known = whole(x.detach()), None if is_distributed(x) else (like or {}).get(name)
            if _bytes(x) <= SMALL_BYTES:
                kept[name] = host_copy(x)
            elif known is not None and known.is_cpu and known.is_contiguous() and same(known, x):
                kept[name] = share(known)
            elif same(x, x.new_zeros(()).expand(x.shape)):
                kept[name] = zeros_like(x)
            elif _is_scarce() and (offset := _store(file(), x)) is not None:
                stored[name] = offset, torch.empty(x.shape, dtype=x.dtype, device="meta")
            else:
                kept[name] = host_copy(x)
        if stored:
            mapping = mmap.mmap(file().fileno(), 0, access=mmap.ACCESS_COPY)
            for name, (offset, x) in stored.items():
                kept[name] = torch.frombuffer(mapping, dtype=x.dtype, count=x.numel(), offset=offset).view(x.shape)
    return {name: kept[name] for name in tensors}


def host_copy(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other.to(one.device))


def is_large(tensors: Iterable[Tensor]) -> bool:
    return sum(map(_bytes, tensors)) > LARGE_BYTES


def collect() -> None:
    """The tensors of a module that was dropped stay in its cycles of references, and then in glibc's heap."""
    gc.collect()
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _bytes(x: Tensor) -> int:
    return x.numel() * x.element_size()


def _is_scarce() -> bool:
    try:
        _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:  # not Linux. macOS swaps to a file by itself
        return False
    return (resident - of_files) * mmap.PAGESIZE > SCARCE_SHARE * total_bytes()


def _store(file: IO[bytes], x: Tensor) -> int | None:
    """Returns the offset, or None if there is no room. Half of the free space is left to the job's own files."""
    offset = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
    if offset + _bytes(x) > shutil.disk_usage(tempfile.gettempdir()).free - _bytes(x):
        return None
    unwritten = x.cpu().resolve_conj().contiguous().flatten().view(torch.uint8).numpy().data
    try:
        while unwritten:
            unwritten = unwritten[file.write(unwritten) :]
    except OSError as error:
        log.info("A tensor stays in memory, since %s cannot be written: %s", tempfile.gettempdir(), error)
        return None
    return offset
