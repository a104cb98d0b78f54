"""A step's patches of libraries are in force while a device compiles or runs it, and at no other time."""

from __future__ import annotations

from typing import Any, Iterator

from runner.devices.base import Executable, Outcome
from runner.host.patches import Patches


def keeping_patches(executable: Executable, patches: Patches) -> Executable:
    """Changes the executable in place, so that it keeps its class. A device may trace the step again at any call."""
    if not patches:
        return executable
    plain_run = executable.run

    def run(*arguments: Any, **keywords: Any) -> Iterator[Outcome]:
        with patches.applied():
            outcomes = iter(plain_run(*arguments, **keywords))
        while True:
            with patches.applied():
                outcome = next(outcomes, None)
            if outcome is None:
                return
            yield outcome

    applied = patches.applied()
    vars(executable).update(run=run, save=applied(executable.save), profile=applied(executable.profile))
    return executable
