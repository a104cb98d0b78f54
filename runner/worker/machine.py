"""What the worker runs on."""

from __future__ import annotations

import contextlib
import importlib
import platform
import re
import resource
import sys
from pathlib import Path

import torch

LIBRARIES = ("runner", "torch", "torchvision", "timm", "numpy", "safetensors", "PIL")


def load_libraries() -> None:
    for name in LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def library_versions() -> dict[str, str]:
    """Of those that the job has loaded so far."""
    loaded = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
    return {"python": platform.python_version(), **loaded}


def hardware(threads: int | None) -> dict[str, object]:
    processor = _read_proc("cpuinfo", "model name") or platform.machine()
    return {"hardware": processor, "platform": platform.platform(), "threads": threads or torch.get_num_threads()}


def peak_rss_mb() -> float:
    """Of the whole worker, the reference included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _read_proc(file: str, field: str) -> str | None:
    path = Path("/proc", file)
    found = re.search(rf"^{field}\s*: (.+)", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else None
