"""The pickles in files of release 0.1.0 name some of our classes by paths that no longer exist."""

from __future__ import annotations

import importlib
import sys
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Iterator

# The old module, the class, and the module that has it now.
MOVED = (
    ("runner.fp8", "LinearFP8", "runner.workload.fp8"),
    ("runner.job", "Fp8", "runner.protocol.job"),
    ("runner.model", "Classifier", "runner.tasks.classification"),
)


@contextmanager
def old_class_paths() -> Iterator[None]:
    """Within the block, the old paths exist. An SDK or a reproducer's script unpickles, so we cannot pass a map."""
    with ExitStack() as undo:
        for old, name, home in MOVED:
            moved = getattr(importlib.import_module(home), name)
            if old not in sys.modules:
                sys.modules[old] = ModuleType(old)
                undo.callback(sys.modules.pop, old)
            setattr(sys.modules[old], name, moved)
            undo.callback(delattr, sys.modules[old], name)
        yield
