"""Compile a PyTorch model for an accelerator, prove it against eager PyTorch, and record the verdict."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.host import telemetry

if TYPE_CHECKING:
    from runner.api import Compiled, Optimizer, compile, load  # noqa: A004
    from runner.api.checking import check
    from runner.definitions import register_export

__all__ = ["Compiled", "Optimizer", "__version__", "check", "compile", "load", "register_export"]
__version__ = "0.2.0"

telemetry.turn_off()  # here, before any module of ours imports a library

# A checkout keeps conf/, models/ and datasets/ beside this package; a wheel has them inside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __dir__() -> "list[str]":
    return [*globals(), *__all__]


def __getattr__(name: str) -> Any:
    """The API needs torch, which the command line's supervisor never imports."""
    if name not in __all__:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    homes = {"check": "runner.api.checking", "register_export": "runner.definitions"}
    return getattr(importlib.import_module(homes.get(name, "runner.api")), name)
