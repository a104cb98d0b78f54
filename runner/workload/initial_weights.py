"""Build the network with the weights that the job names, and never with others."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import torch
from torch import nn

from runner.errors import InvalidInput
from runner.executables import archive
from runner.executables.model_exec import ExecutableFile
from runner.host.limits import total_bytes
from runner.host.seeding import seed_everything
from runner.model import Model
from runner.protocol.job import Job
from runner.storage.checkpoint import is_checkpoint, read_checkpoint
from runner.storage.files import scratch_folder
from runner.storage.weights import WeightsFile, read_weights, save_weights


def read_named_weights(job: Job, model: Model) -> WeightsFile | None:
    """The weights of `model.checkpoint`, if it is set."""
    if job.weights.checkpoint:
        return model.adapt(_read_any(Path(job.weights.checkpoint), job.weights.checkpoint_key, Path(job.folder)))
    if job.weights.checkpoint_key:
        raise InvalidInput("model.checkpoint_key chooses within a file; name that with model.checkpoint")
    return None


def _read_any(path: Path, key: str | None, scratch: Path) -> WeightsFile:
    """Read the weights in a weights file, a training run's checkpoint or its folder, or an executable."""
    if key and (path.is_dir() or archive.is_executable(path)):
        raise InvalidInput(f"{path} holds one set of weights; leave model.checkpoint_key out")
    if path.is_dir() or (is_checkpoint(path) and not key):
        return WeightsFile(path, dict(read_checkpoint(path, "model.checkpoint").state.weights))
    if not archive.is_executable(path):
        return read_weights(path, key)
    with scratch_folder(scratch) as folder:
        return ExecutableFile.unpack(path, folder).weights()


def build_network(
    job: Job, model: Model, num_classes: int | None, checkpoint: WeightsFile | None, *, new_head: bool
) -> tuple[nn.Module, str]:
    """The network, and where its weights come from."""
    _require_memory(model, num_classes, training=job.mode.trains)
    seed_everything(job.seed)
    if checkpoint:
        network = model.build(num_classes, pretrained=False)
        advice = "If its head has another size, set model.num_classes."
        checkpoint.load_into(network, new_head=num_classes if new_head else None, advice=advice)
        return network, str(checkpoint.path)

    cached = _cache_file(job, num_classes)
    if cached and cached.exists():
        network, stored = model.build(num_classes, pretrained=False), read_weights(cached)
        stored.load_into(network, advice="If the model has changed, delete this file.")
        return network, stored.source or str(cached)

    source = model.pretrained_source if job.weights.pretrained else model.initial_source
    if source is None:
        raise InvalidInput("this model has no pretrained weights; set model.pretrained=false or model.checkpoint")
    network = model.build(num_classes, pretrained=job.weights.pretrained)
    if cached:
        save_weights(cached, network, source=source)
    return network, source


def _require_memory(model: Model, num_classes: int | None, *, training: bool) -> None:
    """Refuses only what cannot fit: every job holds the weights twice, and in training their gradients too."""
    if not model.size_advice:
        return
    try:
        with torch.device("meta"):
            parameters = list(model.build(num_classes, pretrained=False).parameters())
    except Exception:  # some models compute with values as they are built. Any other error comes again
        return
    weights = sum(x.numel() * x.element_size() for x in parameters)
    gradients = sum(x.numel() * x.element_size() for x in parameters if training and x.requires_grad)
    if (needed := 2 * (weights + gradients)) > (total := total_bytes()):
        raise InvalidInput(
            f"the model's weights take {weights / 1e9:.3g} GB, so the job needs at least {needed / 1e9:.3g} GB, "
            f"but this machine has {total / 1e9:.3g} GB of memory. {model.size_advice}"
        )


def _cache_file(job: Job, num_classes: int | None) -> Path | None:
    if job.weights.cache_dir is None or job.model is None:
        return None
    # The main environment's versions, so that the workers of all vendors share one entry.
    key: list[object]
    key = [job.model.target, job.model.options, num_classes, job.weights.pretrained, job.seed, job.main_versions]
    name = str(job.model.options.get("name") or "")
    if name and (folder := Path(name.split("local-dir:")[-1]).expanduser()).is_dir():  # it may be written anew
        files = sorted(file for file in folder.iterdir() if file.is_file())
        key.append([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return Path(job.weights.cache_dir, f"{job.model.name}-{digest[:16]}.safetensors")
