"""One wrong device and one wrong quantizer for each kind of fault. benchmarks/quantization has many more."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import runner
from runner.checks import quantizer
from runner.devices.onnxruntime import OnnxRuntime
from runner.export.graph import origin_of
from runner.quantization.unpacking import unpack

torchao = pytest.importorskip("torchao.quantization")

WIDTH, LAYER = 32, "2"
PAIRS_SWAPPED = np.arange(WIDTH) ^ 1
NO_SATURATION = {"session.x64quantprecision": 1}  # without VNNI, the integer kernels would really saturate


def check(recipe, device=OnnxRuntime):
    torch.manual_seed(0)
    if recipe == "cnn":
        convolutions = [nn.Conv2d(8, 8, 3) for _ in range(3)]
        model = nn.Sequential(convolutions[0], nn.ReLU(), *convolutions[1:])
        recipe, x = "int8", torch.randn(2, 8, 10, 10)
    else:
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8))
        x = torch.randn(16, WIDTH)
    options = {} if device == "cpu" else NO_SATURATION
    return runner.check(model.eval(), x, device=device, quantize=recipe, options=options)


def with_edit(edit):
    class Wrong(OnnxRuntime):
        def open_graph(self, path, profile_in=None):
            model, edited = onnx.load(path), path.with_name("edited.onnx")
            edit(model.graph)
            onnx.save(model, edited)
            return super().open_graph(edited, profile_in)

    return Wrong


def stored(name, change, source=LAYER):
    """The layer's tensor becomes a function of that of `source`."""

    def edit(graph):
        tensors = {each.name: each for each in graph.initializer}
        values, own = numpy_helper.to_array(tensors[f"state/{source}.{name}"]), f"state/{LAYER}.{name}"
        tensors[own].CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), own))

    return edit


def last_node(graph, operator):
    nodes = [(n, node) for n, node in enumerate(graph.node) if node.op_type == operator]
    return [(n, node) for n, node in nodes if origin_of(node).module == LAYER][-1]


def other_axis(graph):
    [axis] = last_node(graph, "DequantizeLinear")[1].attribute
    axis.i = 1 - axis.i


def rounding_down(graph):
    position, node = last_node(graph, "QuantizeLinear")
    graph.initializer.append(numpy_helper.from_array(np.array(0.5, np.float32), "half"))
    graph.node.insert(position, helper.make_node("Sub", [node.input[0], "half_step"], ["lowered"]))
    graph.node.insert(position, helper.make_node("Mul", [node.input[1], "half"], ["half_step"]))
    node.input[0] = "lowered"


def saturating(graph):
    position, node = last_node(graph, "MatMulInteger")
    graph.initializer.append(numpy_helper.from_array(np.array(2**16 - 1, np.int32), "largest"))
    graph.node.insert(position + 1, helper.make_node("Min", ["sums", "largest"], [node.output[0]]))
    node.output[0] = "sums"


DEVICES = {
    "scale": ("fp8", stored("weight_scale", lambda x: x * 1.02)),
    "shared scale": ("cnn", stored("output_scale", lambda x: x, source="1")),
    "zero point": ("int8", stored("weight_zero_point", lambda x: x + 1)),
    "axis": ("int8_weights", other_axis),
    "rounding": ("cnn", rounding_down),
    "nibbles": ("int4_weights", stored("weight_codes", lambda x: x[:, PAIRS_SWAPPED])),
    "saturation": ("int8", saturating),
}


@pytest.mark.parametrize("recipe", ["cnn", "int8"])
def test_integer_kernels_without_a_fault_pass(recipe):
    checked = check(recipe)
    assert checked
    assert checked.checks["layers"].passed


@pytest.mark.parametrize("fault", DEVICES)
def test_a_wrong_device_is_caught_at_its_layer(fault):
    recipe, edit = DEVICES[fault]
    checks = check(recipe, with_edit(edit)).checks
    assert checks["quantizer"].passed
    assert checks["layers"].passed is False
    assert checks["layers"].reason.startswith(f"{LAYER} (")


CONFIGS = {
    "int4": torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(WIDTH)),
    "fp8": torchao.Float8WeightOnlyConfig(set_inductor_config=False),
}


def quantizer_check(number_format, change):
    """`change` gets the layer's quantized weight, and its float weight in steps."""
    in_float = nn.Sequential(nn.Identity(), nn.Identity(), nn.Linear(WIDTH, WIDTH))
    nn.init.normal_(in_float[2].weight, generator=torch.Generator().manual_seed(0))
    torchao.quantize_(model := copy.deepcopy(in_float), CONFIGS[number_format])
    with torch.no_grad():
        change(model[2].weight, in_float[2].weight / model[2].weight.scale)
    return quantizer.check(unpack(model), in_float).check


def by_columns(weight, steps):
    weight.qdata.copy_((steps * weight.scale / weight.scale.T).round().clamp(-8, 7))


QUANTIZERS = [
    ("int4", "1.02 times", lambda weight, steps: weight.scale.mul_(1.02)),
    ("fp8", "1.02 times", lambda weight, steps: weight.scale.mul_(1.02)),
    ("int4", "scales are not", lambda weight, steps: weight.scale.copy_(weight.scale.roll(1))),
    ("int4", "zero point", lambda weight, steps: weight.zero_point.add_(1)),
    ("int4", "each input", by_columns),
    ("int4", "towards zero", lambda weight, steps: weight.qdata.copy_(steps.trunc())),
    ("int4", "swapped", lambda weight, steps: weight.qdata.copy_(weight.qdata[:, PAIRS_SWAPPED])),
]


@pytest.mark.parametrize(("number_format", "complaint", "change"), QUANTIZERS)
def test_a_wrong_quantizer_is_caught_at_its_layer(number_format, complaint, change):
    found = quantizer_check(number_format, change)
    assert found.passed is False
    assert found.reason.startswith(f"{LAYER}: ")
    assert complaint in found.reason


def test_a_quantizer_may_make_up_for_one_codes_error_in_the_next():
    def carry_errors(weight, steps):
        sums = steps.cumsum(1).round()
        weight.qdata.copy_(sums.diff(prepend=torch.zeros(WIDTH, 1)).clamp(-8, 7))

    found = quantizer_check("int4", carry_errors)
    assert found.passed
    assert "GPTQ" in found.notes[0]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_quantizer_may_move_scales_between_layers_first(in_place):
    def smoothed(model):
        factors = torch.linspace(0.5, 2, WIDTH)
        model[2].bias.mul_(factors)
        for layer, factor in ((model[2], factors[:, None]), (model[3], 1 / factors)):
            if in_place:
                layer.weight.mul_(factor)
            else:
                layer.weight = nn.Parameter(layer.weight * factor)
        torchao.quantize_(model, CONFIGS["int4"])

    found = check(smoothed, "cpu").checks["quantizer"]
    assert found.passed
    assert "1 weights" in found.reason
    assert "changed them" in found.notes[0]
