"""The compile cache: a folder of archived programs, each named by its key.

It needs no lock. An entry appears by an atomic rename, is verified as it is read, and stays readable if another job
removes it meanwhile. A problem with the cache never fails a job.

A model's attributes do not say what it computes: that may depend on a global, a file or the environment. So the key is
a digest of the operators of one eager pass, with their arguments and connections.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterable

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

import runner
from runner.devices.base import Device, Executable
from runner.devices.pytorch.executable import runs_python
from runner.errors import CannotWrite, DeviceUnavailable, describe
from runner.executables import archive
from runner.executables.manifest import DeviceFacts
from runner.executables.skeleton import specs_of, weight_specs
from runner.host.imports import is_installed, source_file
from runner.host.marks import marks_of
from runner.protocol.job import Job
from runner.protocol.result import flattened
from runner.reference import Reference
from runner.step import Step
from runner.storage.weights import fingerprint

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
            executable = device.load(step.shared(), folder / "cached", folder)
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
                    if path.suffix == SUFFIX:
                        entries.append((status.st_mtime_ns, status.st_size, path))
                elif time.time() - status.st_mtime > ABANDONED_AFTER_S:
                    remove = shutil.rmtree if path.is_dir() else Path.unlink
                    remove(path)
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            if (kept := kept + size) > self._limit:
                path.unlink(missing_ok=True)


_OF_EVERY_MODULE = set(vars(nn.Module()))
_HOME = Path(runner.__file__).parent


def cache_key(step: Step, device: Device, facts: DeviceFacts, job: Job, derivation: str | None = None) -> str:
    """A step that is derived from another needs no pass: `derivation` holds that one's key, and what was done to it."""
    compiled_in = device.compiled_in(step)
    rate_is_input = "warmup" in device.features
    optimizer = step.optimizer and dataclasses.replace(step.optimizer, lr=0.0, warmup=None, schedule=None)
    options = {key: value for key, value in facts.keys.items() if key not in facts.run_time_keys}
    classes = {*type(device).__mro__, *map(type, step.module.modules())}
    parts = {
        "operators": derivation or _operators(Reference(step)),
        "modules": [(name, *_described(module)) for name, module in step.module.named_modules()],
        "model": [job.model, job.transform],
        "tensors": [specs_of(step.sample), weight_specs(step)],
        "step": [step.root, step.micro_batches, step.replicas, step.device_iterations],
        "shapes": [step.takes_any_shape, step.varied_axes, {key: marks_of(x) for key, x in step.sample.items()}],
        "optimizer": optimizer if rate_is_input else step.optimizer,
        "device": [facts.name, type(device), facts.exporter, facts.versions, device.settings.profile, compiled_in],
        "options": [options, job.env, _digests(value for _, value in flattened(options))],
        "classes": _digests(source_file(each.__module__) for each in classes),  # installed ones too
        "code": [_own_code(), _users_code()],  # after the pass, which may import more
    }
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def _described(module: nn.Module) -> tuple[Any, ...]:
    """With its attributes, since code that runs only while it is traced may read them."""

    def plain(value: Any) -> Any:
        if isinstance(value, (tuple, list, dict)):
            return [plain(each) for each in (value.items() if isinstance(value, dict) else value)]
        if code := getattr(value, "__code__", None):
            return code.co_filename, code.co_firstlineno, code.co_code.hex(), plain(code.co_consts)
        return value if isinstance(value, (bool, int, float, str)) else type(value).__qualname__

    own = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
    return type(module).__qualname__, source_file(type(module).__module__), plain(own)


def _operators(reference: Reference) -> str:
    """On the host, where a device's exporter traces too."""
    step, log = reference.copy().one_pass(), _OperatorLog()
    log.number([*step.module.parameters(), *step.module.buffers()])
    step.module.register_forward_pre_hook(lambda _, __, batch: log.number(batch), with_kwargs=True, prepend=True)
    with torch.random.fork_rng(devices=[]):
        outputs = reference.call(step, mode=log)
        log.note(list(outputs), list(outputs.values()))
        # Otherwise the backward pass follows from the forward pass and torch's version.
        if step.training and runs_python(outputs["loss"]):
            with log:
                outputs["loss"].backward()
    return log.digest.hexdigest()


class _OperatorLog(TorchDispatchMode):
    """A tensor is identified by its origin, so the values of weights and inputs are ignored. Constants are hashed."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._numbers: Any = WeakIdKeyDictionary()
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note(str(func), (args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.number(result)
        return result

    def note(self, what: object, arguments: Any) -> None:
        leaves, structure = tree_flatten(arguments)
        self.digest.update(repr([what, structure, *map(self._named, leaves)]).encode())

    def _named(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        origin = self._numbers[leaf] if leaf in self._numbers else fingerprint({"": leaf.detach()})
        return origin, leaf.dtype, leaf.shape, leaf.requires_grad

    def number(self, tensors: Any) -> None:
        for leaf in tree_flatten(tensors)[0]:
            if isinstance(leaf, Tensor):
                self._numbers[leaf], self._count = self._count, self._count + 1


@functools.lru_cache(None)
def _own_code() -> list[str]:
    """A checkout changes without a new version."""
    return [_digest(file) for file in sorted(_HOME.rglob("*.py"))]


def _users_code() -> dict[str, str]:
    """Every loaded file that is not an installed library's. A line that moves changes a profile's sources."""
    files = {name: source_file(name) for name in list(sys.modules) if name != "__main__"}
    return {
        name: _digest(Path(file))
        for name, file in files.items()
        if file and not is_installed(file) and not file.startswith(f"{_HOME}/") and Path(file).is_file()
    }


def _digests(values: Iterable[Any]) -> list[str]:
    """Of the files that these name."""
    files = {value for value in values if isinstance(value, str) and os.path.isfile(value)}  # noqa: PTH113
    return [_digest(Path(file)) for file in sorted(files)]


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
