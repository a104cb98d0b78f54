"""From a composed config to a job, and the way to start its worker."""

import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import hydra
from hydra.conf import HydraConf
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import InvalidInput, describe, suggest
from runner.job import LEGACY_EXPORTER_VARIABLE, DeviceSettings, Job, Plugin, WeightsSource
from runner.supervisor import schema
from runner.supervisor.process import Launch

OmegaConf.register_new_resolver(
    "runner.default_exporter", lambda: "legacy" if os.environ.get(LEGACY_EXPORTER_VARIABLE) == "1" else "fx2onnx"
)


@dataclass(frozen=True)
class Plan:
    job: Job
    launch: Launch
    resolved: dict[str, Any]  # the config, with the option chosen for each group


def make_plan(composed: DictConfig, run: HydraConf) -> Plan:
    resolved = _resolve(composed)
    config, choices = schema.validate(resolved), run.runtime.choices
    device, model = config.device, config.model
    stand_in = _stand_in(device.stand_in) if device.stand_in else None
    config_dirs = [source.path for source in run.runtime.config_sources if source.schema == "file"]
    job = Job(
        device=device.plugin(choices["device"], schema.SharedDeviceKeys),
        settings=DeviceSettings(device.index, device.precision, device.options, config.mode.exporter),
        # Someone who has set up an environment for the device wants the device.
        stand_in=None if device.python or device.activate else stand_in,
        allow_fallback=device.allow_fallback,
        model=model.plugin(choices["model"], schema.SharedModelKeys),
        weights=WeightsSource(model.pretrained, model.checkpoint, model.cache_dir),
        data=config.data.plugin(choices["data"], schema.SharedDataKeys),
        data_workers=config.data.workers,
        mode=config.mode,
        optimizer=config.optimizer,
        batch_size=config.batch_size,
        seed=config.seed,
        folder=run.runtime.output_dir,
        import_paths=[*config_dirs, str(Path.cwd())],
        main_versions={name: metadata.version(name) for name in ("torch", "timm")},
    )
    env = {LEGACY_EXPORTER_VARIABLE: "1" if config.mode.exporter == "legacy" else None, **device.env}
    chosen = {group: choices[group] for group in ("device", "model", "mode", "data", "optimizer")}
    return Plan(job, Launch(device.python, device.activate, env, config.timeout), {"choice": chosen, **resolved})


def _resolve(config: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InvalidInput(f"{error.full_key} needs a value: add {error.full_key}=... to the command") from error
    except OmegaConfBaseException as error:
        raise InvalidInput(f"{error.full_key}: {describe(error)}") from error


def _stand_in(name: str) -> Plugin:
    try:
        device = hydra.compose("config", [f"device='{name}'"]).device
    except MissingConfigException as error:
        raise InvalidInput(
            f"device.stand_in: there is no device {name!r}. {suggest(name, error.options or [])}"
        ) from None
    return schema.DeviceConfig.model_validate(_resolve(device)).plugin(name, schema.SharedDeviceKeys)
