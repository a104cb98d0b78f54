"""From the dotted names in a config to Python objects."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import sysconfig
from types import ModuleType
from typing import Any, Callable, TypeVar, cast

from runner.errors import DeviceAbsent, DeviceUnavailable, InvalidInput, JobError, raising, suggest
from runner.host import gc_tuning
from runner.protocol.job import Plugin

T = TypeVar("T")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


def is_installed(file: str) -> bool:
    """Whether a module's file belongs to an installed library, and not to the user."""
    return file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file


def is_standard(module: str) -> bool:
    """Whether a loaded module is one of Python's own."""
    file = source_file(module) or ""
    is_library = "/site-packages/" in file or "/dist-packages/" in file
    return module in sys.builtin_module_names or (file.startswith(_STANDARD_LIBRARY) and not is_library)


def source_file(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def import_module(name: str, missing_package: type[JobError] = InvalidInput, wanted: str | None = None) -> ModuleType:
    """`missing_package` is raised if the module imports what is not installed. Messages name `wanted`, if given."""
    try:
        with gc_tuning.uncollected():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            places = "the working directory, a --config-dir or the installed packages"
            raise InvalidInput(f"cannot find {wanted or name}: there is no module {error.name} in {places}") from error
        lacking = f"the package {error.name}, which {sys.executable} lacks"
        raise missing_package(f"{wanted or name} needs {lacking}") from error


def resolve(dotted: str, missing_package: type[JobError] = InvalidInput) -> Any:
    """The object named `module.attribute`."""
    module_name, _, attribute = dotted.replace(":", ".").rpartition(".")
    if not module_name or module_name.startswith("."):
        raise InvalidInput(f"{dotted!r} is not of the form module.name")
    module = import_module(module_name, missing_package, dotted)
    if not hasattr(module, attribute):
        public = [name for name in dir(module) if not name.startswith("_")]
        raise InvalidInput(f"{module_name} has no {attribute}. {suggest(attribute, public)}")
    return getattr(module, attribute)


def instantiate(
    plugin: Plugin, kind: Callable[..., T], *arguments: object, missing_package: type[JobError] = InvalidInput
) -> T:
    target = resolve(plugin.target, missing_package)
    if not (isinstance(target, type) and issubclass(target, cast(type, kind))):
        raise InvalidInput(f"{plugin.target} is not a subclass of {kind.__module__}.{kind.__name__}")
    try:
        inspect.signature(target).bind(*arguments, **plugin.options)
    except TypeError as error:
        raise InvalidInput(f"the config of {plugin.name} does not fit {plugin.target}: {error}") from error
    return cast(T, target(*arguments, **plugin.options))


def import_sdk(name: str, set_up: str) -> Any:
    """A vendor's package. `set_up` says how to install it."""
    # The outer package comes first, since looking for `a.b` raises an error if there is no `a`.
    if not all(map(importlib.util.find_spec, (name.partition(".")[0], name))):
        raise DeviceAbsent(f"{sys.executable} has no {name}; {set_up}")
    with raising(DeviceUnavailable, f"{name} does not import", advice=f"It needs the versions that it pins; {set_up}"):
        return importlib.import_module(name)


def import_transformers() -> Any:
    advice = "Install it: pip install transformers"
    with raising(
        DeviceUnavailable, f"{sys.executable} cannot import transformers", advice=advice
    ), gc_tuning.uncollected():
        return importlib.import_module("transformers")
