"""Sweeps under the real joblib and submitit launchers."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from runner.sweep.sharing import Sharing
from tests.processes import assert_gone, hanging_processes
from tests.support import command, finish, start
from tests.sweep.support import FAULTY, each, family, results

JOBLIB = (*FAULTY, "hydra/launcher=joblib")


def test_joblib_runs_four_jobs_at_once_on_a_new_store():
    done = command(*JOBLIB, "hydra.launcher.n_jobs=4", "device.fault=meet", "seed=range(4)")
    assert done.returncode == 0, done.stderr
    assert [line[:4] for line in done.stderr.splitlines()] == ["[1/4", "[2/4", "[3/4", "[4/4"]
    found = results("seed")
    assert [provenance["beside_other_jobs"] for provenance in each("provenance", found).values()] == [True] * 4
    parent, children = family(MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}"))
    assert children == dict.fromkeys(each("mlflow_run_id", found).values(), "FINISHED")
    assert parent.info.status == "FINISHED"
    assert "4 passed" in Path("out/report.md").read_text()


@pytest.mark.usefixtures("mlflow")
def test_parallel_jobs_take_turns_on_a_board():
    board = ("device.fault=hold_board", "device.exclusive=true")
    done = command(*JOBLIB, "hydra.launcher.n_jobs=2", *board, "seed=range(4)")
    assert done.stdout.splitlines()[-1] == "4 jobs: 4 passed."


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker dies at its next event")
@pytest.mark.parametrize(("launcher", "ending"), [("joblib", signal.SIGTERM), ("submitit_local", signal.SIGKILL)])
def test_parallel_jobs_end_with_the_sweep(mlflow, launcher, ending):
    process = start(*FAULTY, f"hydra/launcher={launcher}", "device.fault=hang", "seed=range(2)")
    hanging_processes()
    pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(ending)
    done = finish(process)
    assert_gone(pids)
    if ending == signal.SIGTERM:
        assert (done.returncode, set(each("verdict", results("seed")).values())) == (130, {"interrupted"})
        parent, children = family(mlflow)
        assert {parent.info.status, *children.values()} == {"KILLED"}


def test_a_job_whose_supervisor_is_killed_gets_a_verdict(mlflow):
    done = command(*FAULTY, "hydra/launcher=submitit_local", "device.fault=kill_parent,null", "device.warm=false")
    found = results("device.fault")
    assert (done.returncode, each("verdict", found)) == (4, {"kill_parent": "crashed", None: "passed"})
    assert "the launcher lost this job" in found["kill_parent"]["message"]
    assert "RUNNING" not in family(mlflow)[1].values()


needs_slurm = pytest.mark.skipif(
    not (shutil.which("sbatch") and os.environ.get("TEST_SLURM")), reason="needs the cluster of `make test-slurm`"
)


@pytest.mark.parametrize("launcher", ["submitit_local", pytest.param("submitit_slurm", marks=needs_slurm)])
def test_submitit_with_an_mlflow_server(server, launcher):
    server.start()
    done = command(*FAULTY, f"hydra/launcher={launcher}", "device.fault=null,swapped,abort")
    found = results("device.fault")
    assert each("verdict", found) == {None: "passed", "swapped": "failed", "abort": "crashed"}, done.stderr
    assert (done.returncode, done.stdout.splitlines()[-1]) == (4, "3 jobs: 1 passed, 1 failed, 1 crashed.")
    parent, children = family(server.client)
    assert children == {r["mlflow_run_id"]: "FAILED" if fault else "FINISHED" for fault, r in found.items()}
    assert "report.html" in {artifact.path for artifact in server.client.list_artifacts(parent.info.run_id)}
    assert not Path("mlflow.db").exists()


@pytest.mark.parametrize(
    ("launcher", "jobs", "threads", "beside_others"),
    [
        ({"_target_": "x.BasicLauncher"}, 9, None, False),
        ({"_target_": "x.JoblibLauncher", "n_jobs": 4}, 9, 4, True),
        ({"_target_": "x.JoblibLauncher", "n_jobs": 4}, 2, 8, True),
        ({"_target_": "x.JoblibLauncher", "n_jobs": 32}, 99, 1, True),
        ({"_target_": "x.LocalLauncher"}, 99, 1, True),
        ({"_target_": "x.SlurmLauncher"}, 9, 3, True),
    ],
)
def test_jobs_share_sixteen_cores(monkeypatch, launcher, jobs, threads, beside_others):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    sharing = Sharing.under(launcher, jobs)
    assert (sharing.threads, sharing.beside_others) == (threads, beside_others)
    assert len(sharing.seats) == (16 if "Local" in launcher["_target_"] else 0)
