"""inputs.json: a digest of each file that a job's result depends on, for a resumed sweep to compare."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.errors import InvalidInput
from runner.protocol.result import flattened
from runner.storage.files import matching, read_text, walk, write_text

FILE = "inputs.json"
FORMAT = 1
PATH_KEYS = ("data.path", "mode.resume", "model.checkpoint", "model.name")  # they may name a folder
TIMM_FOLDER = "local-dir:"


class Inputs:
    def __init__(self, config: dict[str, Any], path_keys: Sequence[str] = ()) -> None:
        self._digests = {path: _digest(path) for path in named_by(config, path_keys)}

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
    return all(_digest(path) == digests.get(path) for path in {*digests, *named_by(config, path_keys)})


def named_by(config: dict[str, Any], path_keys: Sequence[str]) -> Iterator[str]:
    for key, value in flattened({group: config[group] for group in ("device", "model", "data", "mode", "executable")}):
        values = value if isinstance(value, list) else [value]
        for text in values:
            if isinstance(text, str) and not key.startswith(("device.env.", "device.python")):
                yield from _paths(key, text, is_path=key in (*PATH_KEYS, *path_keys))


def _paths(key: str, text: str, is_path: bool) -> Iterator[str]:
    named = text.removeprefix(TIMM_FOLDER)
    path = os.path.abspath(os.path.expanduser(named))  # noqa: PTH100, PTH111  (pathlib raises on odd text)
    if key == "data.path" and not os.path.exists(path):  # noqa: PTH110
        yield from map(str, matching(path))
    elif is_path or named != text or os.path.isfile(path):  # noqa: PTH113
        yield path
        yield from _base_of_adapter(path)
    elif key.startswith("model.args.") and not key.endswith("cache_dir") and os.path.isdir(path):  # noqa: PTH112
        # A factory may load from a folder.
        if Path.cwd().is_relative_to(path):  # text such as "" or "/" names one only by accident
            return
        yield path


def _base_of_adapter(folder: str) -> Iterator[str]:
    """A LoRA folder names the model that it adapts, which may be a folder too."""
    with suppress(InvalidInput, ValueError, LookupError, TypeError):
        adapter = json.loads(read_text(Path(folder, "adapter_config.json")))
        yield str(Path(adapter["base_model_name_or_path"]).absolute())


def _digest(path: str) -> str | None:
    try:
        return _read_digest(Path(path), _version(Path(path)))
    except OSError:
        return None


def _version(path: Path) -> tuple[int, int, int]:
    """The time of the last change of status tells what an archive or `mv` has put there with an old date."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _read_digest(path: Path, _cached_for: tuple[int, int, int]) -> str:
    """A folder counts by its files' names, sizes and times: reading a data set would take longer than the job."""
    if path.is_dir():
        # Git and other tools keep rewriting their hidden files.
        files = [folder / name for folder, _, names in walk(path, hidden=False) for name in names]
        versions = [(str(file), _version(file)) for file in files if file.exists()]
        return hashlib.sha256(repr(versions).encode()).hexdigest()
    if not path.is_file():  # reading a pipe or a device might never end
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
