"""Any model of timm, with the preprocessing that its own config names."""

from __future__ import annotations

import statistics
from typing import Any

import timm
import torch
from timm.data import resolve_data_config
from torch import nn

from runner.errors import InvalidInput, describe, raising, suggest
from runner.model import InputSpec, Model


class Timm(Model):
    size_advice = "Choose a smaller one with model.name"

    def __init__(self, name: str, num_classes: int | None = None, args: dict[str, Any] | None = None) -> None:
        config = _config_from_source(name) if ":" in name else _registered_config(name)
        preprocessing = resolve_data_config(pretrained_cfg=config)
        self._args = dict(args or {})
        num_classes = self._args.pop("num_classes", num_classes)
        if self._args.keys() & {"img_size", "in_chans"}:
            preprocessing = _resized(preprocessing, self._args.pop("img_size", None), self._args.get("in_chans"))
            # timm passes the size on to the models that need it. The others would refuse `img_size`.
            self._args["pretrained_cfg_overlay"] = {"input_size": preprocessing["input_size"]}
        self.name = name
        self._stored_classes = config.get("num_classes")
        self.inputs = InputSpec(tuple(preprocessing["input_size"]), preprocessing)
        self.num_classes = config.get("num_classes") if num_classes is None else num_classes
        weights = name if ":" in name else config.get("hf_hub_id") or config.get("url") or config.get("file")
        self.pretrained_source = weights or None

    @staticmethod
    def known_names(task: str | None = None) -> list[str]:
        return [*timm.list_models(), *timm.list_pretrained()]

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        # Given another head, timm lets any weight be missing. Those of its own registry are known to be whole.
        if pretrained and ":" in self.name and num_classes != self._stored_classes:
            with torch.random.fork_rng(devices=[]):
                self.build(self._stored_classes, pretrained)
        try:
            return timm.create_model(self.name, pretrained=pretrained, num_classes=num_classes, **self._args)
        except Exception as error:
            if self._args and not isinstance(error, OSError):
                raise InvalidInput(f"timm cannot build {self.name} with these model.args: {describe(error)}") from error
            if not pretrained:
                raise
            raise InvalidInput(
                f"cannot get the weights {self.pretrained_source} ({describe(error)}). "
                "Name a local file with model.checkpoint, or use random weights with model.pretrained=false"
            ) from error


def _resized(preprocessing: dict[str, Any], size: Any, channels: Any) -> dict[str, Any]:
    usual_channels, *usual_size = preprocessing["input_size"]
    if size is None:
        size = usual_size
    elif not isinstance(size, list):
        size = [size, size]
    shape = (usual_channels if channels is None else channels, *size)
    if len(shape) != 3 or not all(type(length) is int and length > 0 for length in shape):
        raise InvalidInput("model.args.img_size takes one or two positive integers, and model.args.in_chans one")
    if shape[0] == usual_channels:
        return {**preprocessing, "input_size": shape}
    means = {key: (statistics.mean(preprocessing[key]),) * shape[0] for key in ("mean", "std")}
    return {**preprocessing, **means, "input_size": shape}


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
