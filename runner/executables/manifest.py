"""The manifest of an executable. The supervisor reads it too, so nothing here needs torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ContextManager, Literal, NamedTuple

from runner.errors import InvalidInput, raising
from runner.protocol.job import Target
from runner.protocol.optimizer import Optimizer

FILE = "model.exec"

# A `constant` is a buffer that no state dict holds, so it travels with the program.
Role = Literal["parameter", "frozen", "buffer", "constant"]


@dataclass(frozen=True)
class Spec:
    dtype: str
    shape: list[int]
    role: Role | None = None  # of a model's tensor
    aliases: list[str] = field(default_factory=list)  # the other names of one that is tied


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    keys: dict[str, Any]  # under `device.`
    run_time_keys: list[str]  # those that may differ at load
    exporter: str
    versions: dict[str, str]

    def __post_init__(self) -> None:
        _require_plain_names(self.keys)


@dataclass(frozen=True)
class ModelFacts:
    """All that a job needs to feed the program and read its answers. `runner.compile` sets only the name."""

    name: str
    choice: str | None = None  # of `model=`
    keys: dict[str, Any] = field(default_factory=dict)  # under `model.`
    data: str = "synthetic"  # a choice of `data=` that suits it and needs no path
    batch_size: int | None = None
    input_shape: list[int] | None = None  # None for a model that brings its own batch
    preprocessing: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Any] | None = None
    num_classes: int | None = None  # that the model was built with
    class_ids: list[str] | None = None
    labels: list[str] | None = None
    weights_source: str | None = None
    task: str | None = None  # InputSpec.task
    returns: Any = None  # how the module of `runner.compile` nests its outputs, unless it returns a plain dict
    tokens: dict[str, Any] | None = None
    problem_type: str | None = None  # InputSpec.problem_type

    def __post_init__(self) -> None:
        _require_plain_names(self.keys)
        if self.keys and not self.choice:
            raise ValueError("it has keys of a model, but names none")


class Randomness(NamedTuple):
    is_random: bool  # the model draws random numbers
    stays_random: bool  # even with its randomness switched off


@dataclass(frozen=True)
class Manifest:
    target: Target
    device: DeviceFacts
    model: ModelFacts
    inputs: dict[str, Spec]
    weights: dict[str, Spec]
    has_weights: bool
    optimizer: Optimizer | None
    step: int  # steps taken before it was saved
    seed: int
    root: str
    micro_batches: int
    replicas: int
    device_iterations: int
    is_random: bool
    stays_random: bool

    @classmethod
    def of(cls, stored: dict[str, Any], path: Path) -> Manifest:
        with reading_manifest(path):
            fields = {name: value for name, value in stored.items() if name not in ("format", "sha256")}
            fields.update(device=DeviceFacts(**stored["device"]), model=ModelFacts(**stored["model"]))
            fields["optimizer"] = stored["optimizer"] and Optimizer(**stored["optimizer"])
            for part in ("inputs", "weights"):
                fields[part] = {name: Spec(**spec) for name, spec in stored[part].items()}
            return cls(**fields)


def keys_that_load_code(plugin_config: Mapping[str, Any]) -> list[str]:
    """A manifest's values for these are ignored. The plug-in's YAML file declares them."""
    declared = plugin_config.get("_types_", {})
    return [name for name, kind in declared.items() if not isinstance(kind, str) and kind.get("loads_code")]


def _require_plain_names(keys: dict[str, Any]) -> None:
    """A name with a dot or a bracket could set another key than the one it seems to."""
    for name in keys:
        if not re.fullmatch(r"[\w-]+", name):
            raise ValueError(f"{name!r} is no name of a key")


def reading_manifest(path: Path) -> ContextManager[None]:
    return raising(InvalidInput, f"the manifest of {path} is damaged")
