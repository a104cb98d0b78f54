"""`executable=PATH`: what its manifest says replaces the config's defaults, and what the user typed must agree."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import hydra
from hydra.conf import HydraConf
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from pydantic import TypeAdapter

from runner.config.command_line import quoted
from runner.config.declarations import DECLARATIONS, LIBRARIES
from runner.config.schema import SharedModelKeys
from runner.errors import InvalidInput
from runner.executables import archive
from runner.executables.manifest import Manifest, keys_that_load_code, reading_manifest

ALWAYS_FREE = ("seed", "optimizer.lr", "optimizer.warmup", "model.pretrained")


def typed_keys(run: HydraConf) -> set[str]:
    return {override.partition("=")[0].lstrip("+~") for override in run.overrides.task}


def adopt(composed: DictConfig, run: HydraConf) -> tuple[DictConfig, HydraConf]:
    """The job's config and Hydra's, composed again around the executable if there is one."""
    if not composed.get("executable"):
        return composed, run
    path, typed = Path(str(composed.executable)).expanduser(), typed_keys(run)
    manifest = Manifest.of(archive.read_manifest(path), path)
    with reading_manifest(path):
        TypeAdapter(Manifest).validate_json(json.dumps(dataclasses.asdict(manifest)), strict=True)
        groups, settings = _groups(manifest), _settings(manifest)
        free = {*ALWAYS_FREE, *(f"device.{key}" for key in manifest.device.run_time_keys)}
    for group in sorted(typed & groups.keys() - {"data"}):
        if (chosen := run.runtime.choices[group]) != groups[group]:
            raise _conflict(path, group, groups[group], chosen)
    config, run = _compose(run, {group: name for group, name in groups.items() if group not in typed}, path)

    if "model" not in typed:
        own = {key: value for key, value in config.model.items_ex(resolve=False) if f"model.{key}" in typed}
        shared = {key: config.model[key] for key in (*SharedModelKeys.model_fields, LIBRARIES) if key in config.model}
        name = {} if manifest.model.choice else {"name": manifest.model.name}
        config.model = {"_target_": "", **shared, **name, **own}
        run.runtime.choices["model"] = manifest.model.choice or "custom"
    else:
        # Only the user chooses which code is imported. If they chose another option, it must give the same model.
        chosen = run.runtime.choices["model"]
        code = {"model._target_", *["model.factory"] * (chosen != "custom")}
        is_another = chosen != manifest.model.choice
        typed |= {key for key in settings if key in code or (is_another and key.startswith("model."))}
    unsafe = tuple(f"{group}.{name}" for group in ("device", "model") for name in keys_that_load_code(config[group]))
    for key, stored in settings.items():
        if key.startswith(unsafe):
            continue
        if not any(name == key or name.startswith(f"{key}.") for name in typed):
            OmegaConf.update(config, key, _as_text(stored), merge=False, force_add=True)
        elif key not in free and (value := _plain(OmegaConf.select(config, key))) != stored:
            if key == "model._target_":
                raise _conflict(path, "model", manifest.model.choice, run.runtime.choices["model"])
            raise _conflict(path, key, stored, value)
    return config, run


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
    local = ("device._target_", "device.python", "device.activate", "device.env", "model.checkpoint", "model.cache_dir")
    return {key: value for key, value in settings.items() if not (key.startswith(local) or key.endswith(DECLARATIONS))}


def _compose(run: HydraConf, groups: dict[str, str], path: Path) -> tuple[DictConfig, HydraConf]:
    chosen = [f"{group}={quoted(str(name))}" for group, name in groups.items()]
    folders = [override for override in run.overrides.hydra if override.startswith("hydra.searchpath")]
    try:
        config = hydra.compose(run.job.config_name, [*chosen, *run.overrides.task, *folders], return_hydra_config=True)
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


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _as_text(value: Any) -> Any:
    """OmegaConf would take `${...}` for an interpolation."""
    return json.loads(json.dumps(value).replace("${", "\\\\${"))
