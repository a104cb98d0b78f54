"""What a plug-in's YAML file declares: its keys' types, the libraries whose versions matter, and slow imports.

The declarations are in YAML because the supervisor cannot import a plug-in's class. They are not part of the config.
"""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

import runner
from runner.errors import InvalidInput
from runner.protocol.result import flattened
from runner.storage.files import matching, read_text

TYPES, LIBRARIES, PRELOAD = DECLARATIONS = ("_types_", "_libraries_", "_preload_")


def _absolute(path: str) -> str:
    if not path:
        raise ValueError("the path is empty")
    return str(Path(path).expanduser().absolute())


def _existing(path: str) -> str:
    if not Path(path).exists() and next(matching(path), None) is None:
        raise ValueError(f"{path} does not exist")
    return path


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes text, so put true or false in quotes, as in \"'true'\"")
    return value


AbsolutePath = Annotated[str, AfterValidator(_absolute)]
ExistingPath = Annotated[AbsolutePath, AfterValidator(_existing)]

PYTHON_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, int, float)},
    "str": Annotated[str, BeforeValidator(_no_boolean)],
    "path": ExistingPath,
    "list": Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)],
    "dict": dict[str, Any],
}


class KeyType(BaseModel, extra="forbid"):
    """One entry under `_types_`. A plain word stands for `{type: word}`."""

    type: Literal["bool", "int", "float", "str", "path", "list", "dict"] = "str"
    choices: list[int | str] = []
    nullable: bool = True
    gt: int | float | None = None
    ge: int | float | None = None
    lt: int | float | None = None
    limit: int | None = None  # the largest value
    loads_code: bool = False  # so an executable file must never set it

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, entry: Any) -> Any:
        return {"type": entry} if isinstance(entry, str) else entry

    def annotation(self) -> Any:
        kind: Any = Literal[*self.choices] if self.choices else PYTHON_TYPES[self.type]
        bounded: Any = Annotated[kind, Field(gt=self.gt, ge=self.ge, lt=self.lt)]
        return bounded | None if self.nullable else bounded


def without_declarations(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: without_declarations(value) for key, value in config.items() if key not in DECLARATIONS}


def declared_names(types: Sequence[str], config_dir: str | None) -> set[str]:
    """The keys of these types in any option's file. The command line needs them before Hydra has composed anything."""
    names = set()
    for folder in (*(Path(root, "conf") for root in runner.__path__), *([Path(config_dir)] if config_dir else [])):
        for file in (file for group in ("device", "model", "data") for file in folder.glob(f"{group}/*.yaml")):
            with suppress(InvalidInput, yaml.YAMLError, AttributeError):  # Hydra reports it, if the job uses that file
                names |= {name for name, kind in _declared_types(read_text(file)) if kind in types}
    return names


@functools.cache
def _declared_types(text: str) -> list[tuple[str, Any]]:
    """It is asked for each override, and reading YAML is slow."""
    entries = flattened(yaml.safe_load(text) if TYPES in text else {})
    return [(found[1], value) for key, value in entries if (found := re.search(rf"{TYPES}\.(\w+)(\.type)?$", key))]
