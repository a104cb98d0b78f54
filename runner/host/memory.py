"""The host's memory. The checks need many copies of a model's state, so those of a large model wait in files."""

from __future__ import annotations

import ctypes
import gc
import itertools
import logging
import mmap
import os
import resource
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Iterable, NamedTuple

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

LARGE_BYTES = 256 << 20  # of a group of tensors. For a smaller one a file would cost more time than it is worth
LARGE_PROCESS_MB = 4500

_mappings: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()  # with their addresses


@dataclass
class _Room:
    """The space in the temporary folder that is kept for the job's own files."""

    copies: int = 0
    model_bytes: int = 0


_room = _Room()


class _Stored(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: torch.Size


def keep_room(folder: Path, copies: int) -> None:
    """The job will write so many copies of its model's weights into `folder`. Spilled tensors must leave that room."""
    shares_the_disk = folder.stat().st_dev == Path(tempfile.gettempdir()).stat().st_dev
    _room.copies = copies if shares_the_disk else 0


def spill_parameters(model: nn.Module) -> None:
    """For a job's own model, which is only copied from. Other tensors are spilled only while a large one exists."""
    parameters = dict(model.named_parameters())
    _room.model_bytes = sum(map(_bytes, parameters.values()))
    if _room.model_bytes > LARGE_BYTES:
        for name, x in _in_a_file(parameters.items()).items():
            parameters[name].data = x


def spill(tensors: Iterable[tuple[str, Tensor]], *, copy: bool = False) -> dict[str, Tensor]:
    """The tensors by name, contiguous and on the host. A large group moves to a temporary, memory-mapped file.

    Never write to a spilled tensor: from then on it is shared, even with `copy`. Pass computed tensors by a generator.
    """
    first: dict[str, Tensor] = {}
    remaining, size = iter(tensors), 0
    for name, x in remaining:
        first[name], size = x, size + _bytes(x)
        if _mappings and size > LARGE_BYTES:
            return _in_a_file(itertools.chain(((key, first.pop(key)) for key in list(first)), remaining))
    return {name: host_copy(x) if copy else x.detach().cpu().contiguous() for name, x in first.items()}


def would_spill(tensors: Iterable[Tensor]) -> bool:
    return bool(_mappings) and sum(map(_bytes, tensors)) > LARGE_BYTES


def is_spilled(x: Tensor) -> bool:
    return x.device.type == "cpu" and any(x.data_ptr() in addresses for addresses in _mappings.values())


def host_copy(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def page_out() -> None:
    """Free the memory of the spilled tensors that have been used. They are read in again when they are next used."""
    for mapping in list(_mappings):
        mapping.madvise(mmap.MADV_DONTNEED)


def is_scarce() -> bool:
    """Whether this job is so large that freeing memory is worth the time to allocate it again."""
    return bool(_mappings) or peak_rss_mb() > LARGE_PROCESS_MB


def release_free_memory() -> None:
    """Tensors of a model that was copied and dropped stay in its cycles of references, and then in glibc's heap."""
    if is_scarce():
        gc.collect()
        page_out()
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


def peak_rss_mb() -> float:
    """The peak memory of the whole worker, including the reference."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _bytes(x: Tensor) -> int:
    return x.numel() * x.element_size()


def _in_a_file(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    with tempfile.TemporaryFile(buffering=0) as file:
        entries = {name: x.detach() if is_spilled(x) and x.is_contiguous() else _store(file, x) for name, x in tensors}
        if any(isinstance(each, _Stored) for each in entries.values()):
            mapping = mmap.mmap(file.fileno(), 0)
            start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
            _mappings[mapping] = range(start, start + len(mapping))
    return {name: _mapped(mapping, each) if isinstance(each, _Stored) else each for name, each in entries.items()}


def _store(file: IO[bytes], x: Tensor) -> _Stored | Tensor:
    """Returns a copy in memory if the tensor is tiny, or if the disk has no room for it."""
    spare = shutil.disk_usage(tempfile.gettempdir()).free - _room.copies * _room.model_bytes
    if not mmap.PAGESIZE <= _bytes(x) <= spare:
        return host_copy(x)
    offset = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
    unwritten = x.detach().cpu().resolve_conj().contiguous().flatten().view(torch.uint8).numpy().data
    try:
        while unwritten:
            unwritten = unwritten[file.write(unwritten) :]
    except OSError as error:
        log.info("A tensor stays in memory, since %s cannot be written: %s", tempfile.gettempdir(), error)
        return host_copy(x)
    page_out()  # it may have been computed from spilled tensors
    return _Stored(offset, x.dtype, x.shape)


def _mapped(mapping: mmap.mmap, stored: _Stored) -> Tensor:
    flat = torch.frombuffer(mapping, dtype=stored.dtype, count=stored.shape.numel(), offset=stored.offset)
    return flat.view(stored.shape)
