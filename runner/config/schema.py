"""The config's types. A device, model or dataset may have further keys, which it declares itself."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from runner.config.declarations import TYPES, AbsolutePath, ExistingPath, KeyType
from runner.errors import InvalidInput, suggest
from runner.protocol.job import ADDED_DEFAULTS, Mode, Plugin, ScaleMetric
from runner.protocol.optimizer import Optimizer
from runner.protocol.result import flattened

T = TypeVar("T", bound=BaseModel)

# Beyond these a job would fill the memory or overflow a counter, long after it had started.
LIMITS = {
    **dict.fromkeys(("batch_size", "mode.eval_batch_size", "mode.global_batch_size", "model.num_classes"), 2**24),
    **dict.fromkeys(
        ("mode.steps", "mode.epochs", "mode.compare_steps", "mode.checkpoint_every", "mode.eval_every"), 10**12
    ),
    **dict.fromkeys(("device.threads", "device.index", "data.workers", "mode.replicas"), 2**12),
    "mode.device_iterations": 2**20,
}


# The last part of the names of keys that hold a path or text, Hydra's `dir` among them.
TEXT_NAMES = {
    "file",
    "known_failures",
    "executable",
    "cache_dir",
    "path",
    "checkpoint",
    "resume",
    "python",
    "activate",
    "dir",
}
PLUGIN_GROUPS = ("device", "model", "data")
_KEY_TYPES = pydantic.TypeAdapter(dict[str, KeyType])

EnvironmentValue = Annotated[str, pydantic.BeforeValidator(lambda x: str(x).lower() if isinstance(x, bool) else x)]


def _torch_device(name: Any) -> str:
    """Only its form: whether torch has such a device is for the worker to say."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z_]+(:(0|[1-9][0-9]*))?", name)):
        raise ValueError(f"{name!r} is no torch device, such as cpu, cuda or cuda:1")
    return name


class _PluginConfig(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    class_path: str = Field(alias="_target_")
    declared_types: dict[str, KeyType] = Field({}, alias="_types_")
    declared_libraries: list[str] = Field([], alias="_libraries_")
    preload: list[str] = Field([], alias="_preload_")  # slow imports of libraries, which a warm parent does once

    def plugin(self, name: str, shared: type[BaseModel]) -> Plugin:
        return Plugin(name, self.class_path, self.model_dump(exclude=set(shared.model_fields), exclude_unset=True))


class SharedDeviceKeys(_PluginConfig):
    python: str | None
    activate: str | None
    env: dict[str, EnvironmentValue | None]
    index: NonNegativeInt | None
    threads: PositiveInt | None
    precision: Literal["fp32", "tf32", "bf16", "fp16", "mixed"] | None
    options: dict[str, Any]
    file: ExistingPath | None
    stand_in: str | None
    allow_fallback: bool
    compile_update: bool
    exclusive: bool
    warm: bool


class SharedModelKeys(_PluginConfig):
    pretrained: bool
    checkpoint: ExistingPath | None
    checkpoint_key: str | None
    cache_dir: AbsolutePath | None
    fp8: bool
    scale_metric: ScaleMetric
    scale: Annotated[int, Field(ge=-31, le=31)]
    quantize: str | None
    transform: str | None
    transform_args: dict[str, Any]


class ModelConfig(SharedModelKeys):
    name: str | None = None
    factory: str | None = None
    input_shape: Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    num_classes: PositiveInt | None = None


class SharedDataKeys(_PluginConfig):
    workers: NonNegativeInt
    on_error: Literal["stop", "skip"]


class DataConfig(SharedDataKeys):
    path: ExistingPath | None = None


class ReferenceConfig(BaseModel, extra="forbid"):
    device: Annotated[str, pydantic.BeforeValidator(_torch_device)]


class RunPolicy(BaseModel):
    """How a job is recorded, and what a sweep does with it. These apply to an invalid job too."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    tracking: bool = True
    fail_fast: bool = False
    retry_failed: bool = False
    rerun: Annotated[bool, pydantic.BeforeValidator(lambda value: value or False)] = False
    known_failures: str | None = None
    objective: str | None = None
    tags: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], EnvironmentValue | None] = {}


class Config(RunPolicy):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    device: SharedDeviceKeys
    model: ModelConfig
    data: DataConfig
    mode: Mode
    optimizer: Optimizer
    reference: ReferenceConfig
    batch_size: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    timeout: PositiveFloat | None
    executable: AbsolutePath | None
    cache_dir: AbsolutePath | None
    cache_limit_gb: PositiveFloat
    profile: bool
    locate: bool

    def declared_types(self) -> dict[str, KeyType]:
        """By dotted key."""
        declared = {group: getattr(self, group).declared_types for group in PLUGIN_GROUPS}
        return {f"{group}.{name}": kind for group, types in declared.items() for name, kind in types.items()}

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key, default in ADDED_DEFAULTS.items():
            group, name = key.split(".")
            keys = values.get(group, {})
            if isinstance(keys, dict) and keys.get(name) is None:
                values = values | {group: keys | {name: default}}
        return values


def validate(values: Any) -> Config:
    groups: dict[str, Any] = {group: (with_declared_keys(group, values.get(group)), ...) for group in PLUGIN_GROUPS}
    config = _parsed(pydantic.create_model("Config", __base__=Config, **groups), values)
    _refuse_contradictions(config.mode)
    _require_other_shapes_possible(config)
    if config.model.transform_args and not config.model.transform:
        raise InvalidInput("model.transform_args are for a function; name that with model.transform")
    if config.mode.trains:
        config.optimizer.require_consistent()
        _require_whole_batches(config.mode, config.batch_size, config.optimizer)
    limits = LIMITS | {key: kind.limit for key, kind in config.declared_types().items() if kind.limit}
    given = dict(flattened(values))
    for key, value in flattened(config.model_dump()):
        if isinstance(given.get(key), bool) and not isinstance(value, bool | str):
            raise InvalidInput(f"{key}={str(given[key]).lower()}: it should be a number")
        if key in limits and (value or 0) > limits[key]:
            raise InvalidInput(f"{key}={value}: the limit is {limits[key]:,}")
    return config


def _refuse_contradictions(mode: Mode) -> None:
    if mode.name == "train" and mode.epochs and mode.repeat_batch:
        raise InvalidInput("mode.epochs goes through the data, which mode.repeat_batch=true forbids")
    if mode.reload and not mode.export_weights:
        raise InvalidInput("mode.reload runs the file alone, which mode.export_weights=false makes impossible")
    if problem := mode.problem_with_plan():
        raise InvalidInput(problem)
    if mode.name == "generate" and (mode.save_executable or mode.reload):
        raise InvalidInput("mode=generate has two programs, and an executable holds only one")


def _require_other_shapes_possible(config: Config) -> None:
    if not config.mode.shapes.resizes():
        return
    if config.executable or config.mode.name == "compile":
        raise InvalidInput("an executable holds a program for one shape, so it does not go with mode.shapes")
    if config.mode.name == "generate":
        raise InvalidInput(
            "mode=generate keeps a KV cache of one shape, so it does not go with mode.shapes. "
            "Sweep over batch_size or model.sequence_length"
        )


def _require_whole_batches(mode: Mode, batch_size: int, optimizer: Optimizer) -> None:
    """Steps must divide among device iterations, the batch among replicas, and those among nodes."""
    for key in ("steps", "checkpoint_every", "eval_every"):
        if (getattr(mode, key) or 0) % mode.device_iterations:
            raise InvalidInput(f"mode.{key} is no multiple of mode.device_iterations={mode.device_iterations}")
    if mode.device_iterations > 1 and optimizer.is_scheduled:
        key = "schedule" if optimizer.schedule else "warmup"
        raise InvalidInput(f"optimizer.{key} changes the rate with each step, which mode.device_iterations forbids")
    if mode.global_batch_size and mode.global_batch_size % (batch_size * mode.replicas):
        raise InvalidInput(
            f"mode.global_batch_size={mode.global_batch_size} is no multiple of batch_size={batch_size} "
            f"times mode.replicas={mode.replicas}"
        )
    if mode.replicas % mode.nodes or mode.node_rank >= mode.nodes:
        raise InvalidInput(f"mode.nodes={mode.nodes} must divide mode.replicas, and be above mode.node_rank")
    if (mode.nodes > 1 or mode.rendezvous) and not re.fullmatch(r"[\w.-]+:\d{1,5}", mode.rendezvous or ""):
        raise InvalidInput("mode.rendezvous must be the first node's address, as host:port")


def with_declared_keys(group: str, values: Any) -> Any:
    """The group's class, with a field for each key that the chosen option declares."""
    try:
        declared = _KEY_TYPES.validate_python(values.get(TYPES, {}) if isinstance(values, dict) else {})
    except pydantic.ValidationError as invalid:
        raise InvalidInput(f"{group}.{TYPES}.{_error_message(invalid.errors()[0])}") from invalid
    fields: dict[str, Any] = {name: (kind.annotation(), None) for name, kind in declared.items()}
    shared: Any = Config.model_fields[group].annotation
    return pydantic.create_model(group, __base__=shared, **fields) if fields else shared


def validate_policy(values: Mapping[str, Any]) -> RunPolicy:
    return _parsed(RunPolicy, values)  # which ignores the other keys


def _parsed(kind: type[T], values: Any) -> T:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as invalid:
        raise InvalidInput("; ".join(map(_error_message, invalid.errors()))) from invalid


def _error_message(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if key == "experiment":
        return "an experiment's file must have `# @package _global_` as its first line"
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        groups = {"mode": Mode, "optimizer": Optimizer}
        keys = [f"{group}.{field.name}" for group, kind in groups.items() for field in dataclasses.fields(kind)]
        return f"there is no key {key!r}. {suggest(key, [*Config.model_fields, *keys])}"
    if error["type"] == "value_error":
        return ": ".join(filter(None, [key, str(error["ctx"]["error"])]))
    if error["type"] == "missing":
        return f"{key} is missing"
    return f"{key}={error['input']}: {error['msg'].replace('Input should', 'it should')}"
