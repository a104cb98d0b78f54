"""What a job takes from an executable's file in place of the model's code and weights."""

from __future__ import annotations

import tempfile
from pathlib import Path

from torch import nn

from runner.checkpoint import is_checkpoint, read_checkpoint
from runner.errors import InvalidInput
from runner.executables import archive
from runner.executables.manifest import blaming_manifest
from runner.executables.shipping import Shipped
from runner.files import SCRATCH
from runner.model import InputSpec, Model, TextSpec
from runner.weights import WeightsFile, read_weights


class ShippedModel(Model):
    """Its module holds the tensors, and cannot be called."""

    def __init__(self, shipped: Shipped) -> None:
        self._shipped, facts = shipped, shipped.manifest.model
        self.num_classes = facts.num_classes
        with blaming_manifest(shipped.path):
            if facts.input_shape is None:
                self.inputs = InputSpec(batch={key: x.clone() for key, x in shipped.sample.items()})
            else:
                text = TextSpec(**facts.text) if facts.text else None
                self.inputs = InputSpec(tuple(facts.input_shape), facts.preprocessing, text=text)

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        return self._shipped.model()


def weights_of(shipped: Shipped) -> WeightsFile:
    if not shipped.manifest.has_weights:
        raise InvalidInput(f"{shipped.path} holds a program without weights; name them with model= or model.checkpoint")
    return WeightsFile(shipped.path, shipped.state.weights, shipped.manifest.model.class_ids)


def read_any_weights(path: Path, key: str | None, scratch: Path) -> WeightsFile:
    """Of a file of weights, a training run's checkpoint or its folder, or an executable."""
    if key and (path.is_dir() or archive.is_executable(path)):
        raise InvalidInput(f"{path} holds one set of weights; leave model.checkpoint_key out")
    if path.is_dir() or (is_checkpoint(path) and not key):
        return WeightsFile(path, read_checkpoint(path, "model.checkpoint").state.weights)
    if not archive.is_executable(path):
        return read_weights(path, key)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=scratch) as folder:
        return weights_of(Shipped.unpack(path, Path(folder)))
