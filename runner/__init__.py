"""Compile a PyTorch model for an accelerator, prove it against eager PyTorch, and record the verdict."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.host import telemetry

if TYPE_CHECKING:
    from runner.api import Compiled, Optimizer, compile, load  # noqa: A004
    from runner.api.checking import check

__all__ = ["Compiled", "Optimizer", "__version__", "check", "compile", "load"]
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
    return getattr(importlib.import_module("runner.api.checking" if name == "check" else "runner.api"), name)
