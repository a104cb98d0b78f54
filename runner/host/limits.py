"""The memory and the cores that this process may use, under a container's or a scheduler's control groups."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Iterator

PROC = Path("/proc/self")


def total_bytes() -> int:
    """Free memory varies, and would make runs differ."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limits += _numbers_in(group / "memory.max") + _numbers_in(group / "memory.limit_in_bytes")
    return min(limits)


def cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        version_1 = _numbers_in(group / "cpu.cfs_quota_us") + _numbers_in(group / "cpu.cfs_period_us")
        numbers = _numbers_in(group / "cpu.max") or version_1
        if len(numbers) == 2:
            quota, period = numbers
            limits.append(math.ceil(quota / period))
    return min(limits)


def _numbers_in(file: Path) -> list[int]:
    """A group without a limit has `max` or -1 there, which is left out."""
    with suppress(OSError):
        return [int(word) for word in file.read_text().split() if word.isdigit()]
    return []


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those around it, since Slurm sets the limit further out."""
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (PROC / "cgroup").read_text().splitlines()]
        for line in (PROC / "mountinfo").read_text(errors="replace").splitlines():
            _, _, _, root, mount, *_, kind, _, options = line.split(" ")
            for _, controllers, path in groups:
                is_version_1 = kind == "cgroup" and controller in set(options.split(",")) & set(controllers.split(","))
                if is_version_1 or (kind == "cgroup2" and not controllers):
                    inner = Path(os.path.relpath(path, root))  # a container mounts only its own part
                    yield from (Path(mount, each) for each in (inner, *inner.parents) if ".." not in each.parts)
