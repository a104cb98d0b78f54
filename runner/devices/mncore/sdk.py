"""Finding PFN's MLSDK, and telling its generations apart."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import DeviceAbsent, DeviceUnavailable, describe, raising

ROOT = Path("/opt/pfn/pfcomp")
DEVICE_NODES = Path("/dev")
# Two unrelated packages on PyPI also import as `mlsdk`.
REQUIRED_NAMES = ("Context", "MNDevice", "storage", "set_tensor_name_in_module")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sdk:
    api: Any
    version: str

    @property
    def early(self) -> bool:
        """Whether the SDK is older than 0.4. PFN's own examples use the same test."""
        return "codegen_base_dir" in inspect.signature(self.api.Context.compile).parameters

    def rate_can_change(self, *, legacy: bool) -> bool:
        if legacy:  # the rate became an input of the program in 0.6, or in 0.5, of which no example is known
            return not self.early and not re.match(r"v?0\.[0-5]\b", self.version)
        return hasattr(self.api, "MNCoreLRScheduler")


def find() -> Sdk:
    activate = f"set device.activate={ROOT}/codegen/build/codegen_pythonpath.sh"
    if importlib.util.find_spec("mlsdk"):
        with contextlib.suppress(Exception):
            importlib.import_module("mncore")  # SDKs before 0.7 want this first
        advice = "It needs the Python and torch of its own image"
        with raising(DeviceUnavailable, "MLSDK is present but does not import", advice=advice):
            api = importlib.import_module("mlsdk")
        if all(hasattr(api, name) for name in REQUIRED_NAMES):
            return Sdk(api, _read("VERSION") or _read("image_date.txt") or "unknown")
    if ROOT.exists():
        raise DeviceUnavailable(f"MLSDK is installed in {ROOT} but not activated; {activate}")
    if boards() or shutil.which("gpfn3-smi"):
        raise DeviceUnavailable(f"this machine has an MN-Core board, but MLSDK cannot be imported; {activate}")
    raise DeviceAbsent("this machine has no MLSDK and no MN-Core board")


def boards() -> list[str]:
    return sorted(node.name for node in DEVICE_NODES.glob("mnc*"))


def preset(name: str) -> Path:
    return ROOT / "codegen" / "preset_options" / f"{name}.json"


def _read(name: str) -> str | None:
    return (ROOT / name).read_text().strip() if (ROOT / name).is_file() else None


class Contexts:
    def __init__(self, api: Any, board: Any) -> None:
        self._api, self._board = api, board
        self._current: Any = None
        self._can_return = True

    def new(self) -> Any:
        self._leave()
        self._api.Context.switch_context(context := self._api.Context(self._board))
        self._current = context
        return context

    def enter(self, context: Any) -> bool:
        """Returns False if the SDK cannot switch back to the context. Its tensors are then on the host."""
        if context is not self._current and self._can_return:
            self._leave()
            try:
                self._api.Context.switch_context(context)
                self._current = context
            except Exception as error:
                self._can_return = False
                log.warning(f"MLSDK does not return to an earlier context ({describe(error)}), so programs load anew.")
        return context is self._current

    def free(self, context: Any) -> None:
        if hasattr(context, "invalidate") and self.enter(context):
            self._current = None
            context.invalidate()

    def _leave(self) -> None:
        if self._current is not None:
            self._current.synchronize()
