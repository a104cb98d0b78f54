"""`runner.compile` and `runner.load`: the command line's executables, in the caller's process."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from runner.api.arguments import (
    AnyOptimizer,
    Sample,
    as_batch,
    as_optimizer,
    as_step,
    outside_callers_modes,
    returned_by,
)
from runner.api.devices import device_config, find_device
from runner.api.torch_settings import TorchSettings
from runner.checks.arguments import require_overlap_kept
from runner.data import BatchSource
from runner.devices import features, profiling
from runner.devices.base import Device, Executable
from runner.devices.casting import widened_batch
from runner.devices.host_update import compile_for
from runner.devices.profiling import Profile
from runner.errors import InvalidInput
from runner.executables import model_exec
from runner.executables.manifest import Manifest, ModelFacts, Randomness, keys_that_load_code
from runner.executables.model_exec import ExecutableFile
from runner.protocol.optimizer import Optimizer as Optimizer
from runner.protocol.optimizer import UpdateSite
from runner.reference import Reference
from runner.step import State, Step, Tensors, assign, snapshot
from runner.storage.weights import WeightsFile
from runner.tasks.outputs import nested, output_names


class Compiled:
    """One step on a device. Given an optimizer, each call trains. It is a context manager that closes it."""

    profile: Profile | None = None  # measured over three steps, if `compile` was given profile=True

    def __init__(self, device: Device, step: Step, manifest: Manifest, folder: Path, own: TorchSettings) -> None:
        self._own = own
        self._device, self._step, self._manifest, self._folder = device, step, manifest, folder
        self._executable: Executable | None = None
        self._lacks_weights = False
        self._release = weakref.finalize(self, _release, device, folder)

    @outside_callers_modes()
    def __call__(self, *arguments: Sample, **tensors: Tensor) -> Any:
        """Takes tensors in the sample's form and, unless it is dynamic, of its shapes. Returns what the module does."""
        given = as_batch(arguments[0] if len(arguments) == 1 else cast(Sample, arguments)) | as_batch(tensors)
        lacking = set(self._device.lacks_dtypes) - {x.dtype for x in self._step.sample.values()}
        source = BatchSource.repeating(widened_batch(given, lacking))
        with self._own.applied():
            *_, outcome = self._live().run(source, self._step.device_iterations)
        names = self._manifest.model.returns
        return outcome.outputs if names is None else nested(names, outcome.outputs)

    @property
    def update(self) -> UpdateSite | None:
        """Where the optimizer's update runs."""
        return self._live().update_site if self._step.training else None

    def state_dict(self) -> Tensors:
        """A copy of the weights, as the module's own `state_dict` names them."""
        assign(self._step.weights(), self._live().live_state().weights)
        return snapshot(self._step.model.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replace all weights. The optimizer's state stays as it is."""
        WeightsFile("the state dict", as_batch(state_dict)).load_into(self._step.model)
        self._lacks_weights = False
        executable = self._live()
        executable.write_state(State(snapshot(self._step.weights()), step=executable.live_state().step))

    def save(self, path: str | Path, *, weights: bool = True) -> None:
        """With `weights`, the file holds the state as it is now, the optimizer's too, and needs no model."""
        features.require_for(self._step, self._device, self._manifest.device.name, ["executables"])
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


@outside_callers_modes()
def compile(  # noqa: A001
    module: nn.Module,
    sample: Sample,
    *,
    device: str | type[Device],
    optimizer: AnyOptimizer | None = None,
    profile: bool = False,
    **device_keys: Any,
) -> Compiled:
    """Compile a copy of `module`. `sample` is its argument, a tuple of its arguments, or a mapping of its keywords.

    With an optimizer it is compiled in training mode, and must return its loss. `device_keys` are those that the
    command line has under `device.`, `exporter`, and `config_dir` for a folder of plug-ins.
    """
    spec = as_optimizer(optimizer)
    if spec and spec.is_scheduled:
        raise InvalidInput("warmup and schedule need the number of a run's steps, which only mode=train and check know")
    with (own := TorchSettings()).applied():
        plugin, found = find_device(device, device_keys, profile=profile)
        step = as_step(module, sample, spec, found)
        step = dataclasses.replace(step, takes_any_shape=found.is_dynamic_for(step.sample))
        names = output_names(returned_by(Reference(step)))
        if isinstance(sample, Mapping) and isinstance(names, dict) and all(key == name for key, name in names.items()):
            step, names = _unwrapped(step), None
        reference = Reference(step)
        traits = reference.traits
        features.require_for(step, found, plugin.name)
        facts, model = model_exec.device_facts(plugin, found), ModelFacts(type(module).__name__, returns=names)
        manifest = model_exec.manifest_of(step, facts, model, Randomness(traits.is_random, traits.stays_random))
        found.open()
        compiled = Compiled(found, step, manifest, Path(tempfile.mkdtemp(prefix="runner-")), own)
        compiled._executable = compile_for(found, step, lambda part: found.compile(part.shared(), compiled._folder))
        require_overlap_kept(reference, compiled._executable)
        if profile:
            folder = compiled._folder / "profile"
            compiled.profile = Profile.measure(compiled._executable, step.sample, profiling.STEPS, folder)
    return compiled


@outside_callers_modes()
def load(path: str | Path, **device_keys: Any) -> Compiled:
    """Load what `Compiled.save` or the command line wrote. `device_keys` may change run-time keys, as `threads`."""
    folder, own = Path(tempfile.mkdtemp(prefix="runner-")), TorchSettings()
    try:
        file = ExecutableFile.unpack(Path(path).expanduser(), folder / "unpacked")
        facts, step = file.manifest.device, file.step()
        unsafe = keys_that_load_code(device_config(facts.name, device_keys.get("config_dir")))
        stored = {**{key: x for key, x in facts.keys.items() if key not in unsafe}, "exporter": facts.exporter}
        for key in sorted(device_keys.keys() & stored.keys() - set(facts.run_time_keys)):
            if device_keys[key] != stored[key]:
                raise InvalidInput(f"{path} was compiled for {key}={stored[key]}, not {device_keys[key]}")
        _, device = find_device(facts.name, {**stored, **device_keys})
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


def _unwrapped(step: Step) -> Step:
    """The module already takes and returns named tensors, so a file of it can run with `model=custom`."""
    return dataclasses.replace(step, module=step.model, root="")


def _release(device: Device, folder: Path) -> None:
    device.close()
    shutil.rmtree(folder, ignore_errors=True)
