"""Sweeps in real processes, under Hydra's own launcher."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.processes import assert_gone, hanging_processes, wait_for
from tests.support import ROOT, command, finish, passes, start
from tests.sweep.support import FAULTY, each, family, results

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked, and tied, on Linux alone")


def test_a_pass_a_failure_an_abort_and_a_hang(mlflow):
    job = (*FAULTY, "device.fault=swapped,abort,hang,null", "timeout=10")
    done = command(*job)
    found = results("device.fault")
    assert each("verdict", found) == {None: "passed", "swapped": "failed", "abort": "crashed", "hang": "timeout"}
    assert done.returncode == 4
    assert [line.split("] ")[1].partition(":")[0] for line in done.stderr.splitlines()] == [
        "FAILED",
        "CRASHED",
        "TIMEOUT",
        "PASSED",
    ]
    assert "left]" in done.stderr
    assert done.stdout.splitlines()[-1] == "4 jobs: 1 passed, 1 failed, 1 crashed, 1 timeout."
    assert found["abort"]["crash"]["signal"] == "SIGABRT"
    assert "in hang" in found["hang"]["crash"]["stack"]
    assert_gone(hanging_processes())

    parent, children = family(mlflow)
    assert children == {r["mlflow_run_id"]: "FAILED" if fault else "FINISHED" for fault, r in found.items()}
    assert (parent.info.status, parent.data.metrics["jobs.crashed"]) == ("FAILED", 1)
    reports = {"report.html", "report.md", "report.csv", "junit.xml"}
    assert {artifact.path for artifact in mlflow.list_artifacts(parent.info.run_id)} == reports

    written = {name: Path("out", name).read_text() for name in reports}
    for name in reports:
        Path("out", name).unlink()
    assert command("report", "out").returncode == 0
    assert {name: Path("out", name).read_text() for name in reports} == written

    Path("known.yaml").write_text(
        "- {device.fault: [swapped, 'null'], reason: ticket 1}\n"
        "- {device.fault: ab*, verdict: crashed, reason: ticket 2}\n"
        "- {device.fault: hang, skip: true, reason: takes all night}\n"
        "- {model.nmae: x, reason: a typo}\n"
    )
    again = command(*job, "known_failures=known.yaml")
    assert again.returncode == 0
    assert "Now passes" in again.stdout
    assert "known.yaml, entry 4 matches no job" in again.stderr
    assert again.stdout.splitlines()[-1] == "4 jobs: 1 passed, 2 known failure, 1 skipped."
    assert family(mlflow)[1] == children


@needs_linux
@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process_and_resumes(mlflow):
    job = (*FAULTY, "device.fault=null,swapped,hang_while_told,rate")
    Path("hang").touch()
    process = start(*job)
    pids = {*hanging_processes(), *(child.pid for child in psutil.Process(process.pid).children(recursive=True))}
    assert "another sweep is running" in command(*job).stderr
    process.kill()
    finish(process)
    assert_gone(pids)
    before = each("mlflow_run_id", results("device.fault"))
    assert before.keys() == {None, "swapped"}
    assert "1 interrupted" in command("report", "out").stdout
    mlflow.update_run(before[None], "RUNNING")  # as if the kill had come while it was being recorded

    Path("hang").unlink()
    assert command(*job).returncode == 1
    after = each("mlflow_run_id", results("device.fault"))
    assert before.items() < after.items()
    parent, children = family(mlflow)
    assert sorted(children.values()) == ["FAILED", "FINISHED", "FINISHED", "FINISHED", "KILLED"]
    assert parent.info.status == "FAILED"

    command(*job, "retry_failed=true", "timeout=600")
    assert {fault for fault, run in each("mlflow_run_id", results("device.fault")).items() if run != after[fault]} == {
        "swapped"
    }


@pytest.mark.slow
def test_ctrl_c_stops_the_sweep_and_the_interrupted_job_runs_again(mlflow):
    job = (*FAULTY, "device.fault=hang_while_told,null")
    Path("hang").touch()
    process = start(*job)
    pids = hanging_processes()
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, each("verdict", results("device.fault"))) == (130, {"hang_while_told": "interrupted"})
    assert "1 job to go. To resume, add hydra.sweep.dir=out" in done.stdout
    parent, children = family(mlflow)
    assert [parent.info.status, *children.values()] == ["KILLED", "KILLED"]
    assert_gone(pids)

    Path("hang").unlink()
    assert command(*job).returncode == 0


@pytest.mark.slow
def test_fail_fast_stops_at_the_first_failure_and_an_invalid_job_has_a_run_too(mlflow):
    done = command(*FAULTY, "batch_size=0,1", "fail_fast=1")
    assert (done.returncode, each("verdict", results("batch_size"))) == (2, {0: "invalid"})
    assert list(family(mlflow)[1].values()) == ["FAILED"]


@needs_linux
@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_workers_are_fresh_forks_of_one_parent_which_is_replaced_if_it_dies():
    done = command(*FAULTY, "device.fault=null,rate,kill_parent,held", "device.tensor=none", RUNNER_TEST_LEAK="1")
    assert done.returncode == 0, done.stderr
    seen = {
        fault: json.loads((folder / "compile/infer/surroundings.json").read_text())
        for fault, folder in each("folder", results("device.fault")).items()
    }
    assert seen[None]["parent"] == seen["rate"]["parent"] == seen["kill_parent"]["parent"] != seen["held"]["parent"]
    assert len(set(each("pid", seen).values())) == 4
    assert not any(each("leaked", seen).values())
    assert_gone(each("parent", seen).values())


@pytest.mark.slow
def test_each_job_has_its_own_env_set_and_a_rerun_removes_what_kills_left():
    job = (*FAULTY, "seed=0,1", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=${hydra:job.num}", "tracking=false")
    assert command(*job).returncode == 0
    folders = each("folder", results("seed"))
    seen = [json.loads((folders[seed] / "compile/infer/surroundings.json").read_text()) for seed in (0, 1)]
    assert [each["gpus"] for each in seen] == ["0", "1"]

    left = [Path("out/.0123abcd.report.html"), folders[0] / ".0123abcd.result.json", folders[1] / "pending.json"]
    for file in left:
        file.write_text("{")
    assert command(*job).returncode == 0
    assert [file for file in left if file.exists()] == []


@pytest.mark.slow
def test_a_job_that_reaches_a_schedulers_time_limit_goes_on_from_its_checkpoint():
    Path("slow").touch()
    keys = ("device.fault=slow_while_told", "mode=train", "mode.steps=2000", "optimizer.lr=1e-4")
    process = start(*FAULTY, *keys, "tracking=false")
    wait_for(Path("training").exists)
    process.send_signal(signal.SIGUSR2)
    assert finish(process).returncode == 130
    [stopped] = results("seed").values()
    assert stopped["verdict"] == "interrupted"
    assert 0 < len(stopped["losses"]) < 2000

    Path("slow").unlink()
    assert command(*FAULTY, *keys, "tracking=false").returncode == 0
    [ended] = results("seed").values()
    assert ended["provenance"]["resumed"]["step"] == len(stopped["losses"])
    assert ended["losses"] == passes(*FAULTY[3:5], *keys).losses


@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_a_job_runs_again_if_its_code_or_its_libraries_change():
    for name in ("edited", "kept", "aged"):
        Path(f"{name}.py").write_text(f"from {name}_layers import make\n")
        Path(f"{name}_layers.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 2)\n")
    job = ("-m", "device=cpu", "model=custom", "model.input_shape=[4]", "hydra.sweep.dir=out")
    assert command(*job, "model.factory=edited.make,kept.make,aged.make").returncode == 0
    before = results("model.factory")

    Path("edited_layers.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 30)\n")
    aged = before["aged.make"]["folder"] / "result.json"
    aged.write_text(aged.read_text().replace(before["aged.make"]["versions"]["torch"], "1.0"))
    assert command(*job, "model.factory=aged.make,kept.make,edited.make").returncode == 0
    after = results("model.factory")
    assert {name for name in after if after[name] == before[name]} == {"kept.make"}


@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_a_stand_in_and_an_unavailable_job_run_again_once_the_device_is_there_and_are_never_put_back():
    job = ("-m", "device=mncore2,pfvm", "device.warm=true", "model=linear", "hydra.sweep.dir=out")
    assert command(*job).returncode == 3
    without = results("choice.device")
    assert (without["mncore2"]["device"]["stand_in"], without["pfvm"]["verdict"]) == (True, "unavailable")
    assert (command(*job).returncode, results("choice.device")) == (3, without)

    assert command(*job, PYTHONPATH=f"{ROOT}:{ROOT}/tests/doubles").returncode == 0
    with_sdk = results("choice.device")
    assert [result["device"]["executed_on"] == name for name, result in with_sdk.items()] == [True, True]
    gone = command(*job, "retry_failed=true")
    assert (gone.returncode, results("choice.device")) == (3, with_sdk)
    assert "its earlier verdict (passed) cannot be confirmed" in gone.stdout


@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_models_come_from_wildcards_and_list_files():
    Path("my models.txt").write_text("# tiny ones\ntest_vi?  # not test_vit2\n")
    models = ("model=timm", "model.name=test_resn*,@my models.txt", "model.pretrained=false")
    assert command("-m", *models, "device=cpu", "mode.steps=1", "hydra.sweep.dir=out").returncode == 0
    assert results("model.name").keys() == {"test_resnet", "test_vit"}
