"""MN-Core 2 through PFN's MLSDK: a board, its emulator, and its CPU graph runner.

Written from PFN's published examples and tested against a double. It has not run on the real SDK.
"""

from __future__ import annotations

import dataclasses
import json
import os
from abc import abstractmethod
from pathlib import Path
from typing import Any

from runner.devices.base import Device, Executable, Feature
from runner.devices.mncore import sdk
from runner.devices.mncore.executables import Compiler, Fx2OnnxExecutable, GradientsExecutable, LegacyExecutable
from runner.devices.mncore.sdk import Contexts
from runner.errors import DeviceUnavailable, InvalidInput, raising
from runner.protocol.job import LEGACY_EXPORTER_VARIABLE, DeviceSettings
from runner.protocol.optimizer import KEEPS_GRADIENTS, Schedule
from runner.step import Step
from runner.storage.files import read_text, write_text

PRESETS = ("debug", "O0", "O1", "O2", "O3", "O4")
FLOAT_DTYPES = {"mixed": "mixed", "fp32": "float"}


class MNCore(Device):
    features = Device.features | {"warmup", "max_grad_norm", "gradients", "executables", "profile"}  # at most

    def __init__(
        self,
        settings: DeviceSettings,
        option_json: str | None = None,
        num_compiler_threads: int | None = None,
        compile_keywords: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(settings)
        float_dtype = FLOAT_DTYPES[self.choose_precision(*FLOAT_DTYPES)]
        self.sdk = sdk.find()
        self.legacy = settings.exporter == "legacy"
        if self.legacy != (os.environ.get(LEGACY_EXPORTER_VARIABLE) == "1"):
            raise InvalidInput(f"{LEGACY_EXPORTER_VARIABLE} contradicts mode.exporter={settings.exporter}")
        self.options = {"float_dtype": float_dtype, **settings.options}
        self._option_json = option_json
        threads = {} if num_compiler_threads is None else {"num_compiler_threads": num_compiler_threads}
        self.keywords = {**threads, **(compile_keywords or {})}
        self.arithmetic = "mncore_single" if self.options["float_dtype"] == "float" else "mncore_half"
        self.trains_with_loss_alone = self.legacy
        api, rate_can_change = self.sdk.api, self.sdk.rate_can_change(legacy=self.legacy)
        features: dict[Feature, bool] = {
            "adamw": not self.legacy,
            "max_grad_norm": not self.legacy,
            "resume": not self.legacy,
            "gradients": not self.legacy and hasattr(api, "set_tensor_name"),
            "warmup": rate_can_change,
            # Otherwise each rate has a program of its own, which a file would lack.
            "executables": rate_can_change and hasattr(api.Context, "load_codegen_dir"),
            "profile": hasattr(api, "trace_scope"),
        }
        self.features = frozenset(feature for feature, present in features.items() if present)
        self._executables: list[Fx2OnnxExecutable | LegacyExecutable] = []

    @abstractmethod
    def address(self) -> str:
        """What MNDevice calls this device."""

    def open(self) -> None:
        api = self.sdk.api
        with raising(DeviceUnavailable, f"MLSDK cannot open {self.address()}"):
            self._contexts = Contexts(api, api.MNDevice(self.address()))

    def compile(self, step: Step, folder: Path) -> Executable:
        options = {}
        if self._option_json:
            path, text = _option_file(self._option_json)
            if self._option_json not in PRESETS:  # the SDK gets plain UTF-8, whatever the editor wrote
                write_text(path := folder / "options.json", text)
            options["option_json"] = str(path)
        return self._executable(step, Compiler(self.sdk, {**self.options, **options}, self.keywords, folder))

    def load(self, step: Step, saved: Path, folder: Path) -> Executable:
        return self._executable(step, Compiler(self.sdk, self.options, self.keywords, folder, saved))

    def compiled_in(self, step: Step) -> Any:
        """PFN's programs are said to embed the parameters."""
        options = _option_file(self._option_json)[1] if self._option_json else None
        variables = {name: value for name, value in os.environ.items() if name.startswith(("CODEGEN_", "MNCORE_"))}
        return [super().compiled_in(dataclasses.replace(step, schedule=Schedule(0.0))), options, variables]

    def close(self) -> None:
        while self._executables:
            self._executables.pop().close()

    def _executable(self, step: Step, compiler: Compiler) -> Executable:
        """Each has a context of its own, so that a saved program finds its tensors under the names that it knows."""
        kind = LegacyExecutable if self.legacy else Fx2OnnxExecutable
        if step.optimizer == KEEPS_GRADIENTS:
            kind = GradientsExecutable
        self._executables = [each for each in self._executables if each.context]
        self._executables.append(kind(step, compiler, self._contexts))
        return self._executables[-1]

    def versions(self) -> dict[str, str]:
        return {"mlsdk": self.sdk.version}

    def details(self) -> dict[str, Any]:
        return {"exporter": self.settings.exporter, "accelerator": self.address(), "boards": sdk.boards()}


class Board(MNCore):
    def address(self) -> str:
        default = 0 if self.sdk.early else "auto"
        return f"mncore2:{default if self.settings.index is None else self.settings.index}"


class Emulator(MNCore):
    def address(self) -> str:
        return "emu2"


class Pfvm(MNCore):
    def __init__(self, settings: DeviceSettings, backend: str = "cpu", **keys: Any) -> None:
        super().__init__(settings, **keys)
        self.arithmetic = "fp32"  # LibTorch runs the graph
        self._backend = backend

    def address(self) -> str:
        return f"pfvm:{self._backend}"


def _option_file(name: str) -> tuple[Path, str]:
    path = sdk.preset(name) if name in PRESETS else Path(name).expanduser().absolute()
    rule = f"device.option_json must be one of {', '.join(PRESETS)} or a JSON file"
    with raising(InvalidInput, f"{rule}; {path}", InvalidInput, ValueError):
        json.loads(text := read_text(path))
    return path, text
