"""`device.file`, with files from torch's exporters and ONNX Runtime's quantizer."""

import os
from pathlib import Path

import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import runner
from runner.devices.onnxruntime import OnnxRuntime
from runner.errors import InvalidInput
from runner.onnx_file import reading
from tests.plugins.quantized import EXACT, cnn, mlp
from tests.support import matches, plan

FILE = "model/model.onnx"
U8 = {"activation_type": quantization.QuantType.QUInt8}

pytestmark = pytest.mark.filterwarnings("ignore:You are using the legacy TorchScript")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    Path("model").mkdir()


def exported(network=cnn, shape=(4, 3, 8, 8), **keys):
    model, x = network(), torch.randn(shape)
    torch.onnx.export(model, (x,), FILE, **{"dynamo": False, "input_names": ["pixels"], "output_names": ["y"], **keys})
    return model, x


def check(model, x, device="onnxruntime", **keys):
    return runner.check(model, x, device=device, file=FILE, **{"options": EXACT, **keys})


def quantize(x, **keys):
    class Batches(quantization.CalibrationDataReader):
        batches = iter([{"pixels": x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(FILE, FILE, Batches(), **U8, **keys)


def edit(change):
    change(model := onnx.load(FILE, load_external_data=False))
    Path(FILE).write_bytes(model.SerializeToString())


@pytest.mark.parametrize("keys", [{}, {"dynamic_axes": {"pixels": {0: "n"}}}, {"keep_initializers_as_inputs": True}])
@pytest.mark.parametrize("device", ["onnxruntime", "openvino"])
def test_a_file_matches_its_model(device, keys):
    checked = check(*exported(**keys), device, options={})
    assert (checked.evidence, checked.checks["layers"].passed, checked.quantization) == ("matched", None, {})


@pytest.mark.slow
def test_a_file_of_torchs_new_exporter_with_its_data_beside_it():
    model, x = exported(dynamo=True, external_data=True)
    assert Path(f"{FILE}.data").stat().st_size
    assert check(model, x).evidence == "matched"


def test_it_is_the_file_that_runs():
    model, x = exported()
    model[5].weight.data[0] *= 1.01
    checked = check(model, x, locate=True)
    assert checked.checks["parity"].passed is False
    assert "The fault is in the file, not in the device" in checked.message


def test_a_job_has_top5_and_never_takes_the_file_from_the_cache():
    model, _ = exported()
    torch.save(model.state_dict(), "weights.pt")
    keys = ("model=custom", "model.factory=tests.plugins.quantized.cnn", "model.input_shape=[3,8,8]", "batch_size=4")
    keys += ("device=onnxruntime", "model.checkpoint=weights.pt", "cache_dir=cache")
    own, of_file = matches(*keys), matches(*keys, f"device.file={FILE}")
    assert (of_file.checks["top5"].passed, of_file.cache_hit) == (True, False)
    assert of_file.metrics["weights_mb"] == pytest.approx(own.metrics["weights_mb"], rel=0.2)


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize(
    "keys",
    [{"per_channel": True}, {"quant_format": quantization.QuantFormat.QOperator, "op_types_to_quantize": ["Conv"]}],
)
def test_a_quantized_file_is_judged_by_its_nodes_and_its_cost_is_reported(keys, opset):
    model, x = exported(opset_version=opset)
    quantize(x, **keys)
    checked = check(model, x)
    assert (checked.evidence, checked.checks["layers"].passed) == ("matched", True)
    assert checked.checks["layers"].limit < 1e-3 < checked.quantization["output_error"] < 0.05


def test_a_dynamically_quantized_file():
    model, x = exported(mlp, (2, 3, 64))
    quantization.quantize_dynamic(FILE, FILE)
    checked = check(model, x)
    assert (checked.evidence, checked.checks["layers"].judged) == (
        "matched",
        4,
    )  # the codes of three inputs, and the output


class WrongScale(OnnxRuntime):
    def open_graph(self, path):
        model = onnx.load(path)
        producers = {name: node for node in model.graph.node for name in node.output}
        weight = producers[[node for node in model.graph.node if node.op_type == "Conv"][1].input[1]]
        scale = next(x for x in model.graph.initializer if x.name == weight.input[1])
        scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * 1.02, scale.name))
        onnx.save(model, path)
        return super().open_graph(path)


def test_a_scale_that_the_device_has_2_percent_off_is_found_at_its_node():
    model, x = exported()
    quantize(x)
    reason = check(model, x, WrongScale).checks["layers"].reason
    assert reason.endswith("after the node /3/conv/Conv")


def test_an_operator_without_a_definition_is_refused():
    model, x = exported()
    quantize(x, quant_format=quantization.QuantFormat.QOperator)
    with pytest.raises(InvalidInput, match=r"QLinearAdd, which ONNX does not define.*QDQ"):
        check(model, x)


class Two(nn.Module):
    def forward(self, x, y):
        return x - y, x * y


def test_names_count_before_positions():
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    torch.onnx.export(Two(), (x, y), FILE, dynamo=False, input_names=["x", "y"])
    assert check(Two(), {"y": y, "x": x})
    assert check(Two(), (x, y))


@pytest.mark.parametrize(
    ("model", "sample", "message"),
    [
        (cnn, torch.ones(2, 3, 8, 8), r"input pixels is float32\[4, 3, 8, 8\], but .*\[2, 3, 8, 8\]. Try batch_size=4"),
        (nn.Identity, torch.ones(4, 3, 8, 8).double(), "input pixels is float32.* is float64"),
        (nn.Flatten, torch.ones(4, 3, 8, 8), r"output y is float32\[4, 10\], but .*\[4, 192\]"),
        (Two, {"x": torch.ones(4, 3, 8, 8), "y": torch.ones(1)}, "lacks the model's input y. It has pixels"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(model, sample, message):
    exported()
    with pytest.raises(InvalidInput, match=message):
        check(model(), sample)


def test_an_input_that_the_job_lacks_is_named():
    torch.onnx.export(Two(), (x := torch.ones(2), x + 1), FILE, dynamo=False, input_names=["x", "token_type_ids"])
    with pytest.raises(InvalidInput, match="takes the input token_type_ids"):
        check(nn.Tanh(), x)


def elsewhere(location):
    tensor = onnx.TensorProto(name="secret", dims=[4], data_type=onnx.TensorProto.UINT8, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value=location)
    return tensor


def in_a_branch(model, tensor):
    branch = helper.make_graph([helper.make_node("Constant", [], ["c"], value=tensor)], "branch", [], [])
    model.graph.node.append(helper.make_node("If", ["y"], ["z"], then_branch=branch, else_branch=branch))


HIDING = [
    lambda model, tensor: model.graph.initializer.append(tensor),
    lambda model, tensor: model.graph.sparse_initializer.add(values=tensor),
    in_a_branch,
]


@pytest.mark.parametrize("hide", HIDING)
@pytest.mark.parametrize("location", ["../secret", "link", "up/secret", "absolute"])
def test_nothing_outside_its_folder_is_read(location, hide):
    model, x = exported()
    Path("secret").write_text("mine")
    Path("model/link").symlink_to("../secret")
    Path("model/up").symlink_to("..")
    edit(lambda file: hide(file, elsewhere(location.replace("absolute", str(Path("secret").absolute())))))
    with pytest.raises(InvalidInput, match="outside the file's folder"):
        check(model, x)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path(FILE).write_bytes(b""), "holds no graph"),
        (lambda: Path(FILE).write_bytes(Path(FILE).read_bytes()[:999]), "cannot read"),
        (lambda: Path(FILE).write_text("version https://git-lfs.github.com/spec/v1\n"), "cannot read"),
        (lambda: os.truncate(FILE, reading.LARGEST + 1), "the limit is 2.1 GB"),
        (lambda: edit(lambda file: file.graph.initializer.append(elsewhere("lost"))), "lost, which is not beside it"),
        (lambda: edit(lambda file: file.graph.node.add(op_type="EPContext")), "loads compiled code"),
    ],
)
def test_a_bad_file_gets_a_clear_error(damage, message):
    model, x = exported()
    damage()
    with pytest.raises(InvalidInput, match=message):
        check(model, x)


def test_only_a_device_that_takes_onnx_runs_a_file():
    with pytest.raises(InvalidInput, match=r"device=cpu does not support device\.file"):
        check(*exported(), "cpu", options={})


@pytest.mark.parametrize("key", ["mode=train", "mode=conformance", "model.quantize=int8", "mode.save_executable=true"])
def test_keys_that_a_file_would_ignore_are_refused(key):
    Path(FILE).touch()
    with pytest.raises(InvalidInput, match="run as it is"):
        plan("device=onnxruntime", f"device.file={FILE}", key)


def test_further_shapes_need_a_file_with_dynamic_axes():
    model, x = exported(dynamic_axes={"pixels": {0: "n"}})
    assert check(model, x, shapes={"batch": 3}).checks["shapes"].passed
    quantize(x)
    assert check(model, x, shapes={"batch": 3}).checks["shapes"].passed
    with pytest.raises(InvalidInput, match=r"at batch 3: device\.file: its input pixels"):
        check(*exported(), shapes={"batch": 3})
