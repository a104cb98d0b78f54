"""inputs.json: a digest of each file that a job's result depends on, for a resumed sweep to compare."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.protocol.result import flattened
from runner.storage.files import matching, walk, write_text

FILE = "inputs.json"
FORMAT = 1
PATH_KEYS = (
    "data.path",
    "mode.resume",
    "model.checkpoint",
    "model.name",
)  # they may name a folder; any other key, only a file
TIMM_FOLDER = "local-dir:"


class Inputs:
    def __init__(self, config: dict[str, Any], path_keys: Sequence[str] = ()) -> None:
        self._digests = {path: _digest(path) for path in _named_by(config, path_keys)}

    def add(self, path: str) -> None:
        self._digests[path] = _digest(path)

    def save(self, folder: Path) -> None:
        # Libraries import code from temporary files of their own.
        lasting = {path: digest for path, digest in self._digests.items() if Path(path).exists()}
        write_text(folder / FILE, json.dumps({"format": FORMAT, "sha256": lasting}, indent=2) + "\n")


def unchanged(folder: Path, config: dict[str, Any], path_keys: Sequence[str] = ()) -> bool:
    try:
        digests = json.loads((folder / FILE).read_text(encoding="utf-8"))["sha256"]
    except (OSError, ValueError, KeyError):
        return False
    return all(_digest(path) == digests.get(path) for path in {*digests, *_named_by(config, path_keys)})


def _named_by(config: dict[str, Any], path_keys: Sequence[str]) -> Iterator[str]:
    for key, value in flattened({group: config[group] for group in ("device", "model", "data", "mode", "executable")}):
        if isinstance(value, str) and not key.startswith(("device.env.", "device.python")):
            named = value.removeprefix(TIMM_FOLDER)
            path = os.path.abspath(os.path.expanduser(named))  # noqa: PTH100, PTH111  (pathlib raises on odd text)
            if key == "data.path" and not os.path.exists(path):  # noqa: PTH110
                yield from map(str, matching(path))
            elif key in (*PATH_KEYS, *path_keys) or named != value or os.path.isfile(path):  # noqa: PTH113
                yield path


def _digest(path: str) -> str | None:
    try:
        status = Path(path).stat()
        return _read_digest(Path(path), status.st_mtime_ns, status.st_size)
    except OSError:
        return None


@functools.cache
def _read_digest(path: Path, *_version: int) -> str:
    """A folder counts by the names and sizes of its files: reading a data set would take longer than the job."""
    if path.is_dir():
        files = sorted(folder / name for folder, _, names in walk(path) for name in names)
        return hashlib.sha256(repr([(str(f), f.stat().st_size) for f in files if f.exists()]).encode()).hexdigest()
    if not path.is_file():  # reading a pipe or a device might never end
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
