"""Any model of timm, with the preprocessing that its own config names."""

from __future__ import annotations

import timm
from timm.data import resolve_data_config
from torch import nn

from runner.errors import InvalidInput, describe, suggest
from runner.model import InputSpec, Model


class Timm(Model):
    def __init__(self, name: str, num_classes: int | None = None) -> None:
        architecture, _, tag = name.partition(".")
        if not timm.is_model(architecture):
            raise InvalidInput(f"timm has no model {architecture}. {suggest(architecture, timm.list_models())}")
        tagged = timm.list_pretrained(f"{architecture}.*")
        try:
            config = timm.get_pretrained_cfg(name)
        except RuntimeError:
            raise InvalidInput(f"timm has no weights {tag} for {architecture}. {suggest(name, tagged)}") from None
        assert config
        preprocessing = resolve_data_config(pretrained_cfg=config.to_dict())
        self.name = name
        self.inputs = InputSpec(tuple(preprocessing["input_size"]), preprocessing)
        self.num_classes = config.num_classes if num_classes is None else num_classes
        self.pretrained_source = str(config.hf_hub_id or config.url) if config.has_weights else None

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
