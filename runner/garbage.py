"""Python's collector takes a third of the time to import torch and timm, and most of the time to exit after them."""

import atexit
import gc
from contextlib import contextmanager
from typing import Iterator


@contextmanager
def uncollected() -> Iterator[None]:
    """For imports, which make many objects and next to no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def leave_at_exit() -> None:
    """Unlike `os._exit`, this still runs an SDK's exit handlers and C++ destructors."""
    atexit.register(gc.freeze)
