"""What every mode works with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from runner.checks.log import CheckLog
from runner.devices import features
from runner.devices.base import Device, Executable, Feature
from runner.executables.provider import Programs
from runner.protocol.events import Reporter
from runner.protocol.job import Job
from runner.workload.base import Workload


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

    def compile_step(self, name: str | None = None) -> Executable:
        """Refuses the job first, if it needs a feature that the device lacks."""
        job, mode, step = self.job, self.job.mode, self.work.step
        compiles_a_file = mode.name == "compile" and not self.device.compiles_elsewhere
        needs: dict[Feature, object] = {
            "resume": step.optimizer and mode.name == "train" and mode.resume and step.optimizer.slots,
            "recompute": step.training and self.work.model.recomputes,
            "fp8": job.fp8,
            "executables": job.executable or compiles_a_file or mode.save_executable or mode.reload,
        }
        wanted = [*features.needed_by(step), *(feature for feature, needed in needs.items() if needed)]
        features.require(self.device, job.device.name, wanted)
        return self.programs.main(step, name)
