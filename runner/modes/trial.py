"""What every mode works with."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable

from runner.checks.log import CheckLog
from runner.devices import features
from runner.devices.base import Device, Executable, Feature
from runner.errors import listing
from runner.executables.provider import Programs
from runner.protocol.events import Reporter
from runner.protocol.job import Job
from runner.protocol.result import Check, Provenance
from runner.quantization.layers import has_own_kernels
from runner.reference.whole_update import require_restorable
from runner.workload.base import Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    job: Job
    work: Workload
    device: Device
    report: Reporter
    programs: Programs
    checks: CheckLog

    @property
    def folder(self) -> Path:
        return Path(self.job.folder)

    @property
    def is_own_reference(self) -> bool:
        """Another GPU of the machine runs the same kernels, so only the type of the place counts."""
        work = self.work
        runs_other_code = work.original or has_own_kernels(work.step.module, work.place)
        return self.device.eager_on == work.place.type and not runs_other_code

    def compile_step(self, name: str | None = None) -> Executable:
        """Refuses the job first, if it needs a feature that the device lacks."""
        job, mode, step = self.job, self.job.mode, self.work.step
        compiles_a_file = mode.name == "compile" and not self.device.compiles_elsewhere
        needs: dict[Feature, object] = {
            "resume": step.optimizer and mode.name == "train" and mode.resume and step.optimizer.slots,
            "recompute": step.training and self.work.model and self.work.model.recomputes,
            "fp8": job.fp8,
            "executables": job.executable or compiles_a_file or mode.save_executable or mode.reload,
        }
        features.require_for(step, self.device, job.device.name, [key for key, needed in needs.items() if needed])
        require_restorable(step, self.work.place)
        executable = self.programs.main(step, name)
        if step.training:
            self.report.provenance(Provenance(update=executable.update_site))
        self.checks.reach("lowered" if self.device.only_lowers else "compiled")
        self._report_fallbacks(self.programs.fallbacks)
        return executable

    def add_fallbacks(self, found: Iterable[str]) -> None:
        """Those that the job's step has at another shape."""
        if new := [each for each in dict.fromkeys(found) if each not in self.programs.fallbacks]:
            self.programs.fallbacks += new
            self._report_fallbacks(self.programs.fallbacks)

    def _report_fallbacks(self, fallbacks: list[str]) -> None:
        reason = f"part of the step does not run on the device: {listing(fallbacks)}" if fallbacks else None
        if reason:
            log.warning(reason)
            self.report.provenance(Provenance(fallbacks=list(fallbacks)))
        if not self.job.allow_fallback:
            self.checks.record("no_fallback", Check(not fallbacks, len(fallbacks), 0, reason))
