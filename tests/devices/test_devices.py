import ctypes
import math

import numpy as np
import onnxruntime
import pytest
import torch

import runner
from runner.api.devices import find_device
from runner.devices.onnxruntime import sessions
from runner.errors import JobError
from tests.plugins.networks import Lambda
from tests.plugins.tiny import classifier
from tests.support import custom, matches, passes, run_job

CONVNET = custom("convnet")
SGD = runner.Optimizer("sgd", lr=0.1)
# This one takes none of ONNX's own operators, so it leaves them all to the CPU and connects to nothing.
needs_another_provider = pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(), reason="no such provider"
)


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("exporter", ["fx2onnx", "legacy"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_efficientnet_gn", "test_convnext", "test_nfnet"])
@pytest.mark.slow
def test_timms_test_models_match_with_both_exporters(name, exporter, mode):
    model = ("model=timm", f"model.name={name}", "model.pretrained=false", "batch_size=2")
    result = matches(*model, f"mode={mode}", f"mode.exporter={exporter}", "mode.steps=3")
    assert result.provenance["exporter"] == exporter


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_cpu_below_float32_is_compared_with_the_reference(precision, mode):
    assert (
        matches(*CONVNET, "device=cpu", f"device.precision={precision}", f"mode={mode}").checks["parity"].value > 1e-5
    )


def test_a_gpu_that_is_not_there_is_unavailable():
    result = run_job(*CONVNET, "device=cuda", "device.index=99")
    assert (result.exit_code, result.device.executed_on) == (3, None)
    assert "no GPU 99" in result.message


@pytest.mark.slow
def test_inductor_trains_and_reports_its_graph_breaks():
    inductor = ("device=inductor", "device.backend=cpu", "device.allow_fallback=false")
    assert matches("model=linear", "mode=train", *inductor).checks["no_fallback"].passed
    broken = run_job(*custom("with_graph_break"), *inductor)
    assert (broken.verdict, broken.checks["parity"].passed) == ("failed", True)
    assert "graph break" in broken.checks["no_fallback"].reason


def test_every_compile_of_inductors_is_real(monkeypatch):
    """Dynamo would run a frame eagerly from its ninth shape on. A backend that negates shows which one ran."""
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", staticmethod(negating))
    for size in range(1, 12):
        step = runner.compile(Lambda(lambda x: {"y": x + 1}), {"x": torch.ones(size)}, device="inductor", backend="cpu")
        assert step(x=torch.ones(size))["y"].tolist() == [-2] * size
    with pytest.raises(JobError, match="compiled no part"):
        runner.compile(Lambda(lambda x: {"y": x}), {"x": torch.ones(1)}, device="inductor", backend="cpu")


def negating(graph, _):
    return lambda *inputs: [-y for y in graph(*inputs)]


def test_options_with_dots_in_their_names_reach_the_compiler(monkeypatch):
    given = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda *_, config_patches, **__: given.append(config_patches)
    )
    run_job("model=linear", "device=inductor", "device.options.triton.cudagraphs=true")
    assert given == [{"triton.cudagraphs": True}]
    refused = run_job("model=linear", "device.options.session.disable_cpu_ep_fallback=1")
    assert refused.verdict == "error"
    assert "fallback" in refused.message


@needs_another_provider
def test_state_stays_in_a_providers_own_memory(monkeypatch):
    """The host's memory stands in for a GPU's. The state stays there between steps."""
    monkeypatch.setitem(sessions.MEMORIES, "AzureExecutionProvider", "cpu")
    checks = matches("mode=conformance", "device.providers=AzureExecutionProvider").checks
    assert (checks["resume"].passed, checks["executables"].passed) == (True, True)
    step = runner.compile(*classifier(), device="onnxruntime", optimizer=SGD, providers=["AzureExecutionProvider"])
    before = step.state_dict()["linear.bias"]
    step(classifier()[1])
    step(classifier()[1])
    assert isinstance(step._executable._state["linear.bias"], onnxruntime.OrtValue)
    assert not step.state_dict()["linear.bias"].equal(before)


def unopened(monkeypatch, provider, options, precision=None):
    """None of these providers is here, so only what the device would ask of it can be seen."""
    name = f"{provider}ExecutionProvider"
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [name])
    keys = {"providers": [name], "provider_options": {name: options}, "precision": precision}
    return find_device("onnxruntime", keys)[1]


@pytest.mark.parametrize(
    ("provider", "options", "precision", "arithmetic", "passed_on"),
    [
        ("CUDA", {}, None, "fp32", {"use_tf32": "0"}),
        ("CUDA", {}, "tf32", "tf32", {"use_tf32": "1"}),
        ("CUDA", {"use_tf32": 1}, None, "tf32", {"use_tf32": "1"}),
        ("Tensorrt", {}, None, "tf32", {}),
        ("Tensorrt", {}, "bf16", "bf16", {"trt_bf16_enable": "true"}),
        ("Tensorrt", {"trt_fp16_enable": True}, None, "fp16", {"trt_fp16_enable": "true"}),
        ("QNN", {}, None, "fp16", {}),
        ("QNN", {"backend_type": "cpu"}, "fp32", "fp32", {"backend_type": "cpu"}),
    ],
)
def test_a_provider_is_judged_as_it_computes(monkeypatch, provider, options, precision, arithmetic, passed_on):
    device, given = unopened(monkeypatch, provider, options, precision), []
    assert device.arithmetic == arithmetic
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **_: given.append(a[2]) or 1 / 0)
    exec(device.script({}), script := {})
    for open_session in (device.open_graph, lambda path: script["run"](path, {})):
        with pytest.raises(ZeroDivisionError):
            open_session("model.onnx")
    assert given == [[(f"{provider}ExecutionProvider", passed_on)]] * 2


def test_a_reproducer_gets_no_providers_path_or_secret(monkeypatch):
    script = unopened(monkeypatch, "QNN", {"backend_path": "/opt/qnn.so", "license": "hunter2", "vtcm_mb": 8}).script(
        {}
    )
    assert "[('QNNExecutionProvider', {'vtcm_mb': '8'})]" in script


@needs_another_provider
def test_a_provider_that_copies_its_inputs_when_they_are_bound_sees_each_steps_state(monkeypatch):
    """As those with a memory of their own do."""

    def bind_a_copy(binding, name, device, index, dtype, shape, address):
        content = ctypes.string_at(address, math.prod(shape) * dtype.itemsize)
        binding.bind_cpu_input(name, np.frombuffer(content, dtype).reshape(shape).copy())

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", bind_a_copy)
    matches("model=linear", "mode=train", "device.providers=AzureExecutionProvider")


@needs_another_provider
def test_nodes_that_a_provider_leaves_to_the_cpu_are_reported_and_can_fail_the_run():
    job = ("model=linear", "device.providers=AzureExecutionProvider")
    assert "Gemm on the CPU" in passes(*job).warnings[0]
    assert run_job(*job, "device.allow_fallback=false").message.startswith("no_fallback")


@pytest.mark.parametrize(
    ("override", "verdict", "message"),
    [
        ("device.providers=CPUProvider", "invalid", "Did you mean CPUExecutionProvider"),
        ("device.providers=QNNExecutionProvider", "unavailable", "lacks QNNExecutionProvider"),
        ("device.providers=CUDAExecutionProvider", "unavailable", "install onnxruntime-gpu"),
        ("device.precision=bf16", "invalid", "fp32"),
    ],
)
def test_what_onnxruntime_cannot_do_is_refused(override, verdict, message):
    result = run_job("model=linear", override)
    assert result.verdict == verdict
    assert message in result.message


def test_an_operator_that_cannot_be_lowered_stops_at_export():
    result = run_job(*custom("unexportable"))
    assert (result.verdict, result.stage, result.evidence) == ("error", "export", None)
    assert "aten.lgamma.default in module 'middle'" in result.message
    assert result.message.endswith("The other exporter fails too, so the model's code has to change.")
    assert run_job(*custom("beyond_fx2onnx")).message.endswith("Try mode.exporter=legacy, which exports it.")


@pytest.mark.parametrize(("fault", "message"), [("raise", "RuntimeError: no layout fits"), ("exit", "SystemExit: 0")])
def test_a_compilers_exception_or_exit_is_an_error_in_one_line(fault, message):
    result = run_job("model=linear", "device=faulty", f"device.fault={fault}")
    assert (result.exit_code, result.stage, result.message) == (4, "compile", message)


@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
def test_dropout_is_active_in_training_and_follows_the_seed(device):
    job = (*custom("with_dropout"), f"device={device}", "mode=train", "mode.steps=4", "optimizer.lr=0")
    losses = run_job(*job).losses
    assert len(set(losses)) == 4
    assert run_job(*job).losses == losses
