"""The real cerebras-pytorch, in the environment that `make test-cerebras` builds. Every address is on loopback."""

import csv
import os
import subprocess
from pathlib import Path

import pytest

from tests.processes import free_port
from tests.support import ROOT, command, passing_checks, read_result

PYTHON = ROOT / ".venvs/cerebras/bin/python"
OUT = "hydra.run.dir=out"
RESNET = ("model=resnet18", "model.pretrained=false", "batch_size=2")
BERT = ("model=bert_tiny", "model.sequence_length=32", "batch_size=2")


@pytest.fixture(autouse=True)
def _environment(monkeypatch, mlflow):
    monkeypatch.setenv("RUNNER_CEREBRAS_PYTHON", str(PYTHON))


def cluster(port=None):
    return "device=cerebras", f"device.mgmt_address=127.0.0.1:{port or free_port()}", "device.mgmt_namespace=tests", OUT


def test_the_cpu_backend_conforms():
    done = command("device=cerebras_cpu", "mode=conformance", OUT)
    assert done.returncode == 0, done.stdout
    assert passing_checks(read_result()) >= {"inference", "sgd", "adamw", "warmup", "max_grad_norm", "resume"}


def test_one_sweep_crosses_two_environments():
    jobs = ("device=onnxruntime,cerebras_cpu", "model=resnet18,bert_tiny", "model.pretrained=false", "batch_size=2")
    done = command("-m", *jobs, "mode=train", "mode.steps=4", "hydra.sweep.dir=out")
    assert done.returncode == 0, done.stdout
    results = [read_result(file.parent) for file in Path("out").glob("*/result.json")]
    under_2_4 = [each["device"]["executed_on"] for each in results if each["versions"]["torch"].startswith("2.4.")]
    assert under_2_4 == ["cerebras_cpu"] * 2
    for each in results:
        assert passing_checks(each) >= {"layers", "update", *["randomness"] * ("bert" in each["model"])}, each["checks"]
    with Path("out/report.csv").open() as report:
        assert [row["evidence"] for row in csv.DictReader(report)] == ["matched"] * 4


@pytest.mark.parametrize("model", [("model=linear",), RESNET, (*BERT, "experiment=bert_pretrain")])
def test_validation_lowers_and_says_that_nothing_ran(model):
    done = command(*cluster(), "device.validate_only=true", "mode=train", *model)
    assert done.returncode == 0, done.stdout
    result = read_result()
    assert (result["evidence"], result["losses"], result["checks"]) == ("lowered", [], {})
    assert "nothing was executed" in done.stdout.splitlines()[-1]
    assert "cirh." in next(Path("out/compile").rglob("cirh.mlir")).read_text()


def test_validation_fails_on_what_the_vendor_cannot_lower():
    Path("mine.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) * x.sum().item()\n"
        "def make(): return Net(4, 3)"
    )
    model = ("model=custom", "model.factory=mine.make", "model.input_shape=[4]")
    assert command(*cluster(), "device.validate_only=true", *model).returncode == 4
    assert (read_result()["stage"], read_result()["evidence"]) == ("compile", None)


@pytest.mark.parametrize("job", [("experiment=install_check",), ("model=linear", "mode=train")])
def test_a_cluster_of_another_version_exits_5(job):
    mock = [PYTHON, Path(__file__).with_name("mock_cluster.py")]
    with subprocess.Popen(mock, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        done = command(*cluster(int(server.stdout.readline())), *job)
    result = read_result()
    assert (done.returncode, result["verdict"]) == (5, "mismatch"), done.stdout
    assert "2.0.0" in result["message"]


def test_state_goes_to_the_clusters_tensors_and_back_before_any_step():
    script = """
import pathlib, torch
from runner.checks.conformance.cases import ADAMW
from runner.checks.conformance.harness import classifier
from runner.devices.cerebras import CerebrasExecutable, Cluster
from runner.protocol.job import DeviceSettings
from runner.step import State

step, other = classifier(ADAMW), classifier(ADAMW, seed=1).initial_state()
device = Cluster(DeviceSettings(options={"disable_version_check": True}), "localhost:1")
executable = CerebrasExecutable(device.cstorch, device._backend(pathlib.Path()), step.copy(), pathlib.Path(), False)
torch.testing.assert_close(vars(executable.read_state()), vars(step.initial_state()))
other = State(other.weights, {name: x + 1 for name, x in other.slots.items()}, 3)
executable.write_state(other)
torch.testing.assert_close(vars(executable.read_state()), vars(other))
"""
    subprocess.run([PYTHON, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


def test_the_reference_stays_in_float32_after_the_sdk_has_patched_torch():
    script = """
import pathlib, torch
from runner.checks.conformance.harness import SGD, classifier
from runner.devices.cerebras import Cluster
from runner.protocol.job import DeviceSettings

x, weight = torch.randn(4, 64), torch.randn(3, 64)
before = torch.nn.functional.linear(x, weight)
device = Cluster(DeviceSettings(), "localhost:1", validate_only=True)
for name in ("first", "second"):
    pathlib.Path(name).mkdir()
    device.compile(classifier(SGD), pathlib.Path(name).absolute())
    assert "bf16" in next(pathlib.Path(name).rglob("cirh.mlir")).read_text()
    after = torch.nn.functional.linear(x, weight)
    assert after.dtype == torch.float32 and after.equal(before)
"""
    env = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{PYTHON.parent}:{os.environ['PATH']}"}
    subprocess.run([PYTHON, "-c", script], env=env, check=True)


@pytest.mark.parametrize("override", ["device.precision=fp32", "device.options.num_csx=2"])
def test_what_a_cluster_would_get_wrong_is_refused(override):
    assert command(*cluster(), "device.validate_only=true", "model=linear", override).returncode == 2
    assert override.partition("=")[0] in read_result()["message"]


def test_a_closed_port_exits_3():
    assert command(*cluster(), "mode=check").returncode == 3
    result = read_result()
    assert "Connection refused" in result["message"]
    assert result["versions"]["cerebras-pytorch"] == "2.10.0"
