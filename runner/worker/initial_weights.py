"""Build the network with the weights that the job names, and never with others."""

from __future__ import annotations

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from runner.errors import InvalidInput
from runner.job import Job
from runner.model import Model
from runner.weights import WeightsFile, read_weights, save_weights


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_network(
    job: Job, model: Model, num_classes: int | None, checkpoint: WeightsFile | None, *, new_head: bool
) -> tuple[nn.Module, str]:
    """The network, and where its weights come from."""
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


def _cache_file(job: Job, num_classes: int | None) -> Path | None:
    if job.weights.cache_dir is None or job.model is None:
        return None
    # The main environment's versions, so that the workers of all vendors share one entry.
    key = [job.model.target, job.model.options, num_classes, job.weights.pretrained, job.seed, job.main_versions]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return Path(job.weights.cache_dir, f"{job.model.name}-{digest[:16]}.safetensors")
