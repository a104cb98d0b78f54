"""The config of a transformers model, and the task that follows from it."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from runner.errors import InvalidInput, listing, raising, suggest
from runner.host.imports import import_transformers

# If a config names no class of its own, the first that fits is taken.
AUTO_CLASSES = {
    "speech": "AutoModelForSpeechSeq2Seq",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked_lm": "AutoModelForMaskedLM",
    "causal_lm": "AutoModelForCausalLM",
    "image_classification": "AutoModelForImageClassification",
    "text_classification": "AutoModelForSequenceClassification",
}


def model_types(task: str | None = None) -> list[str]:
    """Those that have a class for the task, or for any."""
    autos = [auto for name, auto in AUTO_CLASSES.items() if task in (None, name)]
    return sorted({name for auto in autos for name in _classes_by_type(auto)})


def read_config(name: str, source: str | None, args: dict[str, Any], trusted: bool) -> Any:
    """Without a `source`, `name` is a model type."""
    library = import_transformers()
    stored = _stored_config(source, trusted) if source else {}
    with raising(InvalidInput, f"transformers refuses the config of {name}"):
        if source:
            usual = library.AutoConfig.from_pretrained(source, trust_remote_code=trusted)
            stored.update(model_type=usual.model_type, name_or_path=source)
        else:
            usual = library.AutoConfig.for_model(name)
        for key in args:
            if not hasattr(usual, key):
                raise InvalidInput(f"the config of {name} has no {key!r}. {suggest(key, usual.to_dict())}")
        # Built anew, so that the values which follow from these do too.
        return type(usual).from_dict(_merged(stored, args, usual)) if args else usual


def chosen_task(name: str, config: Any, task: str | None, trusted: bool) -> str:
    remote = getattr(config, "auto_map", {}) if trusted else {}
    possible = [each for each, auto in AUTO_CLASSES.items() if auto in remote or _class_names(config, auto)]
    if not possible or (task and task not in possible):
        has = f"It has {listing(possible, 6)}" if possible else f"The tasks are {listing(AUTO_CLASSES, 6)}"
        raise InvalidInput(f"transformers has no class of {name} for {task or 'any of our tasks'}. {has}")
    return task or next((each for each in possible if was_saved_for(config, each)), possible[0])


def was_saved_for(config: Any, task: str) -> bool:
    """By the end of the class's name, since AutoConfig may choose a related model type, as Ministral for Mistral."""
    auto = AUTO_CLASSES[task]
    names = [*_class_names(config, auto), getattr(config, "auto_map", {}).get(auto, "").rpartition(".")[2]]
    saved = {each.rpartition("For")[2] for each in config.architectures or ()}
    return any(each.rpartition("For")[2] in saved for each in names)


def generation_config(config: Any, source: str | None) -> Any:
    """As `from_pretrained` would give it to the model."""
    kind = import_transformers().GenerationConfig
    with raising(InvalidInput, f"cannot read the generation config of {source or config.model_type}"):
        if not source:
            return kind.from_model_config(config)
        if has_file(source, "generation_config.json"):
            return kind.from_pretrained(source)
        return kind.from_pretrained(source, config_file_name="config.json", _from_model_config=True)


def without_cache(config: Any) -> Any:
    """A copy whose model builds no KV cache unless it is given one."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        if getattr(part, "use_cache", False):
            part.use_cache = False
    return config


def has_file(source: str, *names: str) -> bool:
    """Whether a folder or a repository of the hub has one of these."""
    for name in names:
        with suppress(OSError, ValueError):
            if import_transformers().utils.cached_file(source, name):
                return True
    return False


def _stored_config(source: str, trusted: bool) -> dict[str, Any]:
    library = import_transformers()
    advice = f"It is no model type of transformers {library.__version__} either. {suggest(source, model_types())}"
    with raising(InvalidInput, f"cannot read the config of {source}", advice="" if "/" in source else advice):
        stored = dict(library.PretrainedConfig.get_config_dict(source)[0])
    model_type = stored.get("model_type")
    if model_type in library.CONFIG_MAPPING or (trusted and "auto_map" in stored):
        return stored
    if "auto_map" in stored:
        raise InvalidInput(f"{source} brings its own code. Read it, and then set model.trust_remote_code=true")
    if not model_type:
        raise InvalidInput(f"{source} has no config.json with a model_type")
    needed = stored.get("transformers_version", "a later one")
    raise InvalidInput(f"transformers {library.__version__} has no model type {model_type}. {source} is for {needed}")


def _classes_by_type(auto: str) -> dict[str, Any]:
    """The names of the classes. Reading them imports no model."""
    return dict(getattr(import_transformers(), auto)._model_mapping._model_mapping)


def _class_names(config: Any, auto: str) -> list[str]:
    names = _classes_by_type(auto).get(config.model_type, ())
    return [names] if isinstance(names, str) else list(names)


def _merged(stored: dict[str, Any], args: dict[str, Any], usual: Any) -> dict[str, Any]:
    """A key within a nested config, such as `text_config`, leaves the other keys of that config as they are."""
    merged = dict(stored)
    whole = usual.to_dict()
    for key, value in args.items():
        key = usual.attribute_map.get(key, key)
        merged[key] = {**whole[key], **value} if isinstance(value, dict) and isinstance(whole.get(key), dict) else value
    return merged
