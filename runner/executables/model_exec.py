"""From a live executable to one file, and back."""

from __future__ import annotations

import dataclasses
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from runner import __version__
from runner.devices.base import Device, Executable
from runner.errors import InvalidInput, JobError, describe, raising
from runner.executables import archive, skeleton
from runner.executables.manifest import DeviceFacts, Manifest, ModelFacts, Randomness, reading_manifest
from runner.protocol.job import Plugin
from runner.protocol.optimizer import Schedule
from runner.step import State, Step, Tensors, for_saving, signature, snapshot
from runner.storage.checkpoint import flat_tensors, state_from
from runner.storage.files import scratch_folder
from runner.storage.old_pickles import old_class_paths
from runner.storage.secrets import SECRETS
from runner.storage.weights import WeightsFile, describe_mismatch

PROGRAM, STATE, SAMPLE = "program", "state.safetensors", "sample.safetensors"
STEP_FIELDS = ("optimizer", "seed", "root", "micro_batches", "replicas", "device_iterations")  # a manifest has them too


def device_facts(plugin: Plugin, device: Device) -> DeviceFacts:
    settings = device.settings
    keys = {"precision": settings.precision, "options": settings.options, **plugin.options}
    versions = {"runner": __version__, "torch": str(torch.__version__), **device.versions()}
    return DeviceFacts(plugin.name, keys, list(device.run_time_keys), settings.exporter, versions)


def manifest_of(step: Step, device: DeviceFacts, model: ModelFacts, randomness: Randomness) -> Manifest:
    SECRETS.learn_from_process()
    SECRETS.learn({"device": device.keys, "model": model.keys})
    sources = SECRETS.masked({"name": model.name, "weights_source": model.weights_source, "tokens": model.tokens})
    return Manifest(
        target="train" if step.training else "infer",
        device=dataclasses.replace(device, keys=SECRETS.public(device.keys, "device")),
        model=dataclasses.replace(model, keys=SECRETS.public(model.keys, "model"), **sources),
        inputs=skeleton.specs_of(step.sample),
        weights=skeleton.weight_specs(step),
        has_weights=False,
        step=0,
        **{name: getattr(step, name) for name in STEP_FIELDS},
        **randomness._asdict(),
    )


def save(path: Path, executable: Executable, step: Step, manifest: Manifest, *, weights: bool) -> None:
    """With `weights`, the file includes the executable's current state."""
    constants = {name: x for name, x in step.weights().items() if manifest.weights[name].role == "constant"}
    state = for_saving(executable.read_state(), step) if weights else State(snapshot(constants))
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as folder:
        (folder / PROGRAM).mkdir()
        executable.save(folder / PROGRAM, alone=weights)
        safetensors.torch.save_file(flat_tensors(state), str(folder / STATE))
        if weights and manifest.model.input_shape is None:  # no dataset could make such a batch
            safetensors.torch.save_file(snapshot(step.sample), str(folder / SAMPLE))
        stored = dataclasses.asdict(dataclasses.replace(manifest, has_weights=weights, step=state.step))
        for key in ("schedule", "factory", "args") if manifest.optimizer else ():
            if stored["optimizer"][key] is None:  # so that release 0.2.0 can read it
                del stored["optimizer"][key]
        archive.pack(path, stored, folder)


@dataclass(frozen=True)
class ExecutableFile:
    """An executable's file, unpacked and checked."""

    path: Path
    folder: Path
    manifest: Manifest
    state: State  # without `has_weights`, only the constants
    sample: Tensors  # zeros, unless the file has the batch

    @classmethod
    def unpack(cls, path: Path, folder: Path) -> ExecutableFile:
        manifest = Manifest.of(archive.unpack(path, folder), path)
        with raising(InvalidInput, f"{path} is damaged", OSError, safetensors.SafetensorError):
            state = state_from(safetensors.torch.load_file(str(folder / STATE)), manifest.step)
            stored = safetensors.torch.load_file(str(folder / SAMPLE)) if (folder / SAMPLE).exists() else {}
        with reading_manifest(path):
            sample, weights = skeleton.zeros(manifest.inputs), skeleton.zeros(manifest.weights)
            listed = weights if manifest.has_weights else {name: weights[name] for name in state.weights}
            if faults := describe_mismatch(dict(state.weights), listed, "the manifest"):
                raise ValueError(faults)
            if stored and (faults := describe_mismatch(stored, sample, "it")):
                raise ValueError(faults)
        return cls(path, folder, manifest, state, {key: stored.get(key, blank) for key, blank in sample.items()})

    def model(self) -> nn.Module:
        """A module with the model's tensors, but without its code."""
        with reading_manifest(self.path):
            return skeleton.module_from_specs(self.manifest.weights, dict(self.state.weights))

    def step(self, sample: Tensors | None = None, model: nn.Module | None = None) -> Step:
        manifest = self.manifest
        module = skeleton.under(manifest.root, model or self.model())
        schedule = Schedule(manifest.optimizer.lr if manifest.optimizer else 0.0)
        shared = {name: getattr(manifest, name) for name in STEP_FIELDS}
        return Step(module, sample or self.sample, schedule=schedule, has_code=False, **shared)

    def require_fit(self, step: Step) -> None:
        if (inputs := signature(step.sample)) != signature(self.sample):
            raise InvalidInput(f"{self.path} was compiled for {signature(self.sample)}, but this job has {inputs}")
        if faults := describe_mismatch(step.weights(), skeleton.zeros(self.manifest.weights), "the executable"):
            raise InvalidInput(f"{self.path} was compiled for another model. This one's tensors are {faults}")

    def load(self, device: Device, step: Step, folder: Path) -> Executable:
        """With the step's weights. Its optimizer is fresh."""
        then = self.manifest.device.versions
        try:
            with old_class_paths() if then.get("runner") == "0.1.0" else nullcontext():  # PopTorch keeps a pickle
                return device.load(step, self.folder / PROGRAM, folder)
        except JobError:
            raise
        except Exception as error:
            now = device.versions()
            changed = [f"{name} {then.get(name)}, not {now[name]}" for name in now if then.get(name) != now[name]]
            cause = f". It was compiled with {' and '.join(changed)}" if changed else ""
            raise InvalidInput(f"{self.path} does not load: {describe(error)}{cause}") from error

    def weights(self) -> WeightsFile:
        if not self.manifest.has_weights:
            raise InvalidInput(
                f"{self.path} holds a program without weights; name them with model= or model.checkpoint"
            )
        return WeightsFile(self.path, dict(self.state.weights), self.manifest.model.class_ids)

    @property
    def optimizer_state(self) -> State:
        """With the step number. Writing it to a loaded executable continues the saved training run."""
        return State({}, self.state.slots, self.state.step)
