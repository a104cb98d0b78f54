"""LoRA through peft. Its layers go into the network itself, which so stays a model of transformers."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

from runner.errors import DeviceUnavailable, InvalidInput, listing, raising, suggest

from .hf_config import has_file

ADAPTER_CONFIG = "adapter_config.json"
PREFIX = "base_model.model."  # of the names in an adapter's file
TASK_TYPES = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "text_classification": "SEQ_CLS"}
# These keys need peft's own forward pass around the network's, or import a module that the config names.
OTHER_METHODS = ("alora_invocation_tokens", "megatron_config")
HEAD = "classifier"  # peft finds the head of a text classifier by itself, but not that of an image classifier


class Lora:
    def __init__(self, source: str | None, keys: dict[str, Any]) -> None:
        """`source` is the folder or hub id of a saved adapter. `keys` are those of peft's LoraConfig."""
        advice = "Install it: pip install peft"
        with raising(DeviceUnavailable, f"LoRA needs peft, which {sys.executable} cannot import", advice=advice):
            self._peft = peft = importlib.import_module("peft")
        with raising(InvalidInput, f"cannot read the {ADAPTER_CONFIG} of {source}"):
            config = peft.PeftConfig.from_pretrained(source) if source else peft.LoraConfig()
        if config.peft_type != "LORA" or any(keys.get(key) or getattr(config, key) for key in OTHER_METHODS):
            raise InvalidInput("the adapter is no plain LoRA. Merge it with peft's merge_and_unload first")
        known = [field.name for field in dataclasses.fields(config)]
        for key in keys:
            if key not in known:
                raise InvalidInput(f"model.lora: peft's LoraConfig has no {key!r}. {suggest(key, known)}")
        with raising(InvalidInput, "peft refuses model.lora"):
            self._config = dataclasses.replace(config, inference_mode=False, **keys)
        self.source = source
        self.task = next((task for task, name in TASK_TYPES.items() if name == self._config.task_type), None)

    def base(self) -> str:
        """As transformers chooses it: a model in the adapter's own folder, or else the one that its config names."""
        assert self.source
        if Path(self.source, "config.json").exists():
            return self.source
        if not self._config.base_model_name_or_path:
            raise InvalidInput(f"the {ADAPTER_CONFIG} of {self.source} has no base_model_name_or_path")
        return str(self._config.base_model_name_or_path)

    def add_to(self, network: Any, task: str, *, pretrained: bool, resized_head: bool) -> set[str]:
        """Freezes all but the adapter and a classifier's head. Returns the tensors that a saved adapter replaces."""
        shapes = {name: x.shape for name, x in network.state_dict().items()}
        wrapper = self._wrapped(network, task, copy.deepcopy(self._config))
        if not (pretrained and self.source):
            return set()
        advice = "If its head has another size, set model.num_classes"
        with raising(InvalidInput, f"cannot load the adapter in {self.source}", advice=advice):
            found = wrapper.load_adapter(
                self.source, "default", is_trainable=True, torch_device="cpu", ignore_mismatched_sizes=resized_head
            )
        faults = {"missing": found.missing_keys, "not in the model": found.unexpected_keys}
        if described := "; ".join(f"{fault}: {listing(names, 3)}" for fault, names in faults.items() if names):
            raise InvalidInput(f"the adapter in {self.source} does not fit its base model. Tensors {described}")
        stored = {name.replace(PREFIX, ""): x for name, x in self._peft.load_peft_weights(self.source, "cpu").items()}
        return {name for name, x in stored.items() if shapes.get(name) == x.shape}

    def empty(self, network: Any, task: str) -> Any:
        """peft's wrapper of a network that is to receive trained tensors."""
        # Methods such as PiSSA start by changing the base weights, which must not happen again at load.
        return self._wrapped(network, task, dataclasses.replace(copy.deepcopy(self._config), init_lora_weights=True))

    def _wrapped(self, network: Any, task: str, config: Any) -> Any:
        config.task_type = TASK_TYPES.get(task)
        if task == "image_classification" and not self.source and not config.modules_to_save:
            config.modules_to_save = [HEAD]
        with raising(InvalidInput, "peft cannot add LoRA to this model", advice="Set model.lora.target_modules"):
            return self._peft.get_peft_model(network, config)


def save_and_unload(wrapper: Any, folder: str, *, base_folder: Path) -> None:
    """Saves the adapter, and takes it out of the network."""
    wrapper.active_peft_config.base_model_name_or_path = str(base_folder.absolute())
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    wrapper.unload()


def find_lora(source: str | None, keys: dict[str, Any] | None) -> Lora | None:
    """The adapter that is saved in `source`, or a new one if `keys` ask for it."""
    if source and has_file(source, ADAPTER_CONFIG):
        return Lora(source, keys or {})
    return Lora(None, keys) if keys else None
