import dataclasses
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from runner.models.timm_zoo import Timm
from runner.storage.results import read_tensors
from runner.storage.weights import fingerprint
from tests.plugins import networks
from tests.support import TINY_RESNET, colour_folders, custom, matches, passes, run_job

CONVNET = (*custom("convnet"), "device=cpu")
QUICK = ("device=cpu", "batch_size=1", "mode.steps=1")


def weights_of(*overrides):
    return passes(*overrides).provenance["weights"]


def test_the_linear_model_trains_twelve_steps_by_default():
    result = matches("model=linear", "mode=train")
    assert len(result.losses) == 12
    assert {"compile_s", "step_ms_p50", "samples_per_s", "peak_rss_mb", "loss"} <= result.metrics.keys()
    assert not (result.folder / "weights.safetensors").exists()


@pytest.mark.parametrize("exporter", ["fx2onnx", "legacy"])
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_model_with_its_own_inputs_outputs_and_loss(mode, exporter):
    result = matches(*custom("regression"), f"mode={mode}", f"mode.exporter={exporter}")
    assert (result.predictions, result.provenance["data"]["batch_size"]) == ([], 3)
    assert result.metrics["loss"] > 0


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_model_that_sizes_a_buffer_in_its_first_call(mode):
    assert matches(*custom("with_lazy_buffer"), f"mode={mode}").checks["parity"].passed


def test_preprocessing_is_the_one_that_the_models_config_names():
    path = Path(colour_folders("data"), "red/0.png")
    network = timm.create_model("test_vit").eval()
    torch.save(network.state_dict(), "vit.pt")
    job = ("model=timm", "model.name=test_vit", "model.checkpoint=vit.pt", "data=images", f"data.path={path}")
    [prediction] = matches(*job).predictions

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(transform(Image.open(path))[None])[0].softmax(0).topk(5)
    assert [entry["index"] for entry in prediction["top5"]] == expected.indices.tolist()
    assert [entry["probability"] for entry in prediction["top5"]] == pytest.approx(expected.values.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    "save",
    [
        safetensors.torch.save_file,
        torch.save,
        lambda state, path: torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, path),
    ],
)
def test_checkpoints_load_whole(save):
    network = networks.convnet()
    save(network.state_dict(), "weights.bin")
    weights = weights_of(*CONVNET, "model.checkpoint=weights.bin")
    assert (weights["sha256"], weights["source"]) == (
        fingerprint(network.state_dict()),
        str(Path("weights.bin").absolute()),
    )


def test_fine_tuning_from_a_checkpoint_replaces_only_its_head():
    torch.save(networks.convnet().state_dict(), "ten.pt")
    job = (*CONVNET, "model.checkpoint=ten.pt", "data=images", f"data.path={colour_folders('data')}", "mode=train")
    saved = safetensors.torch.load_file(run_job(*job, "mode.epochs=1", "optimizer.lr=0").folder / "weights.safetensors")
    assert saved["head.bias"].shape == (3,)
    assert torch.equal(saved["block.0.weight"], torch.load("ten.pt")["block.0.weight"])


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("hello"), "weights.bin"),
        (lambda path: path.write_bytes(b""), "cannot read weights"),
        (lambda path: path.write_bytes(safetensors.torch.save({"x": torch.ones(99)})[:-9]), "cannot read weights"),
        (lambda path: torch.save(Payload(), path), "pickle names posix.mkdir"),
        (lambda path: torch.save([1], path), "no state dict"),
        (lambda path: torch.save(networks.convnet().block.state_dict(), path), "missing: block.0.weight"),
        (lambda path: torch.save(networks.convnet(4).state_dict(), path), "head.bias [4] (the model's is [10])"),
        (lambda path: safetensors.torch.save_file({}, path, {"runner": json.dumps({"format": 2})}), "newer runner"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(write, message):
    write(Path("weights.bin"))
    result = run_job(*CONVNET, "model.checkpoint=weights.bin")
    assert result.verdict == "invalid"
    assert message in result.message
    assert not Path("executed").exists()


def test_timms_other_ways_to_name_a_model(monkeypatch):
    network = timm.create_model("test_vit", num_classes=7)
    timm.models.save_for_hf(network, "saved", safe_serialization=True)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: f"saved/{filename}")
    for name in ("local-dir:saved", "hf-hub:timm/mine"):
        assert weights_of("model=timm", f"model.name={name}", *QUICK)["sha256"] == fingerprint(network.state_dict())
    old, new = (Timm(name) for name in ("tf_efficientnet_b0_ns", "tf_efficientnet_b0.ns_jft_in1k"))
    assert (old.pretrained_source, old.inputs) == (new.pretrained_source, new.inputs)


def test_a_new_head_hides_no_missing_weight():
    timm.models.save_for_hf(timm.create_model("test_vit", num_classes=7), "saved", safe_serialization=True)
    job = ("model=timm", "model.name=local-dir:saved", "model.num_classes=3", *QUICK)
    passes(*job)
    tensors = safetensors.torch.load_file("saved/model.safetensors")
    safetensors.torch.save_file(
        {k: x.clone() for k, x in tensors.items() if k != "pos_embed"}, "saved/model.safetensors"
    )
    result = run_job(*job)
    assert result.exit_code == 2
    assert "pos_embed" in result.message


@pytest.mark.parametrize("model", [TINY_RESNET, ("model=bert_tiny",), ("model=linear",)])
def test_a_model_beyond_the_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr("runner.workload.initial_weights.total_bytes", lambda: 100)
    result = run_job(*model, "device=cpu")
    assert result.exit_code == 2
    assert "the model's weights take" in result.message


def test_a_model_without_a_head_gets_no_top5(monkeypatch):
    config = dataclasses.replace(timm.get_pretrained_cfg("test_vit"), num_classes=0)
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "test_vit", config)
    result = matches("model=timm", "model.name=test_vit", "model.pretrained=false", "batch_size=2")
    assert result.predictions == []
    assert "top5" not in result.checks


def test_a_model_that_brings_its_batch_has_its_true_size_recorded():
    asked, unasked = (passes(*custom("regression"), "device=cpu", *size) for size in (["batch_size=64"], []))
    assert [(each.config["batch_size"], len(each.warnings)) for each in (asked, unasked)] == [(3, 1), (3, 0)]
    assert asked.warnings[0].startswith("batch_size=64 is not used")
    assert asked.asked_config["batch_size"] == 64


def test_weights_follow_the_seed():
    first, again, other = (weights_of(*CONVNET, f"seed={seed}")["sha256"] for seed in (1, 1, 2))
    assert first == again != other


def test_the_cache_gives_the_first_weights_again_where_they_could_not_be_had(monkeypatch):
    create_model = timm.create_model
    job = (*TINY_RESNET, "device=cpu", "model.pretrained=true", "model.cache_dir=cache")
    with monkeypatch.context() as online:
        online.setattr(timm, "create_model", lambda name, **_: torch.manual_seed(77) and create_model(name))
        first = weights_of(*job)
    assert weights_of(*job) == first
    assert first["source"] == "timm/test_resnet.r160_in1k"
    assert weights_of(*job, "model.pretrained=false")["sha256"] != first["sha256"]
    assert len(list(Path("cache").iterdir())) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=timm", "model.name=resnet81"], "resnet18"),
        (["model=timm", "model.name=resnet18.a1_in2k"], "Did you mean resnet18.a1_in1k"),
        (["model=timm", "model.name=test_resnet"], "cannot get the weights timm/test_resnet"),  # the tests are offline
        (["model=linear", "model.pretrained=true"], "no pretrained weights"),
        (["model=linear", "+model.depth=3"], "depth"),
        (["model=custom", "model.factory=nowhere.make"], "there is no module nowhere"),
        (["model=custom", "model.factory=make"], "module.name"),
        (custom("covnet"), "Did you mean convnet"),
        (custom("not_a_model"), "must return an nn.Module"),
        (custom("convnet", "[3,9,99]"), "fails in eager PyTorch on a batch of input [8, 3, 9, 99]"),
        ([*custom("without_loss"), "mode=train"], "named loss"),
        (custom("with_a_caption"), "its 'caption' is a str"),
        (["model=timm", "model.name=local-dir:absent"], "timm cannot read local-dir:absent"),
        (["model=linear", "model.input_shape=[10000000]", "batch_size=10000000"], "beyond the memory"),
    ],
)
def test_a_model_that_cannot_be_built_is_the_users_to_fix(overrides, message):
    result = run_job(*overrides)
    assert (result.verdict, result.exit_code) == ("invalid", 2)
    assert message in result.message


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("tuple", {"output.1"}),
        ("nested", {"parts.0", "parts.1.twice"}),
        ("transformers", {"logits", "hidden_states.0"}),
    ],
)
def test_a_custom_model_takes_arguments_and_may_return_nested_tensors(form, names):
    result = matches(*custom("returning"), f"model.args.form={form}", "model.args.width=5", "mode=train")
    rows = [
        row for row in read_tensors(result.folder) if row["check"] == "parity" and row["tensor"].startswith("output")
    ]
    assert {row["tensor"].split()[1]: row["shape"] for row in rows} == dict.fromkeys(names, "[2, 5]") | {"loss": "[]"}


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_timms_inputs_follow_its_arguments(name):
    keys = (f"model.name={name}", "model.pretrained=false", "model.args.img_size=48", "model.args.in_chans=1")
    result = passes("model=timm", *keys, "device=cpu")
    assert result.provenance["data"]["preprocessing"]["input_size"] == [1, 48, 48]
