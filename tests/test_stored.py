"""What earlier releases stored still opens. tests/stored/README.md says how it was made."""

import functools
import importlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from runner.config import command_line
from runner.executables.model_exec import ExecutableFile
from runner.models.custom import Custom
from runner.protocol.job import Fp8
from runner.reports.sweep import commands
from runner.storage.old_pickles import old_class_paths
from runner.storage.results import read_result, write_result
from runner.storage.weights import fingerprint
from runner.tasks.classification import Classifier
from runner.workload.fp8 import LinearFP8
from tests.locate.test_locate import reproduce
from tests.support import ROOT, command, matches, passes
from tests.sweep.support import each, results

STORED = ROOT / "tests" / "stored"
SECOND = STORED / "2496531"
EXPECTED = json.loads((SECOND / "expected.json").read_text())
MODEL = ("model=linear", "model.input_shape=[4]", "model.num_classes=3", "batch_size=2")
JOB = (*MODEL, "mode=train", "mode.repeat_batch=false", "optimizer=adamw", "optimizer.lr=0.05", "mode.steps=4")


@pytest.fixture
def first():
    return results("seed", STORED / "sweep")[0]["folder"]


@pytest.mark.parametrize("sweep", [STORED / "sweep", SECOND / "tagged"])
def test_a_result_opens_whole(sweep):
    first = results("seed", sweep)[0]["folder"]

    def holds(now, then):
        return all(holds(now[key], value) for key, value in then.items()) if isinstance(then, dict) else now == then

    write_result(read_result(first / "result.json"), Path("again.json"))
    assert holds(*(json.loads(file.read_text()) for file in (Path("again.json"), first / "result.json")))


def folder_name(*overrides):
    with command_line.first_job(command_line.parse(["-m", *overrides])) as first:
        return first.hydra.sweep.subdir


@pytest.mark.parametrize(("sweep", "job"), [(STORED / "sweep", JOB), (SECOND / "tagged", MODEL)])
def test_a_new_key_changes_a_folders_name_only_if_it_is_not_at_its_default(sweep, job):
    stored = results("seed", sweep)[0]["folder"].name
    for same in ([], ["reference.device=cpu"], ["reference.device=null"], ["mode.layers=true"], ["mode.layers=null"]):
        assert folder_name(*job, *same) == stored
    for other in ("reference.device=cuda", "mode.layers=false"):
        assert folder_name(*job, other) != stored


def test_a_folder_that_was_named_after_a_default_is_found_again():
    Path("out", stored := "linear-infer-onnxruntime-a8d914e562d7").mkdir(parents=True)  # as 2496531 named it
    assert folder_name(*MODEL, "mode.layers=true", "hydra.sweep.dir=out") == stored


def test_weights_load(first):
    file = first / "weights.safetensors"
    loaded = matches(*MODEL, f"model.checkpoint={file}").provenance["weights"]["sha256"]
    assert loaded == fingerprint(safetensors.torch.load_file(file))


def test_a_checkpoint_goes_on_as_one_of_today_does(first):
    resumed = passes(*JOB, "mode.steps=8", f"mode.resume={first}")
    assert (resumed.provenance["resumed"]["step"], resumed.warnings) == (4, [])
    todays = passes(*JOB, "mode.steps=8", f"mode.resume={passes(*JOB).folder}")
    assert resumed.losses == pytest.approx(todays.losses, rel=1e-4)


def test_an_executable_goes_on_as_it_did():
    result = passes(f"executable={STORED}/format1.exec", "mode=train", "batch_size=1", "mode.steps=3")
    assert result.losses == pytest.approx(json.loads((STORED / "format1.losses.json").read_text()), rel=1e-5)


@pytest.mark.slow
def test_an_executable_that_was_saved_after_training_goes_on_and_is_recorded(mlflow):
    assert (
        command(f"executable={SECOND}/trained.exec", "mode=train", "mode.steps=3", "hydra.run.dir=out").returncode == 0
    )
    result = read_result(Path("out/result.json"))
    assert result.losses == pytest.approx(EXPECTED["next_losses"], rel=1e-5)
    assert [each.value for each in mlflow.get_metric_history(result.mlflow_run_id, "loss")][:3] == result.losses


def test_a_transformers_folder_gives_its_loss_generates_and_trains_on():
    model = ("device=cpu", "model=hf", f"model.name={SECOND}/transformers")
    assert passes(*model).metrics["loss"] == pytest.approx(EXPECTED["transformers_loss"], rel=1e-5)
    assert passes(*model, "mode=generate", "mode.steps=3").generated
    trained = passes(*model, "mode=train", "mode.steps=3", "mode.repeat_batch=false", "optimizer=adamw")
    assert (trained.folder / "transformers" / "model.safetensors").exists()


@pytest.mark.slow
def test_a_sweep_with_tags_keeps_them_and_its_folders():
    shutil.copytree(SECOND / "tagged", "out")
    before, tags = results("seed"), {"compiler": "1.10", "note": "first build"}
    assert commands.report(["out"]) == 0
    assert "first build" in Path("out/report.html").read_text()
    typed = [f"tags.{name}={value}" for name, value in tags.items()]
    assert command("-m", *MODEL, "seed=0,1", *typed, "tracking=false", "hydra.sweep.dir=out").returncode == 0
    assert each("folder", after := results("seed")) == each("folder", before)
    assert each("tags", after) == each("tags", before) == {0: tags, 1: tags}
    assert commands.diff([str(SECOND / "tagged"), "out", "--noise=1000"]) == 0


@pytest.mark.slow
def test_a_reproducer_fails_with_its_fault_and_passes_without():
    shutil.copytree(STORED / "repro", "out/repro")
    assert [reproduce("out", *mended).returncode for mended in ([], ["device.fault=null"])] == [1, 0]


@pytest.mark.slow
def test_a_sweep_is_reported_and_resumes_into_the_same_folders(mlflow):
    shutil.copytree(STORED / "sweep", "out")
    before = results("seed")
    assert commands.report(["out"]) == 0
    assert command("-m", *JOB, "seed=0,1,2", "hydra.sweep.dir=out").returncode == 0
    assert each("folder", before).items() < each("folder", after := results("seed")).items()
    assert len(list(Path("out").glob("*/result.json"))) == 3
    assert [mlflow.get_run(result["mlflow_run_id"]).info.status for result in after.values()] == ["FINISHED"] * 3
    assert commands.diff([str(STORED / "sweep"), "out", "--noise=1000"]) == 0


@pytest.mark.parametrize(
    ("module", "name", "home"),
    [
        ("runner.fp8", "LinearFP8", "runner.workload.fp8"),
        ("runner.job", "Fp8", "runner.protocol.job"),
        ("runner.model", "Classifier", "runner.tasks.classification"),
    ],
)
def test_a_pickle_finds_a_class_that_has_moved_only_where_old_files_are_read(module, name, home):
    pickled = f"c{module}\n{name}\n.".encode()
    with old_class_paths():
        assert pickle.loads(pickled) is getattr(importlib.import_module(home), name)
    with pytest.raises((ModuleNotFoundError, AttributeError)):
        pickle.loads(pickled)


def test_a_reproducers_own_script_loads_classes_by_their_old_paths(monkeypatch, request):
    shutil.copytree(STORED / "repro", "old")
    harness = torch.load("old/module.pt", weights_only=False)
    harness["module"] = LinearFP8(harness["module"], Fp8("amax", 0))
    with monkeypatch.context() as then, old_class_paths():
        then.setattr(LinearFP8, "__module__", "runner.fp8")
        then.setattr(Fp8, "__module__", "runner.job")
        torch.save(harness, "old/module.pt")
    monkeypatch.setattr(sys, "path", [str(Path("old").absolute()), *sys.path])
    for name in ("repro", "alone"):
        request.addfinalizer(functools.partial(sys.modules.pop, name, None))
    module = Custom("repro.make", ()).build(None, pretrained=False)
    assert LinearFP8 in map(type, module.modules())


def test_a_device_loads_an_old_executable_with_the_old_paths():
    class Unpickling:
        def load(self, step, saved, folder):
            return pickle.loads(b"crunner.model\nClassifier\n.")

    file = ExecutableFile.unpack(STORED / "format1.exec", Path("unpacked"))
    assert file.load(Unpickling(), file.step(), Path()) is Classifier
