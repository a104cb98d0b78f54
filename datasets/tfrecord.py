"""TFRecord files of tf.train.Example, without TensorFlow."""

from __future__ import annotations

import array
import os
import struct
from pathlib import Path
from typing import BinaryIO, Iterator

from runner.errors import InvalidInput

HEADER, CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
LONGEST_RECORD = 1 << 20  # one of 512 tokens has about 3 KB
LENGTH_DELIMITED, INT64_LIST = 2, 3


def offsets(path: Path) -> array.array[int]:
    """Where each record starts. Only the headers are read."""
    found, offset = array.array("q"), 0
    with _open(path) as file:
        size = os.fstat(file.fileno()).st_size
        while offset < size:
            found.append(offset)
            offset += HEADER.size + _length(file, path, offset) + CHECKSUM.size
    if offset > size:
        raise damaged(path, found[-1], "the file ends within it")
    return found


def read_integers(path: Path, offset: int) -> dict[str, list[int]]:
    """The int64 features of the record at `offset`."""
    with _open(path) as file:
        payload = file.read(_length(file, path, offset))
        if file.read(CHECKSUM.size) != CHECKSUM.pack(masked_crc(payload)):
            raise damaged(path, offset, "its content does not have its checksum")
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


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC32C = [_crc_of_byte(byte) for byte in range(256)]


def masked_crc(content: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error


def _length(file: BinaryIO, path: Path, offset: int) -> int:
    file.seek(offset)
    header = file.read(HEADER.size)
    if len(header) < HEADER.size:
        raise damaged(path, offset, "the file ends within it")
    length, checksum = HEADER.unpack(header)
    if checksum != masked_crc(header[:8]):
        gzipped = offset == 0 and header.startswith(b"\x1f\x8b")
        raise damaged(path, offset, "the file is gzipped; unpack it" if gzipped else "its length lacks its checksum")
    if length > LONGEST_RECORD:
        raise damaged(path, offset, f"it has {length} bytes, and the limit is {LONGEST_RECORD}")
    return int(length)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Of a protobuf message whose fields all have a length, as an Example's do."""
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
