"""The compile cache: a folder of programs in the executables' envelope, each named by its key.

It needs no lock. An entry appears whole by a rename, is checked as it is read, and stays readable if it is removed
meanwhile. No trouble with the cache fails a job.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

from runner.devices.base import Device, Executable
from runner.errors import CannotWrite, DeviceUnavailable, describe
from runner.executables import archive
from runner.step import Step

log = logging.getLogger(__name__)

SUFFIX = ".program"
ABANDONED_AFTER_S = 3600  # a partial file or folder that is older belongs to a job that was killed


class Cache:
    def __init__(self, cache_dir: Path, limit_gb: float) -> None:
        self._folder, self._limit = cache_dir / "compiled", limit_gb * 1e9

    def load(self, key: str, device: Device, step: Step, folder: Path) -> Executable | None:
        """`folder` is left empty on a miss."""
        entry = self._folder / (key + SUFFIX)
        if not os.path.exists(entry):  # noqa: PTH110  (pathlib raises where the folder cannot be read)
            return None
        try:
            archive.unpack(entry, folder / "cached")
            executable = device.load(step.copy(), folder / "cached", folder)
        except DeviceUnavailable:
            raise
        except Exception as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # another job has evicted it
                log.warning(f"An entry of the compile cache is of no use, and is compiled anew: {describe(error)}")
            shutil.rmtree(folder)
            folder.mkdir()
            return None
        with contextlib.suppress(OSError):  # a cache may be shared read-only
            os.utime(entry)
        return executable

    def store(self, key: str, executable: Executable) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as program:
                executable.save(Path(program), alone=False)
                archive.pack(self._folder / (key + SUFFIX), {}, Path(program))
            self._prune()
        except (OSError, CannotWrite) as error:
            cause = getattr(error.__cause__ or error, "strerror", error)
            log.warning(f"The compile cache in {self._folder} cannot be written: {cause}. Set cache_dir.")
        except Exception as error:
            log.warning(f"The program is not cached, since the device cannot save it: {describe(error)}")

    def _prune(self) -> None:
        """Remove the entries that were used longest ago, until the rest fit."""
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another job prunes too
                status = path.stat()
                if not path.name.startswith("."):
                    entries += [(status.st_mtime_ns, status.st_size, path)] if path.suffix == SUFFIX else []
                elif time.time() - status.st_mtime > ABANDONED_AFTER_S:
                    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            if (kept := kept + size) > self._limit:
                path.unlink(missing_ok=True)
