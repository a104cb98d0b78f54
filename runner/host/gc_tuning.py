"""Python's collector takes a third of the time to import torch and timm, and most of the time to exit after them."""

import atexit
import gc
import sys
from contextlib import contextmanager
from typing import Iterator

_owns_process = False


def own_process() -> None:
    """What is imported from now on is never searched for garbage, and nothing is at exit.

    Unlike `os._exit`, this still runs an SDK's exit handlers and C++ destructors.
    """
    global _owns_process
    _owns_process = True
    atexit.register(gc.freeze)


@contextmanager
def uncollected() -> Iterator[None]:
    """For imports, which make many objects and next to no garbage."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if _owns_process and len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
