"""The container of an executable: a zip file whose manifest.json gives a checksum for each of its other files."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ContextManager, Iterator

from runner.errors import InvalidInput, raising, require_known_format
from runner.storage.files import atomically

FORMAT = 1
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 64 << 20
LARGEST_UNPACKED = 256 << 30
CHUNK = 1 << 20
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError, RuntimeError, OSError)


def pack(path: Path, manifest: dict[str, Any], folder: Path) -> None:
    """Uncompressed, because weights hardly shrink."""
    checksums = {}
    with atomically(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            name = file.relative_to(folder).as_posix()
            with file.open("rb") as source, archive.open(name, "w", force_zip64=True) as member:
                checksums[name] = _copy(iter(lambda: source.read(CHUNK), b""), member)
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, **manifest, "sha256": checksums}, indent=1))


def is_executable(path: Path) -> bool:
    """Looks for the manifest, because torch's own files are zip files too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except _UNREADABLE:
        return False


def read_manifest(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, manifest):
        return manifest


def unpack(path: Path, folder: Path) -> dict[str, Any]:
    """Returns the manifest. Only plain files are written, and only under `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(path) as (archive, manifest):
        with _reading(path):
            members = [archive.getinfo(name) for name in manifest["sha256"].keys()]  # noqa: SIM118
        _require_room(path, sum(member.file_size for member in members), folder)
        for member in members:
            parts = member.filename.split("/")
            if {"", ".", ".."} & set(parts):
                raise InvalidInput(f"{path} is refused: its file {member.filename!r} would lie outside its folder")
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                if _copy(_chunks(path, archive, member), file) != manifest["sha256"][member.filename]:
                    raise InvalidInput(f"{path} is damaged: the checksum of its {member.filename} is wrong")
        return manifest


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidInput(f"cannot read the executable {path}: {error.strerror}") from error
    with file:
        if file.read(2) != b"PK":
            raise InvalidInput(f"{path} is no executable of runner's; mode=compile writes one as model.exec")
        with _reading(path):
            if not zipfile.is_zipfile(file):
                raise InvalidInput(f"{path} is truncated: it ends after {file.seek(0, os.SEEK_END)} bytes")
            archive = zipfile.ZipFile(file)
            if MANIFEST not in archive.namelist():
                raise InvalidInput(f"{path} is no executable of runner's: it has no {MANIFEST}")
            if archive.getinfo(MANIFEST).file_size > LARGEST_MANIFEST:
                raise InvalidInput(f"{path} is refused: its manifest is above {LARGEST_MANIFEST >> 20} MiB")
            manifest = json.loads(archive.read(MANIFEST))
            require_known_format(path, manifest["format"], FORMAT)
        yield archive, manifest


def _reading(path: Path) -> ContextManager[None]:
    """Only for reading: a full disk does not mean that the file is damaged."""
    return raising(InvalidInput, f"{path} is damaged")


def _chunks(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """zipfile yields no more than the size that the member declares."""
    with _reading(path), archive.open(member) as source:
        yield from iter(lambda: source.read(CHUNK), b"")


def _copy(chunks: Iterator[bytes], target: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


def _require_room(path: Path, size: int, folder: Path) -> None:
    if size > LARGEST_UNPACKED:
        raise InvalidInput(f"{path} is refused: it unpacks to {size >> 30} GiB; the limit is {LARGEST_UNPACKED >> 30}")
    if size > (free := shutil.disk_usage(folder).free):
        raise InvalidInput(f"{path} unpacks to {size >> 20} MiB, but {folder} has only {free >> 20} MiB free")
