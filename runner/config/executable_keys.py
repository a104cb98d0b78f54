"""`executable=PATH`: what its manifest says replaces the config's defaults, and what the user typed must agree."""

import copy
import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.conf import HydraConf
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from pydantic import TypeAdapter

from runner.config.command_line import quoted, without_interpolation
from runner.config.declarations import DECLARATIONS, LIBRARIES
from runner.config.schema import SharedModelKeys
from runner.errors import InvalidInput
from runner.executables import archive
from runner.executables.manifest import Manifest, keys_that_load_code, reading_manifest
from runner.protocol.result import flattened
from runner.storage.secrets import SECRETS

ALWAYS_FREE = ("seed", "optimizer.lr", "optimizer.warmup", "optimizer.schedule", "model.pretrained")


def typed_overrides(run: HydraConf) -> list[str]:
    """As they were typed. Reading them from Hydra's config one by one would resolve their interpolations."""
    return cast(list[str], OmegaConf.to_container(run.overrides.task))


def typed_keys(run: HydraConf) -> set[str]:
    return {override.partition("=")[0].lstrip("+~") for override in typed_overrides(run)}


def adopt(composed: DictConfig, run: HydraConf) -> tuple[DictConfig, HydraConf]:
    """The job's config and Hydra's, composed again around the executable if there is one."""
    if not composed.get("executable"):
        return composed, run
    path = Path(str(composed.executable)).expanduser()
    typed = typed_keys(run)
    manifest = Manifest.of(archive.read_manifest(path), path)
    with reading_manifest(path):
        TypeAdapter(Manifest).validate_json(json.dumps(dataclasses.asdict(manifest)), strict=True)
        groups, settings = _groups(manifest), _settings(manifest)
        free = {*ALWAYS_FREE, *(f"device.{key}" for key in manifest.device.run_time_keys)}
    for group in sorted(typed & groups.keys() - {"data"}):
        if (chosen := run.runtime.choices[group]) != groups[group]:
            raise _conflict(path, group, groups[group], chosen)
    config, run = _compose(run, {group: name for group, name in groups.items() if group not in typed}, path)

    own_choice: set[str] = set()  # keys that the file never sets. The job's values must agree with it
    if "model" not in typed:
        own = {key: value for key, value in config.model.items_ex(resolve=False) if f"model.{key}" in typed}
        shared = {key: config.model[key] for key in (*SharedModelKeys.model_fields, LIBRARIES) if key in config.model}
        name = {} if manifest.model.choice else {"name": manifest.model.name}
        config.model = {"_target_": "", **shared, **name, **own}
        run.runtime.choices["model"] = manifest.model.choice or "custom"
    else:
        _require_named_factory(config.model, manifest.model.keys, path)
        own_choice = {"model._target_", "model.factory"}
        if "factory" in config.model:
            own_choice.add("model.args")
        if run.runtime.choices["model"] != manifest.model.choice:  # another option must give the same model
            own_choice = {key for key in settings if key.startswith("model.")}
    unsafe = tuple(f"{group}.{name}" for group in ("device", "model") for name in keys_that_load_code(config[group]))
    for key, stored in settings.items():
        if key.startswith(unsafe):
            continue
        if key not in own_choice and not any(name == key or name.startswith(f"{key}.") for name in typed):
            OmegaConf.update(config, key, _literal(stored), merge=False, force_add=True)
        elif key not in free:
            value = plain_value(OmegaConf.select(config, key))
            if key not in own_choice and isinstance(stored, dict) and isinstance(value, dict):
                value = stored | value  # such as a token, which the file lacks, beside the file's other arguments
                OmegaConf.update(config, key, _literal(value), merge=False)
            if key == "model._target_" and value != stored:
                raise _conflict(path, "model", manifest.model.choice, run.runtime.choices["model"])
            _require_agreement(path, key, stored, value)
    return config, run


def _require_agreement(path: Path, key: str, stored: Any, value: Any) -> None:
    """Secrets do not count, because a file is written without them."""
    if isinstance(stored, dict) and isinstance(value or {}, dict):
        stored, value = SECRETS.public(stored, key), SECRETS.public(value or {}, key)
    if value != stored:
        raise _conflict(path, key, stored, value)


def _require_named_factory(model: DictConfig, stored: dict[str, Any], path: Path) -> None:
    if OmegaConf.is_missing(model, "factory") and "factory" in stored:
        call = SECRETS.public({name: stored[name] for name in ("factory", "args") if name in stored}, "model")
        keys = shlex.join(f"{key}={value}" for key, value in flattened(call, "model."))
        raise InvalidInput(f"a file never chooses the function that is called. If you trust {path}, add {keys}")


def _groups(manifest: Manifest) -> dict[str, str]:
    groups = {"device": manifest.device.name, "mode": manifest.target, "data": manifest.model.data}
    return groups | ({"optimizer": manifest.optimizer.name} if manifest.optimizer else {})


def _settings(manifest: Manifest) -> dict[str, Any]:
    """By config key."""
    batch_size = manifest.model.batch_size
    settings: dict[str, Any] = {"seed": manifest.seed, "mode.exporter": manifest.device.exporter}
    settings |= {f"device.{key}": value for key, value in manifest.device.keys.items()}
    settings |= {f"model.{key}": value for key, value in manifest.model.keys.items()}
    if batch_size:
        settings["batch_size"] = batch_size
    if manifest.optimizer:
        settings |= {f"optimizer.{key}": value for key, value in dataclasses.asdict(manifest.optimizer).items()}
        settings |= {"mode.replicas": manifest.replicas, "mode.device_iterations": manifest.device_iterations}
        accumulates = batch_size and manifest.micro_batches > manifest.replicas
        settings["mode.global_batch_size"] = manifest.micro_batches * (batch_size or 0) if accumulates else None
    # A file never chooses what is run or read on this machine.
    of_device = ("device._target_", "device.python", "device.activate", "device.env", "device.file")
    local: tuple[str, ...] = (*of_device, "model.checkpoint", "model.cache_dir", "model.transform", "model.quantize")
    local += ("optimizer.factory", "optimizer.args")
    return {key: value for key, value in settings.items() if not (key.startswith(local) or key.endswith(DECLARATIONS))}


def _compose(run: HydraConf, groups: dict[str, str], path: Path) -> tuple[DictConfig, HydraConf]:
    chosen = [f"{group}={quoted(str(name))}" for group, name in groups.items()]
    folders = [override for override in run.overrides.hydra if override.startswith("hydra.searchpath")]
    overrides = [*chosen, *typed_overrides(run), *folders]
    try:
        config = hydra.compose(run.job.config_name, overrides, return_hydra_config=True)
    except MissingConfigException as error:
        raise InvalidInput(f"{path} needs {error.missing_cfg_file}, which is not here; add its --config-dir") from None
    run = copy.deepcopy(run)
    OmegaConf.set_readonly(run, False)  # type: ignore[arg-type]
    OmegaConf.set_readonly(run.runtime, False)  # type: ignore[arg-type]
    run.runtime.choices = config.hydra.runtime.choices
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    return config, run


def _conflict(path: Path, key: str, stored: object, typed: object) -> InvalidInput:
    return InvalidInput(f"{path} was compiled for {key}={stored}, but this job names {key}={typed}")


def plain_value(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _literal(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_literal(each) for each in value]
    return without_interpolation(value) if isinstance(value, str) else value
