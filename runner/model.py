"""The plug-in type of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from runner.step import Tensors
from runner.storage.weights import WeightsFile


@dataclass(frozen=True)
class TextSpec:
    """The input of a model that takes Google's pretraining examples. In inference it returns `sentence_logits`, and
    `logits` with a row for each mask slot."""

    sequence_length: int
    mask_tokens: int
    vocabulary_size: int
    vocabulary_source: str  # a repository on Hugging Face's hub


@dataclass(frozen=True)
class TokenSpec:
    """The input of a transformers model that reads or writes text."""

    model_type: str
    sequence_length: int
    vocabulary_size: int
    source: str | None = None  # the hub id or folder of its tokenizer. Without one, each byte of a text is a token
    pad_id: int | None = None
    start_id: int | None = None  # the first token of a decoder
    new_tokens: int = 0  # to generate
    trust_remote_code: bool = False
    starts_with_last: bool = False  # given a target, the decoder starts with its last token, in place of `start_id`


@dataclass(frozen=True)
class InputSpec:
    """All that a dataset knows of the model."""

    shape: tuple[int, ...] = ()  # of one input of a classifier
    preprocessing: dict[str, Any] = field(default_factory=dict)  # timm's keywords, or an image processor's config
    batch: Tensors | None = None  # of a model that is no classifier, in place of the above
    text: TextSpec | None = None  # likewise
    task: str | None = None  # a name in runner/tasks; by default it follows from the fields above
    tokens: TokenSpec | None = None  # needs `task`
    image_processor: Any = None  # of transformers. Without it, one is built from `preprocessing`
    problem_type: str | None = None  # of a classifier: `regression` or `multi_label_classification`, as in transformers

    @property
    def task_name(self) -> str:
        if self.task:
            return self.task
        if self.text:
            return "bert_pretraining"
        return "classification" if self.batch is None else "generic"

    @property
    def of_classifier(self) -> bool:
        return self.task_name == "classification"


class Model(ABC):
    """Built from the keys of its YAML file. The runner deals with checkpoints and the cache of initial weights."""

    inputs: InputSpec
    num_classes: int | None = None  # of the head as it comes
    class_names: list[str] | None = None  # of that head, if known. Training on other classes replaces them
    pretrained_source: str | None = None  # where pretrained weights come from, if there are any
    initial_source: str = "random"  # and where the weights come from otherwise
    recomputes = False  # it repeats parts of the forward pass in the backward pass
    # How to make it smaller. If this is set, `build` is first called on the meta device, to see whether it fits.
    size_advice: str | None = None

    @abstractmethod
    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        """A classifier from a batch of inputs to logits or, for other inputs, a module as a Step takes it."""

    def adapt(self, weights: WeightsFile) -> WeightsFile:
        """Rename or drop the tensors of a file that another library wrote."""
        return weights

    def export(self, network: nn.Module, folder: Path) -> None:  # noqa: B027
        """Write trained weights into the output folder in the form that another library loads."""
