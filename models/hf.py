"""Any model of transformers: by hub id, by folder, or by model type with random weights."""

from __future__ import annotations

import copy
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.errors import InvalidInput, listing, raising, suggest
from runner.host.imports import import_transformers
from runner.model import InputSpec, Model, TokenSpec
from runner.storage.files import SCRATCH

from .hf_images import image_inputs
from .hf_shrinking import shrunken

log = logging.getLogger(__name__)

# If a config names no class of its own, the first that fits is taken.
AUTO_CLASSES = {
    "speech": "AutoModelForSpeechSeq2Seq",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked_lm": "AutoModelForMaskedLM",
    "causal_lm": "AutoModelForCausalLM",
    "image_classification": "AutoModelForImageClassification",
    "text_classification": "AutoModelForSequenceClassification",
}
SEQUENCE_LENGTH = 32
IMAGENET_SIZE = 1000
# In `model.args`, these are for the function that builds the model, and not for its config.
LOADING_KEYS = ("attn_implementation", "experts_implementation", "dtype")
STATIC_EXPERTS = "batched_mm"  # the plain loop over experts has shapes that depend on the routing


class Transformers(Model):
    def __init__(
        self,
        name: str,
        task: str | None = None,
        shrink: bool | None = None,
        sequence_length: int | None = None,
        num_classes: int | None = None,
        trust_remote_code: bool | None = None,
        args: dict[str, Any] | None = None,
    ) -> None:
        self._library, self._trusted, args = import_transformers(), bool(trust_remote_code), dict(args or {})
        self._loading = {key: args.pop(key) for key in LOADING_KEYS if key in args}
        if not self._trusted and any("/" in str(value) for value in self._loading.values()):
            raise InvalidInput("model.args names a kernel from the hub, which needs model.trust_remote_code=true")
        folder = Path(name).expanduser()
        source = str(folder) if folder.is_dir() else None if name in self._library.CONFIG_MAPPING else name
        config = self._read_config(name, source, args)
        task = self._checked_task(name, config, task)
        self._auto = getattr(self._library, AUTO_CLASSES[task])
        if task == "causal_lm" and hasattr(config, "is_decoder"):
            config.is_decoder = True  # BERT and its like can be either
        if shrink:
            with raising(InvalidInput, f"cannot shrink {name}", advice="Set its sizes with model.args"):
                config, source = shrunken(config, self._from_config, keep=args), None
        self._config, self._source, self.pretrained_source = config, source, source or "random"
        if task.endswith("classification"):
            self.num_classes = num_classes or config.num_labels
            self.class_names = _class_names(config) if self.num_classes == config.num_labels else None
        elif num_classes:
            raise InvalidInput(f"model.num_classes is for classifiers, and the task of {name} is {task}")
        if task == "image_classification":
            self.inputs = image_inputs(config, source, self._trusted)
        else:
            self.inputs = InputSpec(task=task, tokens=self._tokens(name, sequence_length or SEQUENCE_LENGTH))

    @staticmethod
    def known_names(task: str | None = None) -> list[str]:
        """The model types that have a class for the task, or for any."""
        autos = [auto for name, auto in AUTO_CLASSES.items() if task in (None, name)]
        return sorted({name for auto in autos for name in _classes_by_type(auto)})

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        config, tokens = copy.deepcopy(self._config), self.inputs.tokens
        if new_head := num_classes is not None and num_classes != config.num_labels:
            config.num_labels = num_classes
        for part in (config, config.get_text_config() if hasattr(config, "get_text_config") else config):
            if getattr(part, "use_cache", False):
                part.use_cache = False
        if num_classes and tokens and getattr(config, "pad_token_id", 0) is None:  # it finds the last token by this
            config.pad_token_id = tokens.pad_id
        if pretrained and self._source:
            network = self._from_pretrained(config, new_head)
        else:
            with raising(InvalidInput, f"transformers cannot build {config.model_type} from its config"):
                network = self._from_config(config)
        if "experts_implementation" not in self._loading and hasattr(network, "set_experts_implementation"):
            network.set_experts_implementation(STATIC_EXPERTS)
        return network

    def export(self, network: nn.Module, folder: Path) -> None:
        """The folder `transformers`, which `from_pretrained` and `model.name` read."""
        model: Any = network
        model.config.update({key: True for key in ("use_cache",) if getattr(self._config, key, False)})
        if names := self.class_names:
            model.config.update({"id2label": dict(enumerate(names)), "label2id": {x: n for n, x in enumerate(names)}})
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as scratch:
            model.save_pretrained(scratch)
            if self._source:
                reader = self._library.AutoProcessor
                reader.from_pretrained(self._source, trust_remote_code=self._trusted).save_pretrained(scratch)
            (folder / "transformers").mkdir(exist_ok=True)
            for file in Path(scratch).iterdir():
                file.replace(folder / "transformers" / file.name)

    def _read_config(self, name: str, source: str | None, args: dict[str, Any]) -> Any:
        library = self._library
        advice = (
            f"It is no model type of transformers {library.__version__} either. {suggest(name, self.known_names())}"
        )
        if source is None:
            stored, kind = {}, library.CONFIG_MAPPING[name]
        else:
            with raising(InvalidInput, f"cannot read the config of {name}", advice=advice * ("/" not in name)):
                stored = library.PretrainedConfig.get_config_dict(source)[0]
            kind = self._config_class(name, source, stored)
        with raising(InvalidInput, f"transformers refuses the config of {name}"):
            usual = kind.from_dict(copy.deepcopy(stored))
            for key in args:
                if not hasattr(usual, key):
                    raise InvalidInput(f"the config of {name} has no {key!r}. {suggest(key, usual.to_dict())}")
            # Built anew, so that the values which follow from these do too.
            return kind.from_dict(_merged(stored, args, usual)) if args else usual

    def _config_class(self, name: str, source: str, stored: dict[str, Any]) -> Any:
        library, model_type = self._library, stored.get("model_type")
        if "AutoConfig" in stored.get("auto_map", {}) and self._trusted:
            with raising(InvalidInput, f"cannot load the code of {name}"):
                stored["name_or_path"] = source
                return type(library.AutoConfig.from_pretrained(source, trust_remote_code=True))
        if model_type in library.CONFIG_MAPPING:
            return library.CONFIG_MAPPING[model_type]
        if "auto_map" in stored:
            raise InvalidInput(f"{name} brings its own code. Read it, and then set model.trust_remote_code=true")
        if not model_type:
            raise InvalidInput(f"{name} has no config.json with a model_type")
        needed = stored.get("transformers_version", "a later one")
        raise InvalidInput(f"transformers {library.__version__} has no model type {model_type}. {name} is for {needed}")

    def _checked_task(self, name: str, config: Any, task: str | None) -> str:
        remote = getattr(config, "auto_map", {}) if self._trusted else {}
        classes = {
            each: remote.get(auto) or _classes_by_type(auto).get(config.model_type)
            for each, auto in AUTO_CLASSES.items()
        }
        possible = [each for each, found in classes.items() if found]
        if not possible or (task and task not in possible):
            has = f"It has {listing(possible, 6)}" if possible else f"The tasks are {listing(AUTO_CLASSES, 6)}"
            raise InvalidInput(f"transformers has no class of {name} for {task or 'any of our tasks'}. {has}")
        own = (each for each in possible for named in config.architectures or () if named in (classes[each] or ()))
        return task or next(own, possible[0])

    def _tokens(self, name: str, length: int) -> TokenSpec:
        config = self._config
        text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
        size = getattr(text, "vocab_size", None)
        if not size:
            raise InvalidInput(f"the config of {name} has no vocab_size. Set model.args.vocab_size")

        def valid_ids(key: str) -> list[int]:
            ids: Any = next((found for part in (config, text) if (found := getattr(part, key, None)) is not None), [])
            return [each for each in ([ids] if isinstance(ids, int) else ids) if 0 <= each < size]

        pad, start = ([*valid_ids("pad_token_id"), *valid_ids("eos_token_id"), 0], valid_ids("decoder_start_token_id"))
        source = self._source
        if source and Path(source).is_dir() and not any(Path(source).glob("*[tv]o[kc]*")):
            log.warning(f"{source} has no tokenizer, so each byte of a text is taken as a token.")
            source = None
        start_id = next(iter(start), None)
        return TokenSpec(config.model_type, length, size, source, pad[0], start_id, trust_remote_code=self._trusted)

    def _keywords(self) -> dict[str, Any]:
        keywords = {"dtype": "float32", **self._loading, "trust_remote_code": self._trusted}
        if not isinstance(dtype := getattr(torch, str(keywords.pop("dtype")), None), torch.dtype):
            raise InvalidInput("model.args.dtype must be float32, bfloat16 or float16")
        renamed = int(re.split(r"\D", self._library.__version__)[0]) >= 5
        return {**keywords, "dtype" if renamed else "torch_dtype": dtype}

    def _from_config(self, config: Any) -> Any:
        return self._auto.from_config(config, **self._keywords())

    def _from_pretrained(self, config: Any, new_head: bool) -> Any:
        stored = str(getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)).rpartition(".")[2]
        if stored in ("bfloat16", "float16") and "dtype" not in self._loading:
            log.warning(f"The weights are stored in {stored}, and are cast to float32. model.args.dtype keeps them.")
        advice = "Use random weights with model.pretrained=false"
        with raising(InvalidInput, f"cannot load the weights of {self._source}", advice=advice):
            network, found = self._auto.from_pretrained(
                self._source,
                config=config,
                ignore_mismatched_sizes=new_head,
                output_loading_info=True,
                **self._keywords(),
            )
        if found["missing_keys"]:
            log.warning(f"{self._source} lacks these weights, which are random: {listing(found['missing_keys'], 3)}")
        return network


def _classes_by_type(auto: str) -> dict[str, Any]:
    """The names of the classes. Reading them imports no model."""
    return dict(getattr(import_transformers(), auto)._model_mapping._model_mapping)


def _class_names(config: Any) -> list[str] | None:
    """ImageNet's classes are known by their number, and with the ids that its folders have."""
    names = [str(config.id2label[number]) for number in range(config.num_labels)]
    return None if len(names) == IMAGENET_SIZE or names[0] == "LABEL_0" else names


def _merged(stored: dict[str, Any], args: dict[str, Any], usual: Any) -> dict[str, Any]:
    """A key within a nested config, such as `text_config`, leaves the other keys of that config as they are."""
    merged, whole = dict(stored), usual.to_dict()
    for key, value in args.items():
        key = usual.attribute_map.get(key, key)
        merged[key] = {**whole[key], **value} if isinstance(value, dict) and isinstance(whole.get(key), dict) else value
    return merged
