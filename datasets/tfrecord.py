"""TFRecord files of tf.train.Example, without TensorFlow."""

from __future__ import annotations

import array
import functools
import gzip
import importlib
import os
import struct
import sys
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import IO, Callable, Iterator

from runner.errors import DeviceUnavailable, InvalidInput, raising

from .idx import GZIP_MAGIC

HEADER = struct.Struct("<QI")
CHECKSUM = struct.Struct("<I")
LONGEST_RECORD = 1 << 20  # one of 512 tokens has about 3 KB
LARGEST_UNPACKED = 16 << 30
LENGTH_DELIMITED, INT64_LIST = 2, 3


class Records:
    """One file, open for reading in any order. A gzipped one is unpacked into a temporary file that has no name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offsets = array.array("q")
        try:
            self._file: IO[bytes] = path.open("rb")
            weakref.finalize(self, self._file.close)
            header = self._file.read(HEADER.size)
            if header.startswith(GZIP_MAGIC) and header[8:] != CHECKSUM.pack(masked_crc(header[:8])):
                self._unpack()
            size = os.fstat(self._file.fileno()).st_size
            offset = 0
            while offset < size:  # only the headers are read
                self.offsets.append(offset)
                offset += HEADER.size + self._length_at(offset) + CHECKSUM.size
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
        if offset > size:
            raise damaged(path, self.offsets[-1], "the file ends within it")

    def integers(self, offset: int) -> dict[str, list[int]]:
        """The int64 features of the record at `offset`."""
        length = self._length_at(offset)
        content = os.pread(self._file.fileno(), length + CHECKSUM.size, offset + HEADER.size)
        if content[length:] != CHECKSUM.pack(masked_crc(content[:length])):
            raise damaged(self.path, offset, "its content does not have its checksum")
        return _integers(content[:length], self.path, offset)

    def _length_at(self, offset: int) -> int:
        return _length(os.pread(self._file.fileno(), HEADER.size, offset), self.path, offset)

    def _unpack(self) -> None:
        """One record at a time, so that a file of another format is refused at its first bytes."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with gzip.open(self.path) as packed:
            while header := packed.read(HEADER.size):
                if (offset := self._file.tell()) > LARGEST_UNPACKED:
                    raise InvalidInput(f"{self.path} unpacks to over {LARGEST_UNPACKED >> 30} GiB; unpack it yourself")
                self._file.write(header + packed.read(_length(header, self.path, offset) + CHECKSUM.size))
        self._file.flush()


def _integers(payload: bytes, path: Path, offset: int) -> dict[str, list[int]]:
    try:
        entries = (dict(_fields(entry)) for _, features in _fields(payload) for _, entry in _fields(features))
        lists = {entry[1].decode(): dict(_fields(entry[2])) for entry in entries}
        return {
            name: [number for _, packed in _fields(kinds[INT64_LIST]) for number in _varints(packed)]
            for name, kinds in lists.items()
            if INT64_LIST in kinds
        }
    except (ValueError, LookupError) as error:
        raise damaged(path, offset, "it is no tf.train.Example") from error


def damaged(path: Path, offset: int, cause: str) -> InvalidInput:
    return InvalidInput(f"{path}, the record at offset {offset}: {cause}")


@functools.lru_cache(None)
def _crc32c() -> Callable[[bytes], int]:
    advice = "Install it: pip install google-crc32c"
    with raising(DeviceUnavailable, f"{sys.executable} cannot check TFRecords", advice=advice):
        return importlib.import_module("google_crc32c").value


def masked_crc(content: bytes) -> int:
    crc = _crc32c()(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes, path: Path, offset: int) -> int:
    if len(header) < HEADER.size:
        raise damaged(path, offset, "the file ends within it")
    length, checksum = HEADER.unpack(header)
    if checksum != masked_crc(header[:8]):
        raise damaged(path, offset, "its length lacks its checksum")
    if length > LONGEST_RECORD:
        raise damaged(path, offset, f"it has {length} bytes, and the limit is {LONGEST_RECORD}")
    return int(length)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The numbers and contents of a protobuf message's fields. In an Example they are all length-delimited."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        length, at = _varint(message, at)
        if tag & 7 != LENGTH_DELIMITED or at + length > len(message):
            raise ValueError
        yield tag >> 3, message[at : at + length]
        at += length


def _varints(packed: bytes) -> Iterator[int]:
    at = 0
    while at < len(packed):
        number, at = _varint(packed, at)
        yield number


def _varint(content: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (content[at] & 0x7F) << shift
        at += 1
        if content[at - 1] < 0x80:
            return number, at
    raise ValueError
