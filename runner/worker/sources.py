"""Which files hold a job's code, so that a resumed sweep can tell whether it has changed."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any

from runner.host.imports import is_installed
from runner.protocol.events import Reporter, SourceLoaded
from runner.protocol.job import Job


class SourceWatch:
    """Reports each file before it runs, so that one which crashes the worker is known too.

    Installed libraries are known by their versions instead, unless the config names code in them.
    """

    def __init__(self, job: Job, report: Reporter) -> None:
        named = [job.device.target, job.data.target]
        if job.model:
            named += [job.model.target, job.model.options.get("factory", "")]
        self._named_packages = {dotted.replace(":", ".").partition(".")[0] for dotted in named}
        self._report, self._plan = report, (job.mode.parallel or "").replace(":", ".").rpartition(".")[0]

    def start(self) -> None:
        for name, module in list(sys.modules.items()):
            self._note(name, getattr(module, "__dict__", {}).get("__file__"))
        sys.meta_path.insert(0, self)
        with suppress(ImportError, ValueError):  # only the ranks import the plan, and they say if it is missing
            importlib.util.find_spec(self._plan)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                self._note(name, spec.origin if spec.has_location else None)
                return spec
        return None

    def _note(self, module: str, file: str | None) -> None:
        if not isinstance(file, str):
            return
        if not is_installed(file) or module.partition(".")[0] in self._named_packages:
            self._report.send(SourceLoaded(file))
