"""The compile cache's key: a digest of all that shapes a program.

A model's attributes do not say what it computes, which may hang on a global, a file or the environment. So the key
takes the operators of one eager pass, with their arguments and how they connect.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

import runner
from runner.devices.base import Device
from runner.executables.manifest import DeviceFacts
from runner.executables.skeleton import specs_of, weight_specs
from runner.host.imports import is_installed, source_file
from runner.protocol.job import Plugin
from runner.step import Step, snapshot
from runner.storage.weights import fingerprint

_OF_EVERY_MODULE = set(vars(nn.Module()))
_HOME = Path(runner.__file__).parent


def cache_key(
    step: Step, device: Device, facts: DeviceFacts, model: Plugin | None, derivation: str | None = None
) -> str:
    """A step that is derived from another needs no pass: `derivation` holds that one's key, and what was done to it."""
    compiled_in = device.compiled_in(step)
    rate_is_input = "warmup" in device.features
    optimizer = step.optimizer and dataclasses.replace(step.optimizer, lr=0.0, warmup=None)
    parts = {
        "operators": derivation or _operators(step.copy()),
        "modules": [(name, *_described(module)) for name, module in step.module.named_modules()],
        "model": model,
        "tensors": [specs_of(step.sample), weight_specs(step)],
        "step": [step.root, step.micro_batches, step.replicas, step.device_iterations],
        "optimizer": optimizer if rate_is_input else step.optimizer,
        "device": [facts.name, facts.exporter, facts.versions, device.settings.profile, compiled_in],
        "options": {key: value for key, value in facts.keys.items() if key not in facts.run_time_keys},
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


def _operators(step: Step) -> str:
    batch = snapshot(step.split(step.sample)[0])
    log = _OperatorLog([*step.module.parameters(), *step.module.buffers(), *batch.values()])
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(step.training), log:
        outputs = step.module(**batch)
        log.note(list(outputs), list(outputs.values()))
        # Otherwise the backward pass follows from the forward pass and torch's version.
        if step.training and _runs_python(outputs["loss"]):
            outputs["loss"].backward()
    return log.digest.hexdigest()


class _OperatorLog(TorchDispatchMode):
    """Tensors count by where they come from, so the values of weights and inputs do not enter. Constants' do."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._numbers: Any = WeakIdKeyDictionary()
        self._count = 0
        self._number(given)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note(str(func), (args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._number(result)
        return result

    def note(self, what: object, arguments: Any) -> None:
        leaves, structure = tree_flatten(arguments)
        self.digest.update(repr([what, structure, *map(self._named, leaves)]).encode())

    def _named(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        origin = self._numbers[leaf] if leaf in self._numbers else fingerprint({"": leaf.detach()})
        return origin, leaf.dtype, leaf.shape, leaf.requires_grad

    def _number(self, tensors: Any) -> None:
        for leaf in tree_flatten(tensors)[0]:
            if isinstance(leaf, Tensor):
                self._numbers[leaf], self._count = self._count, self._count + 1


def _runs_python(loss: Tensor) -> bool:
    """Whether the backward pass has an autograd.Function in it."""
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)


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


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
