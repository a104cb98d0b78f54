"""What the worker runs on."""

from __future__ import annotations

import importlib
import platform
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Sequence

import torch

from runner.protocol.job import WORKER_PACKAGES
from runner.protocol.result import Provenance


def load_libraries(names: Sequence[str]) -> None:
    for name in names:
        with suppress(ImportError):
            importlib.import_module(name)


def library_versions(declared: Sequence[str]) -> dict[str, str]:
    """The versions of the packages that every worker needs, and of the `declared` ones that are loaded so far."""
    loaded = [name for name in ("runner", *WORKER_PACKAGES, *declared) if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in loaded}
    return {"python": platform.python_version(), **versions}


def hardware(threads: int | None) -> Provenance:
    processor = _read_proc("cpuinfo", "model name") or platform.machine()
    return Provenance(hardware=processor, platform=platform.platform(), threads=threads or torch.get_num_threads())


def processor_features() -> str:
    """The instruction sets that code compiled for this host may use."""
    return _read_proc("cpuinfo", "flags") or _read_proc("cpuinfo", "Features") or platform.processor()


def lacks_vnni() -> bool:
    """Whether this is an x86 CPU whose fast products of bytes add up in 16 bits."""
    features = processor_features()
    return "sse2" in features and "vnni" not in features


def peak_rss_mb() -> float:
    """The peak memory of the whole worker, including the reference."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _read_proc(file: str, field: str) -> str | None:
    path = Path("/proc", file)
    found = re.search(rf"^{field}\s*: (.+)", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else None
