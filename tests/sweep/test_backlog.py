"""A job is recorded while the next one starts."""

import threading
from pathlib import Path

import pytest

from runner.errors import CannotWrite
from runner.supervisor.backlog import Backlog
from tests.support import command
from tests.sweep.support import FAULTY, each, results


def test_only_a_job_in_the_same_folder_waits_for_the_recording():
    backlog, may_end, ended = Backlog(), threading.Event(), []
    backlog.add(Path("one"), lambda: ended.append(may_end.wait(30)))
    backlog.release(Path("other"))
    assert ended == []
    may_end.set()
    backlog.release(Path("one"))
    assert ended == [True]


def test_its_error_is_not_lost():
    def record():
        raise CannotWrite("the disk is full")

    backlog = Backlog()
    backlog.add(Path("one"), record)
    with pytest.raises(CannotWrite, match="full"):
        backlog.add(Path("other"), lambda: None)


@pytest.mark.slow
def test_each_result_says_what_its_recording_lacks(mlflow, tmp_path):
    Path("artifacts").write_text("a file, where a folder should be")
    mlflow.create_experiment("without files", str(tmp_path / "artifacts"))
    done = command(*FAULTY, "seed=0,1", MLFLOW_EXPERIMENT_NAME="without files")
    assert done.returncode == 0
    found = results("seed")
    assert ["only its files are missing" in warning for [warning] in each("warnings", found).values()] == [True, True]
    assert [mlflow.get_run(run).data.tags["verdict"] for run in each("mlflow_run_id", found).values()] == ["passed"] * 2
