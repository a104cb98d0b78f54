"""`layers` names each wrong layer and its phase, and no other."""

import pytest

from runner.checks.layers import comparing
from runner.storage.results import read_tensors
from tests.checks.support import FORMATS, TRAIN, awkward, blamed, planted, simulated
from tests.plugins.simulated import Simulated
from tests.support import TINY_RESNET, custom, matches, run_job


@pytest.mark.parametrize("arithmetic", FORMATS)
@pytest.mark.parametrize(
    ("kind", "module", "operator", "phase"),
    [
        ("scale of an output", "twice", "addmm", "forward"),
        ("scale of a gradient", "twice", "mm", "backward"),
        ("scale of a gradient", "attention.key", "mm", "backward"),
        ("scale of a sum", "attention", "_softmax", "forward"),
        ("scale of their gradients", "attention", "_softmax_backward_data", "backward"),
        ("scale of a sum", "block", "add_", "forward"),
        ("scale of a gradient", "", "tanh_backward", "backward"),
        ("scale of their gradients", "", "_log_softmax_backward_data", "backward"),
        ("tail: last term", "attention", "bmm", "forward"),
        ("coarser format, forward", "first", "addmm", "forward"),
    ],
)
def test_a_small_fault_is_found_in_its_layer_alone(kind, module, operator, phase, arithmetic):
    result = run_job(*TRAIN, *awkward("model"), *planted(kind, module, operator, arithmetic))
    assert (result.exit_code, result.evidence) == (1, "ran")
    module = "(loss)" if "log_softmax" in operator else module  # which this model computes itself
    assert (module, phase) in blamed(result)
    assert {name for name, _ in blamed(result)} == {module}
    assert ("layers: the loss " if module == "(loss)" else f"layers: {module or 'the model'} (") in result.message


@pytest.mark.parametrize("arithmetic", FORMATS)
@pytest.mark.parametrize("model", [awkward("model"), awkward("recomputing"), TINY_RESNET], ids=lambda each: each[1])
@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
@pytest.mark.slow
def test_a_correct_device_passes(arithmetic, model, mode):
    layers = matches(*mode, *model, *simulated(arithmetic)).checks["layers"]
    assert layers.passed
    assert layers.largest_error < layers.widest_limit


def test_a_fault_in_a_recomputed_block_is_found():
    result = run_job(*TRAIN, *awkward("recomputing"), *planted("scale of a gradient", "block.linear", "mm"))
    assert blamed(result) == {("block.linear", "backward")}


def test_inference_is_checked_too():
    result = run_job(*TINY_RESNET, *planted("scale of an output", "layer1.0.conv1", "convolution", "bf16"))
    assert blamed(result) == {("layer1.0.conv1", "forward")}


def test_one_run_names_every_wrong_layer(monkeypatch):
    def compile_wrongly(device, step, folder, right=Simulated.compile):
        step.model.twice.register_forward_hook(lambda module, inputs, y: y * 1.001)
        step.model.head.weight.register_hook(lambda gradient: gradient * 1.001)
        return right(device, step, folder)

    monkeypatch.setattr(Simulated, "compile", compile_wrongly)
    layers = run_job(*TRAIN, *awkward("model"), *simulated("fp32")).checks["layers"]
    lines = [layers.reason, *layers.notes]
    assert {line.split(":")[0] for line in lines if "(Linear)" in line} == {
        *("twice (Linear) forward", "twice (Linear) backward", "head (Linear) backward")
    }


def test_in_parts_the_same_tensors_get_the_same_verdicts(monkeypatch):
    def verdicts(result):
        return sorted((row["tensor"], row["result"]) for row in read_tensors(result.folder) if row["check"] == "layers")

    job = (*TRAIN, *awkward("model"), *planted("scale of a gradient", "attention.key", "mm"))
    whole = run_job(*job)
    monkeypatch.setattr(comparing, "total_bytes", lambda: 8000 * comparing.BYTES_PER_ELEMENT)
    parts = run_job(*job)
    assert "parts, to fit the memory" in parts.checks["layers"].notes[-1]
    assert verdicts(parts) == verdicts(whole)


def refusing_taps(monkeypatch, error, beyond):
    def refuse(device, step, folder, right=Simulated.compile):
        if folder.name == "layers" and sum(p.numel() for p in step.model.parameters(recurse=False)) >= beyond:
            raise error
        return right(device, step, folder)

    monkeypatch.setattr(Simulated, "compile", refuse)


@pytest.mark.parametrize("refusal", ["Out of memory on tile 3", "too many graph outputs"])
def test_a_device_that_refuses_the_program_gets_smaller_parts(monkeypatch, refusal):
    refusing_taps(monkeypatch, RuntimeError(refusal), beyond=6000)
    layers = matches(*TRAIN, *awkward("model"), *simulated("fp32")).checks["layers"]
    assert layers.passed is True
    assert "parts" in layers.notes[-1]


def test_a_tapped_program_that_does_not_compile_fails_the_job_after_its_steps(monkeypatch):
    refusing_taps(monkeypatch, RuntimeError("too many outputs"), beyond=0)
    result = run_job(*TRAIN, *awkward("model"), *simulated("fp32"))
    assert (result.exit_code, result.evidence) == (1, "ran")
    assert (result.checks["layers"].passed, len(result.losses)) == (None, 3)
    assert "too many outputs" in result.checks["layers"].reason
    assert any("layers was not run" in warning for warning in result.warnings)


def test_it_can_be_skipped():
    layers = matches(*TRAIN, *custom("convnet"), *simulated("fp32"), "mode.layers=false").checks["layers"]
    assert (layers.passed, layers.reason) == (None, "mode.layers=false")


@pytest.mark.parametrize("exporter", ["fx2onnx", "legacy"])
def test_a_real_compiler_passes_within_float32s_floor(exporter):
    layers = matches(*TRAIN, *awkward("model"), f"mode.exporter={exporter}").checks["layers"]
    assert layers.passed is True
    assert layers.largest_error < 1e-5
    assert layers.median_limit < 3e-4


def test_locate_follows_a_fault_that_parity_cannot_see():
    fault = planted("scale of a weight", "block.0", "convolution_backward", "bf16")
    result = run_job(*TRAIN, *custom("convnet"), *fault, "locate=true")
    assert result.checks["parity"].passed
    assert (result.located.module, result.located.phase, result.located.alone) == ("block.0", "backward", True)
    assert (result.folder / "repro" / "repro.py").exists()


def test_near_ties_in_a_maximum_do_not_widen_a_float32_limit():
    job = (*awkward("pooling_near_ties"), *TRAIN)
    assert matches(*job, "device=onnxruntime").checks["layers"].widest_limit < 1e-3
    wrong = run_job(*job, *planted("scale of their gradients", "pool", "max_pool2d_with_indices_backward"))
    assert blamed(wrong) == {("pool", "backward")}


@pytest.mark.slow
def test_a_running_sum_in_half_precision_is_no_fault():
    """Where the CPU lacks float16, torch adds each sample's gradient to a half-precision sum."""
    job = (*TINY_RESNET, "data=synthetic", "device=cpu", "device.precision=fp16", "mode=train", "mode.steps=2")
    assert matches(*job).checks["layers"].passed


def test_a_view_of_a_parameter_needs_no_gradient_in_inference():
    assert matches(*awkward("with_a_class_token")).checks["layers"].passed
