"""Compile a PyTorch model for an accelerator, prove it against eager PyTorch, and record the verdict."""

import importlib
import sys
from importlib.machinery import ModuleSpec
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


# Paths of release 0.1.0 that stored reproducers name in their pickles, or that hold types which plug-ins are given.
_MOVED = {
    "runner.fp8": "runner.workload.fp8",
    "runner.job": "runner.protocol.job",
    "runner.optimizer": "runner.protocol.optimizer",
    "runner.weights": "runner.storage.weights",
}


class _MovedModules:
    """An import hook that answers an old path with the module itself."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_MovedModules())


def __dir__() -> "list[str]":
    return [*globals(), *__all__]


def __getattr__(name: str) -> Any:
    """The API needs torch, which the command line's supervisor never imports."""
    if name not in __all__:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module("runner.api.checking" if name == "check" else "runner.api"), name)
