"""MNIST's file format, for arrays of bytes."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import InvalidInput, raising

GZIP_MAGIC, UNSIGNED_BYTES = b"\x1f\x8b", b"\0\0\x08"
MOST_BYTES = 1 << 30  # MNIST has 47 MB


def read_idx(path: Path, rank: int) -> np.ndarray[Any, Any]:
    """Gzipped or not, whatever the name says: browsers unpack a download and keep its name."""
    with raising(InvalidInput, f"cannot read {path}", OSError, EOFError, zlib.error), path.open("rb") as stored:
        file: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(GZIP_MAGIC) else stored
        header = file.read(4 + 4 * rank)
        if header[:4] != UNSIGNED_BYTES + bytes([rank]) or len(header) < 4 + 4 * rank:
            raise InvalidInput(f"{path} is not an IDX file of bytes in {rank} dimensions")
        shape = struct.unpack(f">{rank}I", header[4:])
        if not 0 < (size := math.prod(shape)) <= MOST_BYTES:
            raise InvalidInput(f"{path} claims the shape {list(shape)}; it must hold 1 to {MOST_BYTES} bytes")
        content = bytearray()  # grows with what is there, not with what the header claims
        while len(content) <= size and (chunk := file.read(1 << 20)):
            content += chunk
    if len(content) != size:
        raise InvalidInput(f"{path} is {'shorter' if len(content) < size else 'longer'} than its shape {list(shape)}")
    return np.frombuffer(content, np.uint8).reshape(shape)
