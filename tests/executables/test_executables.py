"""`mode=compile` and `executable=`, and the file between them."""

import hashlib
import json
import re
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.errors import InvalidInput
from runner.executables import archive
from tests.plugins.tiny import classifier
from tests.support import (
    ROOT,
    TINY_RESNET,
    colour_folders,
    command,
    custom,
    matches,
    passes,
    plan,
    read_result,
    run_job,
)

LINEAR = ("model=linear", "model.input_shape=[10]", "batch_size=1")
STORED = ROOT / "tests" / "stored" / "format1.exec"


def compiled(*overrides, target="infer"):
    result = passes(*overrides, "mode=compile", f"mode.target={target}")
    assert (result.evidence, result.checks, result.losses) == ("compiled", {}, [])
    return f"executable={result.executable}"


@pytest.fixture
def no_tracing(monkeypatch):
    return lambda: monkeypatch.setattr("runner.export.fx2onnx.export", None)


@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_the_round_trip_preset_and_a_file_without_its_models_code():
    assert command("experiment=export_reload", "hydra.run.dir=out").returncode == 0
    result = read_result()
    assert result["checks"]["reload"]["passed"] is True
    assert result["losses"][-1] < 0.05

    Path("mine.py").write_text("import torch\ndef net(): return torch.nn.Linear(10, 10)")
    model = ("model=custom", "model.factory=mine.net", "model.input_shape=[10]", "batch_size=1")
    done = command(*model, "mode=compile", "mode.target=train", "optimizer=adamw", "hydra.run.dir=写真")
    assert done.stdout.splitlines()[-1] == "PASSED: mine.net compile on onnxruntime compiled; nothing was executed"
    Path("mine.py").unlink()
    done = command("executable=写真/model.exec", "device.threads=2", "optimizer.lr=0.1", "hydra.run.dir=out")
    result = read_result()
    assert (done.returncode, result["model"], result["mode"], result["evidence"]) == (0, "mine.net", "train", "ran")
    assert result["checks"]["parity"]["passed"] is None
    assert result["losses"][-1] < 0.05
    assert (result["provenance"]["threads"], result["config"]["optimizer"]["name"]) == (2, "adamw")


@pytest.mark.slow
def test_the_manifest_brings_the_preprocessing_and_the_labels(no_tracing):
    direct, executable = matches(*TINY_RESNET), compiled(*TINY_RESNET)
    no_tracing()
    loaded = passes(executable)
    assert [each["top5"] for each in loaded.predictions] == [each["top5"] for each in direct.predictions]
    assert [loaded.checks[name].passed for name in ("parity", "top5", "no_nan")] == [None, None, True]
    assert matches(executable, "model=timm").predictions == direct.predictions


@pytest.mark.parametrize("job", [("model=bert_tiny", "model.sequence_length=24", "batch_size=2"), ("model=mnist_fp8",)])
def test_other_models_run_from_a_file_alone(job):
    job = (*job, "data=synthetic")
    assert passes(compiled(*job)).metrics.get("loss") == passes(*job).metrics.get("loss")


def test_a_program_alone_takes_the_weights_that_the_loader_names(no_tracing):
    training, evaluation = (compiled(*LINEAR, "mode.export_weights=false", target=t) for t in ("train", "infer"))
    no_tracing()
    assert "without weights; name them" in run_job(training).message
    trained = matches(training, "model=linear", "seed=1", "mode.steps=500", "mode.save_executable=true")
    assert trained.losses[-1] < 0.05
    for weights in (trained.executable, trained.folder, trained.folder / "checkpoint/state.safetensors"):
        [answer] = passes(evaluation, "seed=1", f"model.checkpoint={weights}").predictions
        assert answer["top5"][0]["index"] == trained.predictions[0]["target"]
        assert answer["top5"][0]["probability"] > 0.95


def test_a_live_training_executable_goes_on_with_its_momentum_dropout_and_data():
    data = ("data=images", f"data.path={colour_folders('colours')}")
    job = (*custom("with_dropout"), *data, "mode=train", "batch_size=3", "mode.global_batch_size=6")
    first = passes(*job, "mode.steps=5", "mode.save_executable=true")
    second = passes(f"executable={first.executable}", *data, "mode.steps=6")
    assert first.losses + second.losses == passes(*job, "mode.steps=11").losses
    assert {each["label"] for each in second.predictions[0]["top5"]} > {"red", "green", "blue"}
    refused = run_job(f"executable={first.executable}", *data, "mode.min_accuracy=0.5")
    assert refused.verdict == "invalid"
    assert "needs a program for inference" in refused.message


def test_files_pass_between_the_command_line_and_the_api():
    model, sample = classifier()
    runner.compile(model, sample, device="onnxruntime").save("api.exec")
    assert passes("executable=api.exec").metrics["loss"] == pytest.approx(model(**sample)["loss"].item())
    matches("executable=api.exec", "model=custom", "model.factory=tests.plugins.tiny.classifier")
    assert "does not fit the model" in run_job("executable=api.exec", *custom("regression")).message
    assert runner.load(compiled(*LINEAR).partition("=")[2])(input=sample["x"])["logits"].shape == (1, 10)


@pytest.mark.parametrize(
    "typed",
    [
        "device=cpu",
        "mode=infer",
        "mode=compile",
        "batch_size=2",
        "optimizer=adamw",
        "optimizer.momentum=0.5",
        "mode.exporter=legacy",
        "model=resnet18",
        "model=linear model.num_classes=3",
    ],
)
def test_a_typed_key_that_conflicts_is_refused(typed):
    key, _, value = typed.split()[-1].partition("=")
    with pytest.raises(InvalidInput, match=rf"compiled for {key}=\S+, but this job names {key}={value}"):
        plan(f"executable={STORED}", *typed.split())


def test_a_device_without_executables_says_so_before_compiling():
    result = run_job(*LINEAR, "device=cpu", "mode=compile")
    assert (result.verdict, result.evidence) == ("invalid", None)
    assert "does not support executables" in result.message


def repacked(edit):
    """`edit` changes the manifest, or the other members, of the stored file."""
    with zipfile.ZipFile(STORED) as stored:
        members = {name: stored.read(name) for name in stored.namelist()}
    manifest = json.loads(members.pop(archive.MANIFEST))
    edit(manifest, members)
    with zipfile.ZipFile("edited.exec", "w") as edited:
        for name, content in {**members, archive.MANIFEST: json.dumps(manifest)}.items():
            edited.writestr(name, content)
    return "edited.exec"


def add(name):
    def edit(manifest, members):
        members[name], manifest["sha256"][name] = b"x", hashlib.sha256(b"x").hexdigest()

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest, _: manifest.update(format=2), "format 2, from a newer runner"),
        (lambda _, members: members.update({"program/step.onnx": b"other"}), "checksum of its program/step.onnx"),
        (lambda _, members: members.pop("state.safetensors"), "damaged.*state.safetensors"),
        (lambda manifest, _: manifest["weights"]["1.bias"].update(shape=[3]), "another shape"),
        (lambda manifest, _: manifest["inputs"]["input"].update(shape=[1 << 40]), "above 256 GiB"),
        (lambda manifest, _: manifest.pop("target"), "manifest .* is damaged"),
        (add("../escaped"), "outside its folder"),
        (add("program/../../escaped"), "outside its folder"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(edit, message, monkeypatch):
    Path("inside").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "inside")
    with pytest.raises(InvalidInput, match=message):
        runner.load(repacked(edit))
    assert sorted(map(str, Path().rglob("*"))) == ["edited.exec", "inside"]


def test_a_file_chooses_no_code_and_reads_no_variable():
    def edit(manifest, _):
        manifest["device"]["keys"] |= {"python": "other", "_target_": "os.abort", "options": options}

    options = {"a": "${oc.env:HOME}", "b": [r"\${oc.env:HOME}"]}
    made = plan(f"executable={repacked(edit)}")
    assert (made.launch.python, made.job.model, made.job.settings.options) == (None, None, options)
    assert made.job.device.target.startswith("runner.")


@pytest.mark.parametrize("typed", ["model=linear", "model=resnet18", "seed=0"])
@pytest.mark.parametrize("choice", [None, "linear", "custom"])
def test_a_file_never_names_the_class_or_the_factory_of_a_model(choice, typed):
    def edit(manifest, _):
        keys = {"_target_": "runner.models.custom.Custom", "factory": "os.getcwd"}
        manifest["model"] |= {"choice": choice, "keys": keys}

    job = (f"executable={repacked(edit)}", typed)
    if choice and typed == "seed=0":
        assert plan(*job).job.model is None
    else:
        with pytest.raises(InvalidInput):
            plan(*job)


def test_the_user_names_the_function_and_its_keywords():
    def edit(manifest, _):
        keys = {"_target_": "runner.models.custom.Custom", "factory": "mine.net", "args": {"depth": 2}}
        manifest["model"] |= {"choice": "custom", "keys": keys}

    job = (f"executable={repacked(edit)}", "model=custom")
    refusals = {
        (): "If you trust edited.exec, add model.factory=mine.net model.args.depth=2",
        ("model.factory=mine.net",): "compiled for model.args={'depth': 2}, but this job names model.args={}",
        ("model.factory=other.net", "model.args.depth=2"): "compiled for model.factory=mine.net",
    }
    for typed, message in refusals.items():
        with pytest.raises(InvalidInput, match=re.escape(message)):
            plan(*job, *typed)
    options = plan(*job, "model.factory=mine.net", "model.args.depth=2", "model.args.token=abc").job.model.options
    assert (options["factory"], options["args"]) == ("mine.net", {"depth": 2, "token": "abc"})


def test_a_secret_that_the_file_lacks_is_typed_beside_its_other_arguments():
    def edit(manifest, _):
        keys = {"_target_": "runner.models.timm_zoo.Timm", "name": "net", "args": {"depth": 2}}
        manifest["model"] |= {"choice": "timm", "keys": keys}

    job = (f"executable={repacked(edit)}", "model=timm")
    assert plan(*job, "model.args.token=abc").job.model.options["args"] == {"depth": 2, "token": "abc"}
    with pytest.raises(InvalidInput, match=r"compiled for model\.args"):
        plan(*job, "model.args.width=3")


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest, _: manifest["device"]["keys"].update({"env.BASH_ENV": "script"}),
        lambda manifest, _: manifest["model"].update(batch_size="${oc.env:HOME}"),
    ],
)
def test_a_manifest_has_closed_types(edit):
    with pytest.raises(InvalidInput, match=r"manifest .* is damaged"):
        plan(f"executable={repacked(edit)}")


def test_a_file_that_unpacks_beyond_the_limit_is_refused_before_anything_is_written(monkeypatch):
    monkeypatch.setattr(archive, "LARGEST_UNPACKED", 100)
    with pytest.raises(InvalidInput, match="the limit is"):
        archive.unpack(STORED, Path("out"))
    assert not list(Path("out").iterdir())


def test_a_truncated_or_foreign_file_is_named():
    for content, message in ((STORED.read_bytes()[:-30], "is truncated"), (b"text", "no executable of runner's")):
        Path("model.exec").write_bytes(content)
        with pytest.raises(InvalidInput, match=message):
            plan("executable=model.exec")


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(-1200, 200), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3))
def test_any_damage_gives_the_stored_weights_or_a_clear_error(edits):
    content = bytearray(STORED.read_bytes())
    for position, patch in edits:
        content[position : position + len(patch) or None] = patch
    Path("model.exec").write_bytes(content)
    try:
        loaded = runner.load("model.exec").state_dict()
    except InvalidInput as error:
        assert "model.exec" in str(error)  # noqa: PT017
    else:
        assert loaded["1.weight"].equal(runner.load(STORED).state_dict()["1.weight"])
