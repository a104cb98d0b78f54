"""`model.quantize`, and models that arrive quantized. test_quantized_faults.py has the wrong devices."""

import collections
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import runner
from runner.errors import DeviceUnavailable, InvalidInput
from tests.models.hf.support import tiny
from tests.plugins.quantized import EXACT, HAS_VNNI, cnn, mlp, with_fake_quantize, with_torchao
from tests.support import colour_folders, matches, passes, run_job

ROWS, IMAGES = (2, 3, 64), (4, 3, 8, 8)
ON_ORT = {"device": "onnxruntime", "options": EXACT}
ORT_KEYS = ("device=onnxruntime", "device.options.session.x64quantprecision=1")
CNN = ("model=custom", "model.factory=tests.plugins.quantized.cnn", "model.input_shape=[3,8,8]", "batch_size=4")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matched(model, shape, **keys):
    checked = runner.check(model, torch.randn(shape), **keys)
    assert checked.evidence == "matched", checked
    assert checked
    return checked


def kernels_of_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(path, options)
    return collections.Counter(
        node.op_type for node in onnx.load("optimized.onnx", load_external_data=False).graph.node
    )


@pytest.mark.parametrize(
    ("recipe", "kernel", "cost"),
    [("int8", "MatMulInteger", 0.01), ("int8_weights", "MatMulNBits", 0.006), ("int4_weights", "MatMulNBits", 0.1)],
)
def test_a_recipe_runs_in_the_runtimes_own_kernels_and_costs_what_its_bits_do(recipe, kernel, cost):
    checked = matched(mlp(), ROWS, quantize=recipe, folder="out", **ON_ORT)
    assert kernels_of_onnxruntime("out/compile/infer/step.onnx")[kernel] == 3
    assert cost / 2 < checked.quantization["output_error"] < 2 * cost
    errors = [each["error"] for each in checked.quantization["layers"]]
    assert {each["module"] for each in checked.quantization["layers"]} == {"0", "2", "4"}
    assert errors == sorted(errors, reverse=True)


def test_fp8_has_three_bits_of_mantissa():
    assert 0.03 < matched(mlp(), ROWS, quantize="fp8", **ON_ORT).quantization["output_error"] < 0.12


def test_convolutions_in_int8_become_integer_kernels():
    matched(cnn(), IMAGES, quantize="int8", folder="out", **ON_ORT)
    kernels = kernels_of_onnxruntime("out/compile/infer/step.onnx")
    assert (kernels["QLinearConv"], kernels["QGemm"], kernels["Conv"], kernels["FusedConv"]) == (2, 1, 0, 0)


@pytest.mark.skipif(not HAS_VNNI, reason="OpenVINO's integer kernels saturate without VNNI")
def test_openvino_has_integer_kernels_for_them_too():
    matched(cnn(), IMAGES, quantize="int8", device="openvino", folder="out")
    compiled = sys.modules["openvino"].Core().compile_model("out/compile/infer/step.onnx", "CPU")
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    types = [each["runtimePrecision"].astype(str) for each in nodes if each["layerType"].astype(str) == "Convolution"]
    assert types == ["u8", "u8"]


@pytest.mark.skipif(HAS_VNNI, reason="with VNNI no sum saturates")
@pytest.mark.parametrize("device", ["onnxruntime", "openvino"])
def test_a_failure_without_vnni_names_that(device, caplog):
    assert not runner.check(cnn(), torch.randn(IMAGES), quantize="int8", device=device)
    assert "This CPU lacks VNNI" in caplog.text


def test_the_bias_of_a_dead_channel_fits_into_the_sum():
    model = cnn()
    model[0].weight.data[0], model[0].bias.data[0] = 1e-12, 3.0
    assert matched(model, IMAGES, quantize="int8", **ON_ORT).quantization["layers"][0]["error"] < 0.03


def test_the_layer_that_loses_most_comes_first():
    model = mlp()
    model[2].weight.data[:, ::32] *= 100  # outliers, on inputs that are always zero
    model[0].weight.data[::32], model[0].bias.data[::32] = 0, 0
    worst, next_worst, _ = matched(model, ROWS, quantize="int8_weights", **ON_ORT).quantization["layers"]
    assert (worst["module"], worst["error"] > 10 * next_worst["error"]) == ("2", True)


@pytest.mark.parametrize("recipe", ["int8", "int4_weights", with_torchao, "tests.plugins.quantized.with_torchao"])
def test_torchaos_eager_kernels_are_a_device(recipe):
    assert matched(mlp(), ROWS, quantize=recipe, device="cpu").checks["quantizer"].passed


@pytest.mark.parametrize("prepare", [with_torchao, with_fake_quantize])
def test_a_model_that_arrives_quantized(prepare):
    prepare(model := mlp())
    assert matched(model, ROWS, folder="out", **ON_ORT).quantization == {}  # there is no float model
    graph = onnx.load("out/compile/infer/step.onnx", load_external_data=False).graph
    assert "DequantizeLinear" in {node.op_type for node in graph.node}


@pytest.mark.slow
@pytest.mark.skipif(not HAS_VNNI, reason="ONNX Runtime cannot give this graph exact kernels")
def test_a_graph_that_torchao_has_converted():
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    x, quantizer = torch.randn(IMAGES), x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(cnn(), (x,)).module(), quantizer)
    observed(x)
    matched(quantize_pt2e.convert_pt2e(observed), IMAGES, folder="out", device="onnxruntime")
    assert kernels_of_onnxruntime("out/compile/infer/step.onnx")["QLinearConv"]


def test_the_callers_model_stays_in_float():
    matched(model := mlp(), ROWS, quantize=with_torchao, **ON_ORT)
    assert [type(x) for x in model.parameters()] == [nn.Parameter] * 8


def test_onnxruntime_really_drops_one_of_two_quantizers_in_a_row():
    class Twice(nn.Module):
        def forward(self, x):
            coarse = torch.fake_quantize_per_tensor_affine(x, 0.25, 128, 0, 255)
            return torch.fake_quantize_per_tensor_affine(coarse, 0.02, 128, 0, 255)

    checked = runner.check(Twice(), torch.randn(32, 32), **ON_ORT)
    assert (checked.checks["parity"].passed, checked.provenance.at_fault) == (False, "device")
    matched(Twice(), (32, 32), device="onnxruntime", options={"session.disable_double_qdq_remover": 1})


@pytest.mark.slow
def test_both_accuracies_are_shown_and_only_min_accuracy_makes_the_cost_fail():
    keys = (*ORT_KEYS, *CNN, "model.num_classes=3", "data=images", f"data.path={colour_folders('photos')}")
    passes(*keys, "mode=train", "mode.epochs=8", "optimizer=adamw", "optimizer.lr=0.01", "mode.layers=false")
    [weights] = Path().glob("*/weights.safetensors")
    keys = (*keys, f"model.checkpoint={weights}", "mode.min_accuracy=0.9")
    result = matches(*keys, "model.quantize=int8")
    assert (result.metrics["top1_accuracy"], result.metrics["float_top1_accuracy"]) == (1, 1)
    assert result.quantization["top1_agreement"] == 1
    assert 3 < result.metrics["float_weights_mb"] / result.metrics["weights_mb"] < 4
    ruined = (*keys[:-1], "model.quantize=tests.workload.test_quantizing.ruinous")
    assert matches(*ruined).metrics["top1_accuracy"] < 0.5
    assert run_job(*ruined, keys[-1]).message.startswith("accuracy: top-1 accuracy is 33.33%")


def ruinous(model):
    model[-1].bias[0] = 100
    with_torchao(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "recipe"), [(ORT_KEYS, "int8"), (ORT_KEYS, "int4_weights"), (["device=cpu"], "int8")]
)
def test_generation(device, recipe):
    result = matches(*tiny("llama", *device, "mode=generate", "mode.steps=3", f"model.quantize={recipe}"))
    assert 0 < result.quantization["output_error"] < 0.5


@pytest.mark.parametrize("recipe", ["int8", "int8_weights"])
def test_an_executable_keeps_its_codes(recipe):
    keys = (*ORT_KEYS, *CNN, f"model.quantize={recipe}")
    saved = matches(*keys, "mode.save_executable=true")
    alone = passes(*ORT_KEYS, f"executable={saved.folder / 'model.exec'}")
    assert alone.predictions[0]["top5"] == saved.predictions[0]["top5"]
    matches(*keys, f"executable={saved.folder / 'model.exec'}")


@pytest.mark.slow
def test_the_cache_tells_recipes_apart():
    def hit(recipe):
        return matches(*ORT_KEYS, *CNN, "cache_dir=cache", "mode.layers=false", f"model.quantize={recipe}").cache_hit

    assert [hit(recipe) for recipe in ("null", "int8", "int8_weights", "int8")] == [False, False, False, True]


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (mlp, {"quantize": "int_8"}, "neither a recipe nor a dotted path.*int8"),
        (mlp, {"quantize": "int8", "optimizer": {"name": "sgd", "lr": 0.1}}, "for inference and generation"),
        (mlp, {"quantize": lambda model: None}, "finds nothing to quantize"),
        (mlp, {"quantize": lambda model: 1 / 0}, "the function of model.quantize fails"),
        (lambda: nn.LayerNorm(64), {"quantize": "int4_weights"}, "finds nothing to quantize"),
    ],
)
def test_what_is_refused(model, keys, message):
    with pytest.raises(InvalidInput, match=message):
        runner.check(model(), torch.randn(ROWS), device="cpu", **keys)


def test_without_torchao_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(DeviceUnavailable, match="pip install torchao"):
        runner.check(mlp(), torch.randn(ROWS), device="cpu", quantize="int8")
