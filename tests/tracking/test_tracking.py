"""MLflow's limits, and the ways in which it goes wrong under Hydra."""

import os
from pathlib import Path

import pytest

from runner.errors import InvalidInput
from runner.protocol.events import Reporter, Steps
from runner.reports.sweep import commands
from runner.tracking.commands import sync
from runner.tracking.job_run import Tracker
from runner.tracking.store import tracking_uri
from runner.worker.main import run_to_verdict
from tests.support import colour_folders, command, custom, passes, plan, read_result
from tests.sweep.support import broken, made_up, store_sweep


def test_many_keys_long_values_and_odd_names_are_all_recorded(mlflow, tmp_path):
    config = {"many": {f"key{number}": number for number in range(250)}, "long": "x" * 9000, "k" * 300: 1}
    result = made_up(config=config, metrics={"recall@5 (val)": 0.5})
    assert Tracker(result, tmp_path).finish() is None
    run = mlflow.get_run(result.mlflow_run_id)
    assert (run.data.params["many.key249"], run.data.metrics["recall_5 _val_"]) == ("249", 0.5)
    assert config["long"] in Path(run.info.artifact_uri, "config.yaml").read_text()


def test_steps_are_written_in_batches_and_thinned_once_there_are_many(mlflow, tmp_path, monkeypatch):
    calls, log_batch = [], type(mlflow).log_batch
    monkeypatch.setattr(type(mlflow), "log_batch", lambda *arguments: calls.append(log_batch(*arguments)))
    result = made_up(losses=[])
    tracker = Tracker(result, tmp_path)
    for first in range(0, 3000, 600):
        tracker.follow(Steps(first, {"loss": [*map(float, range(first, first + 600))]}))
    assert tracker.finish() is None
    points = sorted((point.step, point.value) for point in mlflow.get_metric_history(result.mlflow_run_id, "loss"))
    assert points == [(step, step) for step in (*range(1000), 1199, 1799, 2399, 2999)]
    assert len(calls) <= 4


def test_an_executable_that_was_saved_after_training_is_recorded(mlflow, tmp_path):
    trained = passes("model=linear", "mode=train", "mode.steps=4", "mode.save_executable=true")
    job, result = plan(f"executable={trained.executable}", "mode.steps=3").job, made_up(losses=[])
    tracker = Tracker(result, tmp_path)
    run_to_verdict(job, Reporter(tracker.follow))
    assert tracker.finish() is None
    assert sorted(point.step for point in mlflow.get_metric_history(result.mlflow_run_id, "loss")) == [0, 1, 2]


def test_an_artifact_store_that_cannot_be_written_costs_only_the_files(mlflow, tmp_path, monkeypatch, capsys):
    Path("artifacts").write_text("a file, where a folder should be")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "unwritable")
    experiment = mlflow.create_experiment("unwritable", str(tmp_path / "artifacts"))
    commands.report([store_sweep("out", [made_up("a", losses=[]), broken("b")])])
    Path("out/multirun.yaml").touch()
    assert sync(["out"]) == 0
    assert capsys.readouterr().err.count("only its files are missing") == 3
    *jobs, parent = sorted(mlflow.search_runs([experiment]), key=lambda run: run.info.run_name.split(": ")[-1])
    assert [run.info.status for run in (*jobs, parent)] == ["FINISHED", "FAILED", "FAILED"]
    assert [(run.data.tags["verdict"], run.data.metrics["compile_s"]) for run in jobs] == [("passed", 3), ("error", 3)]

    Path("artifacts").unlink()
    assert sync(["out"]) == 0
    assert len(mlflow.search_runs([experiment])) == 3
    assert {"config.yaml", "result.json"} <= {file.path for file in mlflow.list_artifacts(jobs[0].info.run_id)}
    assert read_result("out/job 0#")["warnings"] == []


def test_a_users_own_folder_is_not_uploaded(mlflow, tmp_path):
    for name in ("profile", "repro"):
        Path(name).mkdir()
        Path(name, "notes.txt").touch()
    assert Tracker(result := made_up(losses=[], config={"profile": True}), tmp_path).finish() is None
    assert [file.path for file in mlflow.list_artifacts(result.mlflow_run_id) if file.is_dir] == ["profile"]


def test_the_store_is_in_the_working_directory_which_hydra_may_not_change(tmp_path):
    assert tracking_uri() == f"sqlite:///{tmp_path}/mlflow.db"
    with pytest.raises(InvalidInput, match=r"hydra\.job\.chdir"):
        plan("hydra.job.chdir=true")


@pytest.mark.slow
def test_a_file_name_that_is_no_utf8_is_recorded(mlflow):
    colours = Path(colour_folders("colours"))
    Path(colours, "blue/0.png").rename(os.fsdecode(b"colours/blue/0 caf\xe9.png"))
    Path(colours, "red").rename(os.fsdecode(b"colours/caf\xe9"))
    job = (*custom("convnet"), "device=cpu", "data=images", "data.path=colours", "mode=train", "mode.epochs=3")
    done = command(*job, "hydra.run.dir=out")
    result = read_result()
    assert (done.returncode, mlflow.get_run(result["mlflow_run_id"]).info.status) == (0, "FINISHED"), done.stderr
    assert "0 caf\\udce9.png" in Path("out/predictions.csv").read_text()
    assert "sync" not in done.stderr


def test_a_deleted_experiment_is_named_with_the_way_out(mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "deleted")
    mlflow.delete_experiment(number := mlflow.create_experiment("deleted"))
    store_sweep("out", [made_up()])
    with pytest.raises(InvalidInput, match=f"mlflow experiments restore --experiment-id {number}"):
        sync(["out"])


@pytest.mark.parametrize("name", ["my%20runs", "what? #1"])
def test_the_store_stays_in_a_working_directory_whose_name_reads_like_a_uri(name, monkeypatch, tmp_path):
    (folder := tmp_path / name).mkdir()
    monkeypatch.chdir(folder)
    assert Tracker(made_up(), folder).finish() is None
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert ((folder / "mlflow.db").exists(), len(list(folder.glob("mlruns/**/config.yaml")))) == (True, 1)
