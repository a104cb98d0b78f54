"""The lowest versions that pyproject.toml allows, in the environment that `make test-lowest` builds."""

import re
import subprocess
import tomllib

import pytest
from packaging.version import Version

from tests.processes import fetch, free_port, kill_with_children, wait_for
from tests.support import ROOT, TINY_RESNET, read_result

PYTHON = ROOT / ".venvs/lowest/bin/python"


def run(*arguments):
    return subprocess.run([PYTHON, *arguments], check=True, text=True, stdout=subprocess.PIPE).stdout


def test_each_library_is_at_its_lower_bound():
    installed = dict(
        line.lower().replace("_", "-").split("==") for line in run("-m", "pip", "list", "--format=freeze").split()
    )
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        name, bound = re.match(r"(.+)>=([\d.]+)", requirement).groups()
        assert Version(installed[name]) == Version(bound)


def test_the_main_job_and_its_run_in_the_ui(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    run("-m", "runner", "device=mncore2", "mode=train", "hydra.run.dir=out")
    result, port = read_result(), free_port()
    assert (result["evidence"], result["checks"]["layers"]["passed"], len(result["warnings"])) == ("matched", True, 1)
    ui = subprocess.Popen([PYTHON, "-m", "runner", "ui", f"--port={port}"])
    try:
        address = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={result['mlflow_run_id']}"
        assert b"FINISHED" in wait_for(lambda: fetch(address))
    finally:
        kill_with_children(ui)


@pytest.mark.parametrize("model", [TINY_RESNET, ("model=bert_tiny", "model.sequence_length=24", "batch_size=2")])
def test_a_sweep_of_both_modes_and_exporters(model):
    run("-m", "runner", "-m", *model, "mode=infer,train", "mode.exporter=fx2onnx,legacy", "mode.require=matched")
