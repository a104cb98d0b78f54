"""From a Job to a Workload, with two builders: from a model's code, and from an executable file."""

from __future__ import annotations

from pathlib import Path
from typing import Collection

import torch

from runner.executables.model_exec import ExecutableFile
from runner.protocol.events import Reporter
from runner.protocol.job import Job
from runner.workload.base import Workload
from runner.workload.from_executable import FromExecutable, FromExecutableWithoutCode
from runner.workload.from_model import FromModel


def prepare(job: Job, report: Reporter, lacks_dtypes: Collection[torch.dtype]) -> Workload:
    report.stage("setup", "Loading the model")
    if not job.executable:
        return FromModel(job, report, lacks_dtypes).build()
    file = ExecutableFile.unpack(Path(job.executable), Path(job.folder, "compile", "unpacked"))
    return (FromExecutable if job.model else FromExecutableWithoutCode)(job, report, lacks_dtypes, file).build()
