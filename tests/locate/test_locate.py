"""`locate=true` and its reproducers, and the checks for faults that two steps do not show."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from runner.protocol.events import Reporter
from runner.reports.sweep.overview import cause
from runner.storage.results import read_result as read_stored
from runner.workload import prepare
from tests.plugins.planted import PHASES
from tests.support import PLUGINS, ROOT, command, custom, matches, plan, read_result, run_job

VIT = ("model=timm", "model.name=test_vit", "model.pretrained=false", "batch_size=2")
BERT = ("model=bert_tiny", "model.sequence_length=24", "batch_size=2")
TRAIN = ("mode=train", "mode.steps=1", "locate=true")
CONVNET = custom("convnet")


def planted(module, fault):
    return "device=planted", f"device.module={module}", f"device.fault={fault}"


def reproduce(folder, *arguments):
    """From a folder of its own, and with nothing but the device from the tests."""
    script = [sys.executable, str(Path(folder, "repro/repro.py").absolute()), "--config-dir", str(PLUGINS), *arguments]
    Path("elsewhere").mkdir(exist_ok=True)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(script, capture_output=True, text=True, cwd="elsewhere", env=env)


def leaves(job, *, with_parameters):
    """Those that the model calls, and that a gradient reaches."""
    step = prepare(plan(*job).job, Reporter(lambda event: None), lacks_dtypes=()).step.copy()
    called = []
    for name, module in step.model.named_modules():
        if not list(module.children()) and (list(module.parameters()) or not with_parameters):
            module.register_forward_hook(lambda module, inputs, y, name=name: called.append((name, y.requires_grad)))
    with torch.enable_grad():
        step.module(**step.sample)
    return sorted({name for name, differentiated in called if differentiated})


def locate_a_random_fault(model, trial):
    """One trial of `make test-locate`. Returns the job's folder."""
    fault = list(PHASES)[trial % len(PHASES)]
    job = (*model, "batch_size=2", "mode=train", "mode.steps=1", "mode.checkpoint_every=0")
    module = random.Random(trial).choice(leaves(job, with_parameters=fault == "update"))
    result = run_job(*job, "locate=true", *planted(module, fault))
    assert result.located, (module, fault, result.message)
    print(model, module, fault, result.metrics["locate_compiles"], "compiles")
    assert (result.located.module, result.located.phase) == (module, PHASES[fault]), result.located.message
    return result.folder


def test_a_trial_of_the_long_series_works_on_a_small_model():
    assert (locate_a_random_fault(CONVNET, trial=0) / "repro/repro.py").exists()


@pytest.mark.parametrize(
    ("model", "module", "fault"),
    [
        *((CONVNET, "block.1", fault) for fault in PHASES),
        (CONVNET, "block.3", "backward"),
        ((*CONVNET, "mode.exporter=legacy"), "head", "backward"),
        (custom("with_dropout"), "head", "update"),
        (VIT, "blocks.0.attn.proj", "backward"),
        (BERT, "bert.encoder.layer.0.attention.self.key", "update"),
    ],
)
@pytest.mark.slow
def test_it_names_the_module_and_the_phase(model, module, fault):
    result = run_job(*model, *TRAIN, *planted(module, fault))
    located = result.located
    assert (located.module, located.phase, located.alone) == (module, PHASES[fault], True), located.message
    assert (result.exit_code, result.stage) == ((4, "export") if fault == "export" else (1, "check"))
    assert (located.error is None) == (fault == "export")
    # Only the children along the path, and then the optimizer, the forward pass and the update.
    assert all(module.startswith(each.module) for each in located.tried if each.wrong is not False)
    assert result.metrics["locate_compiles"] <= len(located.tried) + 3
    assert not [each for each in located.tried if each.module.startswith(("blocks.1", "bert.encoder.layer.1"))]


def test_inference_is_located_on_the_batch_that_failed():
    located = run_job(*CONVNET, "locate=true", *planted("block.0", "forward")).located
    assert (located.module, located.type, located.phase, located.error) == (
        "block.0",
        "Conv2d",
        "forward",
        pytest.approx(0.5),
    )


def test_a_fault_of_fusion_names_only_what_encloses_it():
    result = run_job(*CONVNET, *TRAIN, *planted("block", "fusion"))
    assert (result.located.module, result.located.alone, result.located.phase) == ("block", False, "forward")
    assert result.located.message.startswith("no module is wrong alone")
    assert cause(result) == "wrong: no module alone, within Sequential"


def test_a_fault_of_the_optimizer_blames_no_module():
    located = run_job(*CONVNET, *TRAIN, "device=faulty", "device.fault=momentum_dropped").located
    assert (located.module, located.type, located.phase, located.tried) == ("", "optimizer", "update", [])


def test_drift_fails_the_loss_curve_alone_and_no_module_is_guessed():
    job = (*custom("with_dropout"), *TRAIN, "mode.compare_steps=12")
    result = run_job(*job, "device=faulty", "device.fault=drift", "device.factor=1.3")
    assert [result.checks[name].passed for name in ("parity", "update", "loss_curve")] == [True, True, False]
    assert (result.located.module, result.located.phase, result.located.alone) == ("", None, False)
    assert not (result.folder / "repro").exists()
    right = matches(*job, "mode.steps=4")
    assert right.loss_curves["device"] == pytest.approx(right.loss_curves["reference"], rel=1e-4)
    assert (len(right.loss_curves["device"]), right.located) == (12, None)
    assert right.losses == matches(*job, "mode.steps=4", "mode.compare_steps=null").losses


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_race_fails_repeatable_even_within_a_wide_tolerance(mode):
    checks = run_job(*CONVNET, f"mode={mode}", "device=faulty", "device.fault=race", "mode.tolerance=0.2").checks
    assert (checks["parity"].passed, checks["repeatable"].passed) == (True, False)


@pytest.mark.slow
def test_the_command_hints_locates_records_and_leaves_a_reproducer_without_secrets(mlflow, tmp_path):
    private = (
        "device.env.HF_TOKEN=hunter2",
        f"device.options.some_folder={tmp_path}",
        "device.options.api_key=hunter2",
    )
    job = ("--config-dir", str(PLUGINS), *CONVNET, *planted("block.1", "backward"), "mode=train", "hydra.run.dir=out")
    assert "Add locate=true" in command(*job, "tracking=false").stdout
    done = command(*job, *private, "device.env.TUNING=1", "locate=true", "mode.compare_steps=3")
    assert done.returncode == 1
    assert "Located: block.1 (BatchNorm2d) is wrong by itself" in done.stdout
    assert "Locating: block.0 (Conv2d), 1 of 4 in block" in done.stderr
    result = read_result()
    assert cause(read_stored(Path("out/result.json"))) == "wrong: BatchNorm2d (backward)"
    errors = [point.value for point in mlflow.get_metric_history(result["mlflow_run_id"], "located.error")]
    assert (len(errors), errors[-1]) == (2, result["located"]["error"])
    artifacts = {artifact.path for artifact in mlflow.list_artifacts(result["mlflow_run_id"])}
    assert artifacts >= {"located.json", "repro", "loss_curves.png"}

    for file in Path("out/repro").rglob("*.*"):
        assert not [text for text in ("hunter2", str(tmp_path), str(ROOT)) if text.encode() in file.read_bytes()], file
    assert json.loads(Path("out/repro/case.json").read_text())["versions"].keys() >= {"python", "torch", "onnxruntime"}
    expected, actual = (safetensors.torch.load_file(f"out/repro/{name}.safetensors") for name in ("expected", "actual"))
    gradient = "step1/slots/block.1.weight:momentum_buffer"
    assert actual[gradient] == pytest.approx(1.5 * expected[gradient], rel=1e-3)
    failing, mended = reproduce("out"), reproduce("out", "device.fault=null")
    assert (failing.returncode, failing.stdout[:5], mended.returncode) == (1, "FAILS", 0), mended.stdout
    case = json.loads(Path("out/repro/case.json").read_text())
    assert 'device.env.TUNING="1"' in case["overrides"]
    assert {"device.env.HF_TOKEN", "--config-dir"} <= set(case["left_out"])
    assert "also had device.options.some_folder, device.options.api_key, device.env.HF_TOKEN. Give" in mended.stdout
    assert reproduce("out", "device.fault=export").returncode == 4  # another fault than its own
    Path("out/repro/case.json").write_text("{")
    assert reproduce("out").returncode == 4


@pytest.mark.parametrize("member", ["Odd()", "Apply(lambda x: (x + 9).lgamma())"])
@pytest.mark.slow
def test_a_reproducer_brings_the_users_code_for_what_cannot_be_exported(monkeypatch, member):
    name = f"mine{len(member)}"
    Path(f"{name}_helper.py").write_text("def odd(x): return (x + 9).lgamma()")
    Path(f"{name}.py").write_text(
        f"from torch import nn\nfrom {name}_helper import odd\n"
        "class Odd(nn.Module):\n    def forward(self, x): return odd(x)\n"
        "class Apply(nn.Module):\n    def __init__(self, f): super().__init__(); self.f = f\n"
        "    def forward(self, x): return self.f(x)\n"
        f"def make(): return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), {member}))"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    result = run_job("model=custom", f"model.factory={name}.make", "model.input_shape=[4]", *TRAIN)
    assert (result.located.module, result.located.phase) == ("1.1", "forward")
    assert str(Path.cwd()) not in (result.folder / "repro/case.json").read_text()
    done = reproduce(result.folder)
    assert (done.returncode, "cannot export aten.lgamma" in done.stdout) == (1, True), done.stdout
