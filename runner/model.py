"""The plug-in type of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from runner.errors import InvalidInput
from runner.step import Tensors


@dataclass(frozen=True)
class InputSpec:
    """All that a dataset knows of the model."""

    shape: tuple[int, ...] = ()  # of one input of a classifier
    preprocessing: dict[str, Any] = field(default_factory=dict)  # of images, as timm's `create_transform` takes it
    batch: Tensors | None = None  # of a model that is no classifier, in place of the above


class Model(ABC):
    """Built from the keys of its YAML file. The runner deals with checkpoints and the cache of initial weights."""

    inputs: InputSpec
    num_classes: int | None = None  # of the head as it comes
    pretrained_source: str | None = None  # where pretrained weights come from, if there are any
    initial_source: str = "random"  # and where the weights come from otherwise

    @abstractmethod
    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        """A classifier from a batch of inputs to logits or, given `inputs.batch`, a module as a Step takes it."""


class Classifier(nn.Module):
    """Gives a classifier the form of a Step's module, with the loss inside `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input: Tensor, label: Tensor | None = None) -> Tensors:  # noqa: A002
        logits = self.network(input)
        if isinstance(logits, (tuple, list)):  # auxiliary heads follow the main one
            logits = logits[0]
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InvalidInput(f"a classifier returns logits of shape [batch, classes], but this one returns {found}")
        if label is None:
            return {"logits": logits}
        return {"loss": functional.cross_entropy(logits, label), "logits": logits}
