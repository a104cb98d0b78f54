"""The benchmark's models, with dropout, and on small inputs so that it ends in about an hour."""

from typing import Any

import timm
from torch import nn

SIDE, CLASSES = 64, 100


def resnet18() -> nn.Module:
    return _created("resnet18")


def mobilenet() -> nn.Module:
    return _created("mobilenetv2_050")


def vit() -> nn.Module:
    return _created("vit_tiny_patch16_224", img_size=SIDE, depth=4, proj_drop_rate=0.1)


def _created(name: str, **options: Any) -> nn.Module:
    return timm.create_model(name, num_classes=CLASSES, drop_rate=0.2, **options)


def _custom(factory: str) -> tuple[str, ...]:
    return "model=custom", f"model.factory={__name__}.{factory}", f"model.input_shape=[3,{SIDE},{SIDE}]"


# The overrides of each, and its optimizer.
MODELS = {
    "resnet18": (_custom("resnet18"), "sgd"),
    "mobilenetv2_050": (_custom("mobilenet"), "sgd"),
    "vit_tiny": (_custom("vit"), "adamw"),
    "bert_tiny": (("model=bert_tiny", "model.sequence_length=32", "model.mask_tokens=4"), "adamw"),
}
