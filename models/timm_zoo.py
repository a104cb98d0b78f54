"""Any model of timm, with the preprocessing that its own config names."""

from __future__ import annotations

from typing import Any

import timm
import torch
from timm.data import resolve_data_config
from torch import nn

from runner.errors import InvalidInput, describe, raising, suggest
from runner.model import InputSpec, Model


class Timm(Model):
    def __init__(self, name: str, num_classes: int | None = None) -> None:
        config = _config_from_source(name) if ":" in name else _registered_config(name)
        preprocessing = resolve_data_config(pretrained_cfg=config)
        self.name = name
        self.inputs = InputSpec(tuple(preprocessing["input_size"]), preprocessing)
        self.num_classes = config.get("num_classes") if num_classes is None else num_classes
        weights = name if ":" in name else config.get("hf_hub_id") or config.get("url") or config.get("file")
        self.pretrained_source = weights or None

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        try:
            return timm.create_model(self.name, pretrained=pretrained, num_classes=num_classes)
        except Exception as error:
            if not pretrained:
                raise
            raise InvalidInput(
                f"cannot get the weights {self.pretrained_source} ({describe(error)}). "
                "Name a local file with model.checkpoint, or use random weights with model.pretrained=false"
            ) from error


def _registered_config(name: str) -> dict[str, Any]:
    architecture, _, tag = name.partition(".")
    if current := timm.models.get_deprecated_models().get(architecture):
        architecture, _, own_tag = current.partition(".")
        tag = tag or own_tag
    if not timm.is_model(architecture):
        raise InvalidInput(f"timm has no model {architecture}. {suggest(architecture, timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(f"{architecture}.{tag}".rstrip("."))
    except RuntimeError:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise InvalidInput(f"timm has no weights {tag} for {architecture}. {suggest(name, tagged)}") from None
    return (config or timm.models.PretrainedCfg()).to_dict()


def _config_from_source(name: str) -> dict[str, Any]:
    """`hf-hub:` or `local-dir:`. timm reads the config as it builds the model, which takes no memory on `meta`."""
    with raising(InvalidInput, f"timm cannot read {name}"), torch.device("meta"):
        model: Any = timm.create_model(name)
    return {**model.pretrained_cfg, "num_classes": model.num_classes}
