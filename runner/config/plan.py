"""From a composed config to a job, and the way to start its worker."""

import functools
import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.conf import HydraConf
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import schema
from runner.config.command_line import ESCAPE_ADVICE
from runner.config.declarations import PRELOAD, without_declarations
from runner.config.executable_keys import plain_value, typed_keys
from runner.errors import InvalidInput, describe, suggest
from runner.protocol import job as protocol
from runner.protocol.job import ADDED_DEFAULTS, Job, Plugin
from runner.protocol.result import decisive_settings
from runner.storage.secrets import Secrets

OmegaConf.register_new_resolver(
    "runner.default_exporter",
    lambda: "legacy" if os.environ.get(protocol.LEGACY_EXPORTER_VARIABLE) == "1" else "fx2onnx",
)
OmegaConf.register_new_resolver(
    "runner.default_cache", lambda: str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "runner"))
)
OmegaConf.register_new_resolver("runner.job_folder", lambda *, _root_: _job_folder(_root_))


# Left alone, glibc gives freed memory back at a threshold that shifts as it runs, and a step's time shifts with it.
STEADY_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, so that new memory takes 512 times fewer faults
}


@dataclass(frozen=True)
class Launch:
    python: str | None = None
    activate: str | None = None
    env: dict[str, str | None] = field(default_factory=dict)  # None unsets a variable
    timeout: float | None = None
    import_paths: tuple[str, ...] = ()
    warm: bool = False  # it may be forked from a warm parent
    preload: tuple[str, ...] = ()  # further modules for that parent to import

    @property
    def interpreter(self) -> str:
        if self.python:
            return str(Path(self.python).expanduser())
        return "python3" if self.activate else sys.executable

    def environment(self) -> dict[str, str]:
        env = {name: value for name, value in {**STEADY_MALLOC, **os.environ, **self.env}.items() if value is not None}
        if os.sep in self.interpreter:  # as activating its environment would: SDKs start their tools through PATH
            env["PATH"] = os.pathsep.join([str(Path(self.interpreter).absolute().parent), env.get("PATH", os.defpath)])
        return env


@dataclass(frozen=True)
class Plan:
    job: Job
    launch: Launch
    resolved: dict[str, Any]  # the config, with the option chosen for each group
    board: str | None  # names the lock of a device that runs one job at a time
    path_keys: list[str]  # that plug-ins declare


def make_plan(composed: DictConfig, run: HydraConf) -> Plan:
    if run.job.chdir:
        raise InvalidInput("hydra.job.chdir=true would give each job an MLflow store of its own; leave it false")
    config = schema.validate(_without_helpers(_resolve(composed), composed, run))
    choices = run.runtime.choices
    device, model = config.device, config.model
    # No stand-in is used if the user has set up the device's environment, gives an executable, or tests the device.
    wants_device = device.python or device.activate or config.executable or config.mode.name in protocol.DEVICE_MODES
    stand_in = _stand_in(device.stand_in) if device.stand_in else None
    has_model = not config.executable or "model" in typed_keys(run)
    if (model.transform or model.quantize) and not has_model:
        raise InvalidInput("model.transform and model.quantize need the model's code; name it with model=")
    if device.file:
        _require_plain_inference(config)
    job = Job(
        device=device.plugin(choices["device"], schema.SharedDeviceKeys),
        settings=protocol.DeviceSettings(
            index=device.index,
            precision=device.precision,
            options=device.options,
            exporter=config.mode.exporter,
            threads=device.threads,
            compile_only=config.mode.name in ("compile", "check"),
            offline=config.mode.name == "compile",
            profile=config.profile,
            compile_update=device.compile_update,
        ),
        stand_in=None if wants_device else stand_in,
        allow_fallback=device.allow_fallback,
        reference_device=config.reference.device,
        model=model.plugin(choices["model"], schema.SharedModelKeys) if has_model else None,
        weights=protocol.WeightsSource(model.pretrained, model.checkpoint, model.cache_dir, model.checkpoint_key),
        fp8=protocol.Fp8(model.scale_metric, model.scale) if model.fp8 else None,
        quantize=model.quantize,
        graph_file=device.file,
        transform=Plugin("transform", model.transform, model.transform_args) if model.transform else None,
        data=config.data.plugin(choices["data"], schema.SharedDataKeys),
        data_workers=config.data.workers,
        mode=config.mode,
        optimizer=config.optimizer,
        batch_size=config.batch_size,
        seed=config.seed,
        folder=run.runtime.output_dir,
        import_paths=list(import_paths(run)),
        main_versions=_main_versions(),
        executable=config.executable,
        cache_dir=config.cache_dir,
        cache_limit_gb=config.cache_limit_gb,
        locate=config.locate,
        skip_damaged=config.data.on_error == "skip",
        chose_batch_size="batch_size" in typed_keys(run) or config.batch_size != protocol.DEFAULT_BATCH_SIZE,
        env=device.env,
        patience_s=min(protocol.PATIENCE_S, (config.timeout or math.inf) / 4),  # to name a rank before the job's end
        libraries=[name for group in (device, model, config.data) for name in group.declared_libraries],
    )
    from_hydra = {name: os.environ.get(name) for name in run.job.env_set}  # a warm parent would keep the first job's
    env = {**from_hydra, **_exporter_switch(config.mode.exporter), **device.env}
    preload = tuple(model.preload)
    launch = Launch(device.python, device.activate, env, config.timeout, import_paths(run), device.warm, preload)
    board = f"{device.class_path}-{device.index or 0}" if device.exclusive and not job.settings.offline else None
    path_keys = [key for key, kind in config.declared_types().items() if kind.type == "path"]
    return Plan(job, launch, plain_config(composed, choices), board, path_keys)


def _without_helpers(resolved: dict[str, Any], composed: DictConfig, run: HydraConf) -> dict[str, Any]:
    """Drop the user's own top-level keys that are interpolated elsewhere. Any other is refused as a likely typo."""
    text = "".join(OmegaConf.to_yaml(part) for part in (composed, run))
    helpers = set(re.findall(r"\$\{(?:oc\.select:)?\s*\.*(\w+)\s*[.\[,}]", text)) - schema.Config.model_fields.keys()
    return {key: value for key, value in resolved.items() if key not in helpers}


def default_launch(first: DictConfig) -> Launch:
    """A worker in the main environment, set up so that the job `first` can probably share its warm parent."""
    preload = tuple(first.model.get(PRELOAD, ()))
    return Launch(
        env=_exporter_switch(first.mode.exporter), import_paths=import_paths(first.hydra), warm=True, preload=preload
    )


def _exporter_switch(exporter: str) -> dict[str, str | None]:
    return {protocol.LEGACY_EXPORTER_VARIABLE: "1" if exporter == "legacy" else None}


def import_paths(run: HydraConf) -> tuple[str, ...]:
    return (*(source.path for source in run.runtime.config_sources if source.schema == "file"), str(Path.cwd()))


def plain_config(composed: DictConfig, choices: Mapping[str, str]) -> dict[str, Any]:
    """The config, resolved as far as possible, so that an invalid job can be named too."""

    def plain(key: Any) -> Any:
        try:
            return plain_value(composed[key])
        except OmegaConfBaseException:
            return cast(dict[str, Any], OmegaConf.to_container(composed))[key]

    values = {str(key): without_declarations(plain(key)) for key in composed if key != "hydra"}
    return {"choice": {group: choices[group] for group in protocol.GROUPS}, **values}


def _job_folder(root: DictConfig) -> str:
    """Named by the config and not by the job's number, so that a resumed sweep finds it again."""
    config = plain_config(root, root.hydra.runtime.choices)
    chosen = config["choice"]
    name = f"{config['model'].get('name') or chosen['model']}-{chosen['mode']}-{chosen['device']}"
    if config.get("executable"):  # the file determines the model, mode and device
        name = Path(str(config["executable"])).stem
    name = Secrets().scrub(name)  # only a URI's password, since the name must not depend on the environment
    name = re.sub(r"[^-.0-9A-Za-z]", "_", name)[:100].lstrip(".")

    settings = {key: value for key, value in decisive_settings(config).items() if value != ADDED_DEFAULTS.get(key)}
    folder = f"{name}-{_digest(settings)}"
    older = f"{name}-{_digest({'mode.layers': True} | settings)}"  # up to 0.2.0, if the job had typed that default
    sweep = Path(root.hydra.sweep.dir)
    return older if (sweep / older).exists() and not (sweep / folder).exists() else folder


def _digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


@functools.cache
def _main_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("torch", "timm")}


def _resolve(config: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InvalidInput(f"{error.full_key} needs a value: add {error.full_key}=... to the command") from error
    except OmegaConfBaseException as error:
        raise InvalidInput(f"{error.full_key}: {describe(error)}. {ESCAPE_ADVICE}") from error


def _require_plain_inference(config: schema.Config) -> None:
    model, mode = config.model, config.mode
    others = {
        f"mode={mode.name}": mode.name != "infer",
        "model.quantize": model.quantize,
        "model.transform": model.transform,
        "model.fp8": model.fp8,
        "executable": config.executable,
        "mode.save_executable": getattr(mode, "save_executable", False) or getattr(mode, "reload", False),
    }
    if given := [key for key, value in others.items() if value]:
        raise InvalidInput(f"device.file is run as it is, in mode=infer. It does not go with {' or '.join(given)}")


@functools.cache
def _stand_in(name: str) -> Plugin:
    try:
        device = hydra.compose("config", [f"device='{name}'"]).device
    except MissingConfigException as error:
        advice = suggest(name, error.options or [])
        raise InvalidInput(f"device.stand_in: there is no device {name!r}. {advice}") from None
    values = _resolve(device)
    return schema.with_declared_keys("device", values).model_validate(values).plugin(name, schema.SharedDeviceKeys)
