"""What the machine can hold is known before it fills."""

import os
from pathlib import Path

import pytest
from torch import nn

from runner.host import limits
from runner.workload import fitting
from tests.support import passes, run_job

GB = 2**30
VERSION_1 = {
    "cgroup": "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/slurm/job_7/step_0\n0::/",
    "mountinfo": "1 0 0:1 / HERE/memory rw shared:9 - cgroup cgroup rw,memory\n"
    "2 0 0:2 / HERE/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
    "memory/slurm/job_7/memory.limit_in_bytes": str(GB),
    "memory/slurm/job_8/memory.limit_in_bytes": "5",
    "cpu/slurm/job_7/step_0/cpu.cfs_quota_us": "-1",
    "cpu/slurm/job_7/step_0/cpu.cfs_period_us": "100000",
    "cpu/slurm/job_7/cpu.cfs_quota_us": "250000",
    "cpu/slurm/job_7/cpu.cfs_period_us": "100000",
}
NESTED = {
    "cgroup": "0::/job_7/step_0",
    "mountinfo": "1 0 0:1 / HERE/all rw - cgroup2 cgroup2 rw",
    "all/job_7/step_0/memory.max": "max",
    "all/job_7/step_0/cpu.max": "max 100000",
    "all/job_7/memory.max": str(GB),
    "all/job_7/cpu.max": "300000 100000",
}
CONTAINER = {
    "cgroup": "0::/docker/abc",
    "mountinfo": "1 0 0:1 /docker/abc HERE/all rw - cgroup2 cgroup2 rw",
    "all/memory.max": str(GB),
    "all/cpu.max": "150000 50000",
}


@pytest.mark.parametrize("files", [VERSION_1, NESTED, CONTAINER])
def test_the_tightest_group_around_the_process_counts(files, monkeypatch):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.replace("HERE", str(Path.cwd())) + "\n")
    monkeypatch.setattr(limits, "PROC", Path.cwd())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (limits.total_bytes(), limits.cores()) == (GB, 3)


def test_without_control_groups_the_host_counts(monkeypatch):
    monkeypatch.setattr(limits, "PROC", Path.cwd())
    assert limits.cores() == len(os.sched_getaffinity(0))
    assert limits.total_bytes() > GB


def test_a_batch_of_too_many_tokens_is_refused():
    huge = ("model=hf", "model.name=llama", "model.shrink=true", "model.sequence_length=65536", "batch_size=10000000")
    result = run_job(*huge)
    assert result.exit_code == 2
    assert "a batch of 10000000 examples" in result.message


class Pairwise(nn.Linear):
    def __init__(self):
        super().__init__(1, 3)

    def forward(self, x):
        return super().forward((x[:, None] * x[:, :, None]).sum((1, 2))[:, None])


def test_a_pass_that_cannot_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(fitting, "LARGE_BATCH_BYTES", 0)
    job = ("device=cpu", "model=custom", f"model.factory={__name__}.Pairwise")
    passes(*job, "model.input_shape=[10]")
    result = run_job(*job, "model.input_shape=[1000000]")
    assert result.exit_code == 2
    assert "takes at least 3.2e+04 GB" in result.message
