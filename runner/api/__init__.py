"""`runner.compile` and `runner.load`: the command line's executables, in the caller's process."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

import runner
from runner.api.torch_settings import TorchSettings
from runner.checks.reference import Reference
from runner.data import BatchSource
from runner.devices import features, profiling
from runner.devices.base import Device, Executable
from runner.devices.casting import widened, widened_batch
from runner.devices.profiling import Profile
from runner.errors import DeviceUnavailable, InvalidInput, suggest
from runner.executables import model_exec
from runner.executables.manifest import Manifest, ModelFacts, Randomness, keys_that_load_code
from runner.executables.model_exec import ExecutableFile
from runner.host.imports import instantiate
from runner.protocol.job import DeviceSettings, Plugin
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import State, Step, Tensors, assign, snapshot
from runner.storage.weights import WeightsFile


class Compiled:
    """One step on a device. Given an optimizer, each call trains. It is a context manager that closes it."""

    profile: Profile | None = None  # measured over three steps, if `compile` was given profile=True

    def __init__(self, device: Device, step: Step, manifest: Manifest, folder: Path, own: TorchSettings) -> None:
        self._own = own
        self._device, self._step, self._manifest, self._folder = device, step, manifest, folder
        self._executable: Executable | None = None
        self._lacks_weights = False
        self._release = weakref.finalize(self, _release, device, folder)

    def __call__(self, batch: Mapping[str, Tensor] | None = None, /, **tensors: Tensor) -> Tensors:
        """Takes tensors of the sample's names and shapes, as a mapping or as keywords."""
        lacking = set(self._device.lacks_dtypes) - {x.dtype for x in self._step.sample.values()}
        source = BatchSource.repeating(widened_batch(_on_host({**(batch or {}), **tensors}), lacking))
        with self._own.applied():
            *_, outcome = self._live().run(source, self._step.device_iterations)
        return outcome.outputs

    def state_dict(self) -> Tensors:
        """A copy of the weights, as the module's own `state_dict` names them."""
        assign(self._step.weights(), self._live().read_state().weights)
        return snapshot(self._step.model.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replace all weights. The optimizer's state stays as it is."""
        WeightsFile("the state dict", _on_host(state_dict)).load_into(self._step.model)
        self._lacks_weights = False
        executable = self._live()
        executable.write_state(State(snapshot(self._step.weights()), step=executable.read_state().step))

    def save(self, path: str | Path, *, weights: bool = True) -> None:
        """With `weights`, the file holds the state as it is now, the optimizer's too, and needs no model."""
        features.require(self._device, self._manifest.device.name, ["executables"])
        model_exec.save(Path(path).expanduser(), self._live(), self._step, self._manifest, weights=weights)

    def close(self) -> None:
        self._executable = None
        self._release()

    def __enter__(self) -> Compiled:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _live(self) -> Executable:
        if self._executable is None:
            raise InvalidInput("this executable is closed")
        if self._lacks_weights:
            raise InvalidInput("this executable was saved without weights; call load_state_dict first")
        return self._executable


def compile(  # noqa: A001
    module: nn.Module,
    sample: Mapping[str, Tensor],
    *,
    device: str,
    optimizer: Optimizer | Mapping[str, Any] | None = None,
    profile: bool = False,
    **device_keys: Any,
) -> Compiled:
    """Compile a copy of `module`, which takes the sample's keys as keywords and returns a dict of tensors.

    With an optimizer it is compiled in training mode, and must return `loss`. `device_keys` are those that the command
    line has under `device.`, and `exporter`.
    """
    spec = _optimizer(optimizer)
    step = Step(module, snapshot(_on_host(sample)), spec, Schedule(spec.lr if spec else 0.0)).copy()
    step.module.cpu()
    with (own := TorchSettings()).applied():
        plugin, found = device_named(device, device_keys, profile=profile)
        widened(step.module, found.lacks_dtypes)
        reference = Reference(step := dataclasses.replace(step, sample=widened_batch(step.sample, found.lacks_dtypes)))
        features.require(found, device, features.needed_by(step))
        facts = model_exec.device_facts(plugin, found)
        randomness = Randomness(reference.is_random, reference.stays_random)
        manifest = model_exec.manifest_of(step, facts, ModelFacts(type(module).__name__), randomness)
        found.open()
        compiled = Compiled(found, step, manifest, Path(tempfile.mkdtemp(prefix="runner-")), own)
        compiled._executable = found.compile(step.copy(), compiled._folder)
        if profile:
            folder = compiled._folder / "profile"
            compiled.profile = Profile.measure(compiled._executable, step.sample, profiling.STEPS, folder)
    return compiled


def load(path: str | Path, **device_keys: Any) -> Compiled:
    """Load what `Compiled.save` or the command line wrote. `device_keys` may change run-time keys, as `threads`."""
    folder, own = Path(tempfile.mkdtemp(prefix="runner-")), TorchSettings()
    try:
        file = ExecutableFile.unpack(Path(path).expanduser(), folder / "unpacked")
        facts, step = file.manifest.device, file.step()
        unsafe = keys_that_load_code(_read(facts.name))
        stored = {**{key: x for key, x in facts.keys.items() if key not in unsafe}, "exporter": facts.exporter}
        for key in sorted(device_keys.keys() & stored.keys() - set(facts.run_time_keys)):
            if device_keys[key] != stored[key]:
                raise InvalidInput(f"{path} was compiled for {key}={stored[key]}, not {device_keys[key]}")
        _, device = device_named(facts.name, {**stored, **device_keys})
        features.require(device, facts.name, ["executables"])
        with own.applied():
            device.open()
    except BaseException:
        shutil.rmtree(folder)
        raise
    compiled = Compiled(device, step, file.manifest, folder, own)
    with own.applied():
        compiled._executable = file.load(device, step.copy(), folder)
    compiled._lacks_weights = not file.manifest.has_weights
    compiled._executable.write_state(file.optimizer_state)
    return compiled


def _optimizer(given: Optimizer | Mapping[str, Any] | None) -> Optimizer | None:
    if given is None:
        return None
    if not isinstance(given, (Optimizer, Mapping)):
        raise InvalidInput('each device brings its own optimizer, so give it as data: runner.Optimizer("sgd", lr=0.1)')
    try:
        spec = Optimizer(**(dataclasses.asdict(given) if isinstance(given, Optimizer) else given))
    except TypeError as error:
        raise InvalidInput(f"optimizer: {error}") from error
    if spec.name not in ("sgd", "adamw"):
        raise InvalidInput(f"there is no optimizer {spec.name!r}; there are sgd and adamw")
    if spec.warmup is not None:
        raise InvalidInput("warmup is a share of a run's steps, whose number only mode=train knows")
    return spec


def _on_host(tensors: Mapping[str, Tensor]) -> Tensors:
    if not (isinstance(tensors, Mapping) and all(torch.is_tensor(value) for value in tensors.values())):
        raise InvalidInput("expected a mapping from names to tensors")
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def _release(device: Device, folder: Path) -> None:
    device.close()
    shutil.rmtree(folder, ignore_errors=True)


FOLDER = next(folder for root in runner.__path__ if (folder := Path(root, "conf", "device")).is_dir())
SETTINGS = ("index", "precision", "options", "exporter", "threads")
NOT_FOR_THE_CLASS = (
    "_types_",
    "_libraries_",
    "python",
    "activate",
    "env",
    "stand_in",
    "allow_fallback",
    "exclusive",
    "warm",
)


def device_named(name: str, keys: Mapping[str, Any], *, profile: bool = False) -> tuple[Plugin, Device]:
    own = {key: value for key, value in _read(name).items() if key not in NOT_FOR_THE_CLASS}
    target = own.pop("_target_")
    for key in keys.keys() - {*own, *SETTINGS}:
        raise InvalidInput(f"the device {name} has no key {key!r}. {suggest(key, [*own, *SETTINGS])}")
    own.update(keys)
    settings = DeviceSettings(**{key: own.pop(key) for key in SETTINGS if key in own}, profile=profile)
    if settings.exporter not in ("fx2onnx", "legacy"):
        raise InvalidInput(f"there is no exporter {settings.exporter!r}; there are fx2onnx and legacy")
    plugin = Plugin(name, target, own)
    return plugin, instantiate(plugin, Device, settings, missing_package=DeviceUnavailable)


def _read(name: str) -> dict[str, Any]:
    if name not in (names := [file.stem for file in FOLDER.glob("*.yaml")]):
        raise InvalidInput(f"there is no device {name!r}. {suggest(str(name), names)}")
    own = yaml.safe_load((FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))
    bases = [_read(base) for base in own.pop("defaults", []) if base != "_self_"]
    return {key: value for keys in (*bases, own) for key, value in keys.items()}
