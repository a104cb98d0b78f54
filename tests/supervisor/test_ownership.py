"""A job removes only what jobs have written."""

import shutil
from pathlib import Path

import pytest

from runner.errors import InvalidInput
from runner.supervisor import ownership
from tests.support import ROOT, command, plan, read_result

OUT = Path("out")
TRAINING = ownership.outputs_of({"mode": {"name": "train"}, "profile": True})
OWN = ["profile/notes.txt", "compile/build.sh", "repro/case/run.py", "checkpoint/mine.pt"]
JOB = ("device=cpu", "model=linear", "model.input_shape=[4]", "tracking=false", "hydra.run.dir=out")
TRAIN = (*JOB, "mode=train", "mode.repeat_batch=false", "optimizer.lr=0.1", "mode.steps=4")


def write(*names, text="text"):
    for name in names:
        (OUT / name).parent.mkdir(parents=True, exist_ok=True)
        (OUT / name).write_text(text)


def files():
    return {str(path.relative_to(OUT)) for path in OUT.rglob("[!.]*") if path.is_file()}


def earlier_job(*names, text="text"):
    OUT.mkdir(exist_ok=True)
    with ownership.writing(OUT, TRAINING):
        write(*names, text=text)


def test_the_users_files_stay_whether_they_came_before_a_job_or_after():
    write(*OWN)
    earlier_job("result.json", "profile/trace.json", "compile/train/step.onnx")
    write("profile/later.txt", "compile/train/later.txt")
    ownership.clear(OUT, [])
    assert files() == {*OWN, "profile/later.txt", "compile/train/later.txt"}


def test_a_killed_job_leaves_nothing_in_the_way():
    write("compile/build.sh")
    killed = ownership.writing(OUT, TRAINING)
    killed.__enter__()
    write("worker.log", "compile/layers/step.onnx")
    (OUT / "compile/train").mkdir()
    ownership.clear(OUT, [])
    assert [path.name for path in OUT.glob("*/*")] == ["build.sh"]
    assert files() == {"compile/build.sh"}


def test_earlier_weights_move_aside_whole():
    earlier_job("weights.safetensors", "transformers/adapter_config.json", "checkpoint/state.safetensors")
    ownership.clear(OUT, [])
    earlier_job("weights.safetensors", "transformers/config.json", text="newer")
    for _ in range(2):
        ownership.clear(OUT, [])
    kept = {"weights.safetensors", "transformers/config.json", "checkpoint/state.safetensors"}
    assert files() == {f"previous/{name}" for name in kept}
    assert (OUT / "previous/weights.safetensors").read_text() == "newer"


@pytest.mark.parametrize(
    ("key", "kept"),
    [
        ("mode.resume=out", {"checkpoint/state.safetensors", "best.safetensors"}),
        ("mode.resume=out/checkpoint", {"checkpoint/state.safetensors", "best.safetensors"}),
        ("model.checkpoint=out/best.safetensors", {"best.safetensors"}),
        ("model.checkpoint=out", {"checkpoint/state.safetensors"}),
    ],
)
def test_what_the_job_reads_stays(key, kept):
    earlier_job("result.json", "weights.safetensors", "best.safetensors", "checkpoint/state.safetensors")
    ownership.clear(OUT, ownership.needed_by(plan("model=linear", "mode=train", key), OUT))
    assert {name for name in files() if not name.startswith("previous/")} == kept


@pytest.mark.parametrize("name", ["weights.safetensors", "result.json", "profile/trace.json", "transformers/setup.py"])
def test_a_job_that_could_overwrite_a_file_of_the_users_is_refused(name):
    write(name, text="{}")
    with pytest.raises(InvalidInput, match=f"{name} was not written by a job"):
        ownership.require_room(OUT, TRAINING, needed=[OUT / name])


def test_a_ledger_reaches_nothing_outside_its_folder():
    Path("outside").touch()
    write(ownership.LEDGER, text='{"files": ["../outside"], "unfinished": ["..", "."], "others": []}')
    write("mine")
    ownership.clear(OUT, [])
    assert Path("outside").exists()
    assert files() == {"mine"}


def test_the_folder_of_a_release_without_a_ledger_is_known_by_its_result():
    shutil.copytree(next((ROOT / "tests/stored/sweep").glob("*/result.json")).parent, OUT)
    write("profile/notes.txt")
    ownership.clear(OUT, [])
    assert files() == {"profile/notes.txt", "previous/weights.safetensors", "previous/checkpoint/state.safetensors"}


@pytest.mark.slow
def test_jobs_in_a_folder_of_the_users():
    write(*OWN[:3])
    command(*TRAIN)
    trained = files()
    assert {*OWN[:3], "weights.safetensors"} < trained
    assert command(*TRAIN, "batch_size=-1").returncode == 2
    refused = command(*TRAIN, "profile=true")
    assert refused.returncode == 2
    assert "notes.txt" in read_result()["message"]
    assert files() == trained
    assert command(*JOB).returncode == 0
    assert {*OWN[:3], "previous/weights.safetensors"} < files()
    assert "weights.safetensors" not in files()
