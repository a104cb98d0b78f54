"""The benchmark's models, on small inputs so that its jobs are short."""

from typing import Any

import timm
from timm.models import EfficientNet, ResNet, VisionTransformer
from timm.models._efficientnet_builder import decode_arch_def
from timm.models.resnet import BasicBlock
from torch import nn

SIDE, SMALL_SIDE, CLASSES = 64, 32, 100
SEEDS = 3  # of each model in one run: the correct device gets all, and a kind of fault one for each repetition


def resnet18() -> nn.Module:
    return _created("resnet18")


def mobilenet() -> nn.Module:
    return _created("mobilenetv2_050")


def vit() -> nn.Module:
    return _created("vit_tiny_patch16_224", img_size=SIDE, depth=4, proj_drop_rate=0.1)


def small_resnet() -> nn.Module:
    # The plain stem always has 64 channels.
    options: dict[str, Any] = {"block": BasicBlock, "stem_type": "deep", "stem_width": 8, "output_stride": 8}
    return ResNet(layers=(1, 1, 1, 1), num_classes=CLASSES, channels=(16, 16, 24, 32), **options)


def small_mobilenet() -> nn.Module:
    stages = [["ds_r1_k3_s1_c16"], ["ir_r2_k3_s2_e2_c24"], ["ir_r1_k3_s2_e2_c32"]]
    options: dict[str, Any] = {"stem_size": 16, "num_features": 64, "act_layer": nn.ReLU6, "drop_rate": 0.2}
    return EfficientNet(decode_arch_def(stages), num_classes=CLASSES, **options)


def small_vit() -> nn.Module:
    return VisionTransformer(SMALL_SIDE, patch_size=8, num_classes=CLASSES, embed_dim=32, depth=3, num_heads=2)


def _created(name: str, **options: Any) -> nn.Module:
    return timm.create_model(name, num_classes=CLASSES, drop_rate=0.2, **options)


def _custom(factory: str, side: int = SIDE) -> tuple[str, ...]:
    return "model=custom", f"model.factory={__name__}.{factory}", f"model.input_shape=[3,{side},{side}]"


# The overrides of each, and its optimizer. These all have dropout.
MODELS = {
    "resnet18": (_custom("resnet18"), "sgd"),
    "mobilenetv2_050": (_custom("mobilenet"), "sgd"),
    "vit_tiny": (_custom("vit"), "adamw"),
    "bert_tiny": (("model=bert_tiny", "model.sequence_length=32", "model.mask_tokens=4"), "adamw"),
}
# The MobileNet and the BERT have dropout, so the checks compare a second program. In the others, the job's own.
SMALL_MODELS = {
    "small_resnet": (_custom("small_resnet", SMALL_SIDE), "sgd"),
    "small_mobilenet": (_custom("small_mobilenet", SMALL_SIDE), "sgd"),
    "small_vit": (_custom("small_vit", SMALL_SIDE), "adamw"),
    "small_bert": (("model=bert_tiny", "model.hidden=16", "model.sequence_length=16", "model.mask_tokens=2"), "adamw"),
}
