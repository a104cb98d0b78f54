"""Real processes and a real MLflow store: what a user finds after a job, however it ended."""

import signal
import sys
import venv
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from tests.processes import assert_gone, fetch, free_port, hanging_processes, kill_with_children, status_of, wait_for
from tests.support import PLUGINS, ROOT, TINY_RESNET, command, custom, finish, read_result, start

OUT = "hydra.run.dir=out"
FAULTY = ("--config-dir", str(PLUGINS), "device=faulty", "model=linear", OUT)
CONTRACT = "format verdict evidence stage message device checks predictions losses metrics cache_hit mlflow_run_id"


def test_the_main_job_is_recorded_and_served():
    secret, inherited_run = "device.env.HF_TOKEN=hunter2", {"MLFLOW_RUN_ID": "someone-elses"}
    done = command("device=mncore2", "mode=train", *TINY_RESNET, secret, OUT, **inherited_run)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("PASSED: test_resnet train on onnxruntime (STAND-IN for mncore2)")
    assert [line[:17] for line in done.stderr.splitlines() if "warning" in line.lower()] == ["warning: STAND-IN"]

    result = read_result()
    assert result.keys() >= {*CONTRACT.split(), "versions", "provenance"}
    assert (result["format"], result["evidence"], result["stage"], len(result["losses"])) == (1, "matched", None, 12)
    assert Path("out/compile/train/step.onnx").exists()

    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    run = client.get_run(result["mlflow_run_id"])
    assert run.info.status == "FINISHED"
    assert run.info.run_name.startswith("stand-in passed ")
    tags = {"stand_in": "true", "check.parity": "passed", "version.torch": result["versions"]["torch"]}
    assert tags.items() <= run.data.tags.items()
    assert {
        "device": "mncore2",
        "optimizer.lr": "0.01",
        "device.env.HF_TOKEN": "***",
    }.items() <= run.data.params.items()
    assert run.data.metrics["check.loss_decreased"] == 1
    assert [point.value for point in client.get_metric_history(run.info.run_id, "loss")] == result["losses"]
    artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert artifacts >= {"config.yaml", "worker.log", "result.json", "top5.json", "top5_0.png", "loss.png"}
    assert artifacts >= {"tensors.csv", "tensors.json", "layers.png"}
    assert run.data.metrics["check.layers.largest_error"] < run.data.metrics["check.layers.widest_limit"]
    assert "Limits for the job's own program: " in done.stdout
    top5 = client.load_table(run.info.experiment_id, "top5.json", [run.info.run_id])
    assert top5["device"][0].startswith(result["predictions"][0]["top5"][0]["label"])
    assert not [path for path in Path("mlruns").rglob("*.*") if b"hunter2" in path.read_bytes()]

    port = free_port()
    ui = psutil.Process((process := start("ui", "--port", str(port))).pid)

    def fetch_run():
        return fetch(f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={run.info.run_id}")

    try:
        assert b"STAND-IN" in wait_for(fetch_run)
        sockets = [connection for each in [ui, *ui.children(recursive=True)] for connection in each.net_connections()]
        assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {"127.0.0.1"}
    finally:
        kill_with_children(process)


@pytest.mark.slow
def test_a_failed_check_exits_1_and_a_nan_stays_out_of_json_and_metrics(mlflow):
    assert command(*custom("not_a_number"), "device=cpu", "mode=train", OUT).returncode == 1
    result = read_result()
    assert (result["verdict"], result["losses"], status_of(result, mlflow)) == ("failed", [None], "FAILED")
    data = mlflow.get_run(result["mlflow_run_id"]).data
    assert "loss" not in data.metrics
    assert data.tags["non_finite.loss"] == "nan"


@pytest.mark.slow
def test_an_abort_keeps_its_signal_stack_and_last_words(mlflow):
    done = command(*FAULTY, "device.fault=abort")
    result = read_result()
    assert (done.returncode, result["verdict"], result["stage"]) == (4, "crashed", "compile")
    assert (result["crash"]["signal"], result["crash"]["stderr_tail"][-1]) == ("SIGABRT", "the compiler gives up")
    assert "in abort" in result["crash"]["stack"]
    assert "chatter on stdout" in Path("out/worker.log").read_text()
    assert status_of(result, mlflow) == "FAILED"


@pytest.mark.parametrize(
    ("code", "options", "verdict", "signal_name"),
    [("ctypes.string_at(0)", [], "crashed", "SIGSEGV"), ("time.sleep(600)", ["timeout=3"], "timeout", "SIGABRT")],
)
@pytest.mark.slow
def test_a_crash_or_hang_before_the_first_event(mlflow, tmp_path, code, options, verdict, signal_name):
    Path("sitecustomize.py").write_text(f"import ctypes, sys, time\nprint('starting', file=sys.stderr)\n{code}")
    done = command(f"device.env.PYTHONPATH={tmp_path}", *options, OUT)
    result = read_result()
    assert (done.returncode, result["verdict"], result["crash"]["signal"]) == (4, verdict, signal_name)
    assert "sitecustomize.py" in result["crash"]["stack"]
    assert (result["crash"]["stderr_tail"], status_of(result, mlflow)) == (["starting"], "FAILED")


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_job_is_closed_and_leaves_no_process(mlflow, interruption):
    process = start(*FAULTY, "device.fault=hang")
    pids = hanging_processes()
    process.send_signal(interruption)
    done = finish(process)
    result = read_result()
    assert (done.returncode, result["verdict"], status_of(result, mlflow)) == (130, "interrupted", "KILLED")
    assert "Traceback" not in done.stderr
    assert_gone(pids)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the worker dies at its next event")
@pytest.mark.usefixtures("mlflow")
def test_a_hung_worker_dies_with_its_supervisor():
    process = start(*FAULTY, "device.fault=hang")
    pids = hanging_processes()
    process.kill()
    finish(process)
    assert_gone(pids)


@pytest.mark.slow
def test_a_timeout_takes_the_workers_children_too(mlflow):
    Path("sdk.sh").write_text("sleep 600 &\necho $$ $! > pids\ntrap '' ABRT\nwait\n")
    assert command("device.activate=sdk.sh", "timeout=2", OUT).returncode == 4
    result = read_result()
    assert (result["verdict"], result["crash"]["signal"], status_of(result, mlflow)) == ("timeout", "SIGKILL", "FAILED")
    assert_gone(hanging_processes())


@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_an_sdk_comes_from_its_activation_script_and_the_environment():
    script = Path("it's a $(touch executed) script.sh")
    script.write_text(
        f'export PATH="{Path(sys.executable).parent}:$PATH" PYTHONPATH="{ROOT}/tests/doubles"\necho activated\n'
    )
    device = ("device=mncore2", "device.env.MLSDK_DOUBLE_VERSION=early", "mode.exporter=legacy")
    done = command("model=linear", "mode=train", *device, OUT, RUNNER_MNCORE_ACTIVATE=str(script))
    assert done.returncode == 0, done.stdout
    result = read_result()
    assert (result["device"]["stand_in"], result["provenance"]["accelerator"]) == (False, "mncore2:0")
    assert not Path("executed").exists()


@pytest.mark.usefixtures("mlflow")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("device.python=absent/python", "cannot start the worker with absent/python"),
        ("device.python=bare/bin/python", "cannot import torch"),
        ("device.activate=failing.sh", "no licence"),
    ],
)
@pytest.mark.slow
def test_an_environment_that_does_not_work_exits_3(override, message):
    venv.create("bare", symlinks=True)
    Path("failing.sh").write_text("echo no licence >&2\nreturn 1\n")
    assert command("device=mncore2", override, OUT).returncode == 3
    assert message in read_result()["message"]


@pytest.mark.slow
def test_a_store_that_cannot_be_written_costs_only_a_warning():
    Path("mlflow.db").write_text("no database")
    done = command("model=linear", "device=cpu", OUT)
    result = read_result()
    assert (done.returncode, result["mlflow_run_id"]) == (0, None)
    assert "MLflow did not record" in result["warnings"][0]
