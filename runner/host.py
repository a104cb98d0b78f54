"""What the host has."""

import os
from contextlib import suppress
from pathlib import Path


def memory() -> int:
    """The host's bytes, or its container's. Not the free ones, so that a job is treated alike in every run."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
