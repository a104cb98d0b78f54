"""What a head's outputs stand for, and which of them each class folder means."""

from __future__ import annotations

import importlib.util
import logging
from typing import Sequence

from runner.data import Dataset
from runner.errors import listing
from runner.modes.trial import Classes

log = logging.getLogger(__name__)

SMALLEST_IMAGENET = 1000


def classes_of_head(size: int, ids: Sequence[str] | None = None) -> Classes:
    """By the size of the head alone: a model's name says little about what its weights were last trained on."""
    imagenet = _imagenet(size)
    if ids is not None and not (imagenet and list(imagenet.ids) == list(ids)):
        return Classes.named(ids)
    return imagenet or Classes.named(_numbers(size))


def labels_for_head(dataset: Dataset, classes: Classes) -> list[int] | None:
    """The dataset's labels as the head numbers them, or None if its classes are not the head's."""
    if dataset.labels is None:
        return None
    positions = {name: index for index, name in enumerate(classes.ids)}
    if all(name in positions for name in dataset.classes):
        return [positions[dataset.classes[label]] for label in dataset.labels]
    if list(classes.ids) == _numbers(len(dataset.classes)):  # a head without names, trained on folders in sorted order
        return list(dataset.labels)
    strangers = listing(name for name in dataset.classes if name not in positions)
    log.warning(
        f"No accuracy: the model's {len(positions)} classes ({classes.ids[0]}, ...) do not include {strangers}."
    )
    return None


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
