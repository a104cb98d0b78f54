"""Classification: a network from one input tensor to logits, and the classes that its outputs stand for."""

from __future__ import annotations

import functools
import importlib.util
import logging
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data import Dataset
from runner.errors import InvalidInput, listing
from runner.step import Tensors
from runner.tasks.base import Classes, Task

log = logging.getLogger(__name__)

SMALLEST_IMAGENET = 1000
REGRESSION, MULTI_LABEL = "regression", "multi_label_classification"


class Classifier(nn.Module):
    """Gives a classifier the form of a Step's module, with the loss inside `forward`."""

    problem_type: str | None = None

    def __init__(self, network: nn.Module, problem_type: str | None = None) -> None:
        super().__init__()
        self.network, self.problem_type = network, problem_type

    def forward(self, input: Tensor, label: Tensor | None = None) -> Tensors:  # noqa: A002
        return classified(self.network(input), label, self.problem_type)


def classified(returned: Any, label: Tensor | None, problem_type: str | None) -> Tensors:
    """A step's outputs, from what a classifier has returned."""
    logits = returned["logits"] if isinstance(returned, dict) and "logits" in returned else returned
    if isinstance(logits, (tuple, list)):  # auxiliary heads follow the main one
        logits = logits[0]
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InvalidInput(f"a classifier returns logits of shape [batch, classes], but this one returns {found}")
    if label is None:
        return {"logits": logits}
    return {"loss": loss_of(logits, label, problem_type), "logits": logits}


def scores_of(logits: Tensor, problem_type: str | None) -> Tensor:
    """As the pipelines of transformers show them. Those of a regression are no probabilities."""
    if problem_type == REGRESSION:
        return logits
    return logits.sigmoid() if _are_independent(logits, problem_type) else logits.softmax(-1)


def loss_of(logits: Tensor, label: Tensor, problem_type: str | None) -> Tensor:
    """Without a softmax, the target is one for the label's output and zero for the others."""
    if problem_type != REGRESSION and not _are_independent(logits, problem_type):
        return functional.cross_entropy(logits, label)
    target = (label[:, None] == torch.arange(logits.shape[1], device=label.device)).to(logits.dtype)
    loss = functional.mse_loss if problem_type == REGRESSION else functional.binary_cross_entropy_with_logits
    return loss(logits, target)


def _are_independent(logits: Tensor, problem_type: str | None) -> bool:
    return problem_type == MULTI_LABEL or logits.shape[-1] == 1


class Classification(Task):
    root, adds_loss = "network", True

    def wrap(self, network: nn.Module) -> nn.Module:
        return Classifier(network, self.inputs.problem_type)

    def head_classes(self, outputs: Tensors, ids: Sequence[str] | None) -> Classes:
        return classes_of_head(outputs["logits"].shape[1], ids)


def classes_of_head(size: int, ids: Sequence[str] | None = None, *, of_images: bool = True) -> Classes:
    """Decided only by the size of the head: a model's name says little about what its weights were last trained on."""
    imagenet = _imagenet(size) if of_images else None
    if not ids:
        return imagenet or Classes.named(_numbers(size))
    if len(ids) > size:
        raise InvalidInput(f"there are {len(ids)} classes, but the model has only {size} outputs")
    # A head that cannot be resized keeps its spare outputs.
    names = [*ids, *(f"unused {index}" for index in range(len(ids), size))]
    return imagenet if imagenet and list(imagenet.ids) == names else Classes.named(names)


def are_imagenets(names: Sequence[str]) -> bool:
    """Whether these are ImageNet's classes in its order. Libraries spell a few of them differently."""
    imagenet = _imagenet(len(names))
    if not imagenet:
        return False
    return sum(name.startswith(label) for name, label in zip(names, imagenet.labels)) > 0.9 * len(names)


def labels_for_head(dataset: Dataset, classes: Classes) -> list[int] | None:
    """The dataset's labels as the head numbers them, or None if its classes are not the head's."""
    if dataset.labels is None:
        return None
    positions = {name: index for index, name in enumerate(classes.ids)}
    if all(name in positions for name in dataset.classes):
        return [positions[dataset.classes[label]] for label in dataset.labels]
    if dataset.classes_are_numbers and max(map(int, dataset.classes)) < len(classes.ids):
        return [int(dataset.classes[label]) for label in dataset.labels]
    if list(classes.ids) == _numbers(len(dataset.classes)):  # a head without names, trained on folders in sorted order
        return list(dataset.labels)
    unknown = listing(name for name in dataset.classes if name not in positions)
    log.warning(f"No accuracy: the model's {len(positions)} classes ({classes.ids[0]}, ...) do not include {unknown}.")
    return None


@functools.lru_cache(None)
def _imagenet(size: int) -> Classes | None:
    if size < SMALLEST_IMAGENET or not importlib.util.find_spec("timm"):
        return None
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": size})
    if subset is None:
        return None
    info = ImageNetInfo(subset)
    return Classes(info.label_names(), [info.index_to_description(index).partition(",")[0] for index in range(size)])


def _numbers(count: int) -> list[str]:
    return [str(index) for index in range(count)]
