"""The devices that take the ONNX graph, and a vendor's own on the same base. tests/long has the slower runs."""

import importlib
import json
import re
import sys
import types
import zipfile
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

import runner
from runner.api.devices import find_device
from runner.devices.onnxruntime import providers
from runner.errors import DeviceUnavailable, normalized_message
from runner.executables import archive
from tests.devices.test_torch_device import standalone
from tests.plugins.networks import Lambda
from tests.plugins.tiny import classifier
from tests.support import TINY_RESNET, custom, matches, passes, run_job

LINEAR = ("model=linear", "model.input_shape=[4]", "model.num_classes=3")


@pytest.mark.parametrize("device", ["openvino", "iree"])
@pytest.mark.slow
def test_training_with_dropout_matches_and_its_executable_loads(device):
    job = (*custom("with_dropout"), f"device={device}", "mode=train", "mode.steps=4", "mode.save_executable=true")
    result = matches(*job)
    assert [result.checks[name].passed for name in ("layers", "update", "randomness")] == [True] * 3
    assert passes(f"executable={result.executable}", "mode.steps=4").losses[-1] < result.losses[0]


def test_iree_compiles_once_for_a_file_and_for_all_weights(monkeypatch):
    file = passes(*LINEAR, "device=iree", "mode=compile").executable
    assert any(name.endswith(".vmfb") for name in zipfile.ZipFile(file).namelist())
    monkeypatch.setattr("iree.compiler.compile_str", None)
    matches(f"executable={file}", "model=linear")
    assert matches(*LINEAR, "device=iree", "seed=1", "mode.layers=false").cache_hit


def test_irees_bytes_come_back_without_a_sign():
    assert runner.check(Lambda(torch.Tensor.byte), torch.tensor([1.0, 200.0, 255.0]), device="iree", layers=False)


def test_a_flag_with_dashes_reaches_irees_compiler():
    job = (*LINEAR, "device=iree", "mode=compile")
    passes(*job, "device.options.iree-opt-level=O3")
    assert "'fastest'" in run_job(*job, "device.options.iree-opt-level=fastest").message


def test_a_rebuilt_iree_of_the_same_version_is_asked_again(monkeypatch, tmp_path):
    def compiler(script):
        tool.write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)
        return run_job(*LINEAR, "device=iree", "mode=compile")

    real, tool = (
        Path(importlib.import_module("iree.compiler.tools.binaries").find_tool("iree-compile")),
        tmp_path / "iree-compile",
    )
    monkeypatch.setenv("IREE_TOOL_PATH", str(tmp_path))
    assert compiler(f'exec {real} "$@"').verdict == "passed"
    assert compiler("echo 'error: broken by an edit' >&2; exit 1").message.endswith("broken by an edit")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("device=openvino device.target=NPU", "finds no device NPU"),
        ("device=openvino device.target=NOSUCH mode=compile", "finds no device NOSUCH"),
        ("device=openvino device.index=1", "finds no device CPU.1"),
        ("device=onnxruntime device.providers=QNNExecutionProvider mode=compile", "lacks QNNExecutionProvider"),
        ("device=iree device.target=hip", "driver hip"),
    ],
)
def test_an_absent_target_is_unavailable(keys, message):
    result = run_job(*LINEAR, *keys.split())
    assert (result.exit_code, message in result.message) == (3, True), result.message


def test_openvinos_only_cpu_has_the_index_0():
    matches(*LINEAR, "device=openvino", "device.index=0", "mode.layers=false")


def test_an_npu_is_asked_for_float16_and_refuses_float32(monkeypatch):
    """OpenVINO's own plug-in says what an NPU can do. Only the name is made up, since there is none here."""
    core = type(find_device("openvino", {})[1]._core)
    real = core.get_property
    monkeypatch.setattr(core, "get_property", lambda *a: "An NPU" if a[2] == "FULL_DEVICE_NAME" else real(*a))
    device = find_device("openvino", {"target": "NPU"})[1]
    assert device.arithmetic == "fp16"
    assert "'NPU', {'INFERENCE_PRECISION_HINT': 'f16'}" in device.script({})
    with pytest.raises(DeviceUnavailable, match="this NPU has no fp32"):
        find_device("openvino", {"target": "NPU", "precision": "fp32"})


def test_an_option_cannot_change_openvinos_precision_unseen():
    result = run_job(*LINEAR, "device=openvino", "device.options.INFERENCE_PRECISION_HINT=bf16")
    assert result.verdict == "invalid"
    assert "Set device.precision" in result.message


@pytest.mark.parametrize("device", ["openvino", "iree"])
def test_a_device_without_float64_runs_such_a_model_in_float32_and_says_so(device, caplog):
    model, sample = torch.nn.Linear(4, 2).double(), torch.randn(3, 4).double()
    assert runner.check(model, sample, device=device, layers=False).evidence == "matched"
    assert "cast from float64 to float32" in caplog.text


@pytest.mark.parametrize(
    "optimizer", [{"name": "sgd", "lr": 0.01}, {"name": "adamw", "lr": 0.01, "max_grad_norm": 1.0}]
)
def test_a_float64_model_trains_in_float64_on_onnxruntime(optimizer):
    layers = torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2)
    model, sample = torch.nn.Sequential(*layers).double(), torch.randn(6, 4).double()
    assert runner.check(model, sample, device="onnxruntime", optimizer=optimizer).evidence == "matched"
    with runner.compile(model, sample, device="onnxruntime") as step:
        torch.testing.assert_close(step(sample), model(sample), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("device", "package"), [("openvino", "openvino"), ("iree", "iree-base-compiler")])
def test_a_missing_extra_says_what_to_install(monkeypatch, device, package):
    monkeypatch.setattr("runner.host.imports.importlib.util.find_spec", lambda name: None)
    result = run_job(*LINEAR, f"device={device}")
    assert result.exit_code == 3
    assert f"pip install {package}" in result.message


@pytest.mark.slow
def test_each_device_gets_its_own_rewrites():
    def outputs_of_pooling(device):
        job = (*TINY_RESNET, f"device={device}", "mode=compile", "mode.target=train")
        nodes = onnx.load(passes(*job).folder / "compile/train/step.onnx").graph.node
        return [len(node.output) for node in nodes if node.op_type == "MaxPool"]

    assert (outputs_of_pooling("openvino"), outputs_of_pooling("onnxruntime")) == ([1], [2])


@pytest.mark.slow
def test_irees_error_is_reduced_to_one_operator(monkeypatch):
    strided = types.ModuleType("strided")
    exec(
        "from torch.nn import *\ndef make(): return Sequential(Conv2d(1, 2, 1), Conv2d(2, 2, 3, 2, 1), Flatten())",
        vars(strided),
    )
    monkeypatch.setitem(sys.modules, "strided", strided)
    job = ("model=custom", "model.factory=strided.make", "model.input_shape=[1,4,4]", "mode=train", "locate=true")
    result = run_job(*job, "device=iree")
    assert re.match(
        r"Iree cannot compile ConvTranspose in module '1' \(backward, .+\): failed to legalize", result.message
    )
    assert (result.located.module, result.located.phase, result.located.operator) == ("1", "backward", "ConvTranspose")
    assert [node.op_type for node in onnx.load(result.folder / "repro/standalone/model.onnx").graph.node] == [
        "ConvTranspose"
    ]
    assert "failed to legalize" in standalone(result.folder).stderr


def test_a_wrong_fusion_is_reduced_to_its_group_and_reproduced_without_runner():
    model = ("model=custom", "model.factory=tests.plugins.reported.wrong_fusion_beside_a_mask")
    result = run_job(*model, "mode.exporter=legacy", "locate=true")
    assert (result.located.operator, result.warnings) == ("Pow + ReduceMean + Add + Sqrt + Div + Mul", [])
    assert standalone(result.folder).returncode == 1
    unfused = "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(0)\n    session ="
    assert standalone(result.folder, lambda text: text.replace("session =", unfused)).returncode == 0


def test_like_errors_of_different_models_have_one_cause():
    first = "X cannot compile Conv in module 'a' (forward, a.py:1): node Conv_12.0 has [2, 3] and tensor<2x3xf32>"
    second = "X cannot compile Conv in the top module (backward): node Conv_7 has [4,5,6] and tensor<4x5x6xf32>"
    assert normalized_message(first) == normalized_message(second)


def test_provider_options_reach_their_provider(monkeypatch):
    given, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: given.append(a[2]) or session(*a, **k))
    matches(*LINEAR, "device.provider_options.CPUExecutionProvider.use_arena=false")
    assert given[0] == [("CPUExecutionProvider", {"use_arena": "0"})]
    assert run_job(*LINEAR, "device.provider_options.CUDAExecutionProvider.device_id=1").verdict == "invalid"


def test_a_plug_in_library_is_registered_and_its_device_is_chosen(monkeypatch):
    """No plug-in offers a device on this machine, so the CPU's own stands for one."""
    Path("libplugin.so").write_text("not a library")
    assert "cannot load the provider library" in run_job(*LINEAR, "device.provider_libraries=libplugin.so").message
    assert run_job(*LINEAR, "device.provider_libraries=absent.so").verdict == "invalid"
    registered = []
    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", lambda *a: registered.append(a))
    matches(*LINEAR, "device.provider_libraries=libplugin.so", "mode=train")
    assert registered == [("libplugin", str(Path("libplugin.so").absolute()))]
    absent = run_job(*LINEAR, "device.provider_libraries=libplugin.so", "device.providers=NewExecutionProvider")
    assert absent.exit_code == 3
    assert "offers no device" in absent.message
    providers.register.cache_clear()


def test_an_executable_never_chooses_a_library(monkeypatch):
    with runner.compile(*classifier(), device="onnxruntime") as step:
        step.save("model.exec")
    manifest = archive.unpack(Path("model.exec"), Path("files"))
    manifest["device"]["keys"]["provider_libraries"] = ["evil"]
    archive.pack(Path("model.exec"), json.loads(json.dumps(manifest)), Path("files"))
    monkeypatch.setattr(providers, "register", None)
    passes("executable=model.exec")
    runner.load("model.exec").close()
