"""The one place that provides a job's programs: from its executable file, the cache or the compiler."""

from __future__ import annotations

import shutil
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Callable, Iterator

from runner.devices.base import Device, Executable
from runner.devices.host_update import compile_for
from runner.devices.patching import keeping_patches
from runner.errors import InvalidInput
from runner.executables.cache import Cache, cache_key
from runner.executables.model_exec import ExecutableFile, device_facts
from runner.protocol.events import Reporter, Update
from runner.protocol.job import Job, Plugin
from runner.step import Step


class Programs:
    def __init__(self, job: Job, plugin: Plugin, device: Device, report: Reporter, file: ExecutableFile | None) -> None:
        self.facts = device_facts(plugin, device)
        self.compile_error: Exception | None = None  # of the job's own step
        self._job, self._device, self._report, self._file = job, device, report, file
        caches = not file and "executables" in device.features
        self._cache = Cache(Path(job.cache_dir), job.cache_limit_gb) if job.cache_dir and caches else None
        self.main_step: Step | None = None  # the one that was compiled last
        self._keys: dict[int, str] = {}  # by the id of a main step
        self.fallbacks: list[str] = []  # of all main steps
        self._seconds, self._all_cached = 0.0, True

    def main(self, step: Step, name: str | None = None) -> Executable:
        """The program of a step that the job is about. The time of all these is reported."""
        self.main_step, started = step, time.perf_counter()
        try:
            folder = self._new_folder(name or ("train" if step.training else "infer"))
            executable, cache_hit = self._obtain(step, folder, self._device.compile)
        except Exception as error:
            self.compile_error = error if getattr(error, "verdict", "error") == "error" else None
            raise
        self._seconds, self._all_cached = self._seconds + time.perf_counter() - started, self._all_cached and cache_hit
        self.fallbacks += [each for each in executable.fallbacks if each not in self.fallbacks]
        self._report.send(Update(cache_hit=self._all_cached, metrics={"compile_s": self._seconds}))
        return executable

    def compile_auxiliary(self, step: Step, name: str) -> Executable:
        return self._obtain(step, self._new_folder(name), self._device.compile)[0]

    @contextmanager
    def temporary(
        self, step: Step, name: str, recipe: str, main: Step, compile_step: Callable[[Step, Path], Executable]
    ) -> Iterator[Executable]:
        """A program that is freed after the block, with its files.

        `recipe` says how its operators differ from those of `main`, which makes its key cheap.
        """
        derivation = f"{self._keys[id(main)]} {name} {recipe}" if id(main) in self._keys else None
        folder = self._new_folder(name)
        try:
            with closing(self._obtain(step, folder, compile_step, derivation)[0]) as executable:
                yield executable
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _new_folder(self, name: str) -> Path:
        folder = Path(self._job.folder, "compile", name)
        if folder.exists():
            raise InvalidInput(
                f"the job would write into {folder}, which no job has made. Choose another hydra.run.dir"
            )
        folder.mkdir(parents=True)
        return folder

    def _obtain(
        self, step: Step, folder: Path, compile_step: Callable[[Step, Path], Executable], derivation: str | None = None
    ) -> tuple[Executable, bool]:
        """Also says whether it came from the cache."""
        is_cached = False

        def program_of(on_device: Step) -> Executable:
            nonlocal is_cached
            program, is_cached = self._load_or_compile(
                on_device, step is self.main_step, folder, compile_step, derivation
            )
            return program

        with step.patches.applied():
            executable = compile_for(self._device, step, program_of)
        return keeping_patches(executable, step.patches), is_cached

    def _load_or_compile(
        self,
        step: Step,
        is_main: bool,
        folder: Path,
        compile_step: Callable[[Step, Path], Executable],
        derivation: str | None,
    ) -> tuple[Executable, bool]:
        if self._file and is_main:
            self._report.stage("compile", f"Loading {self._file.path.name}")
            return self._file.load(self._device, step.shared(), folder), False
        self._report.stage("compile", f"Compiling the {folder.name} step")
        if not self._cache or step.graph:
            return compile_step(step.shared(), folder), False
        key = cache_key(step, self._device, self.facts, self._job, derivation)
        if is_main:
            self._keys[id(self.main_step)] = key
        if executable := self._cache.load(key, self._device, step, folder):
            return executable, True
        executable = compile_step(step.shared(), folder)
        self._cache.store(key, executable)
        return executable, False
