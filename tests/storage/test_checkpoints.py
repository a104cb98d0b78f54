import json
import signal
from pathlib import Path

import pytest
import safetensors.torch

from runner.modes import checkpoint_clock
from runner.modes.training_loop import StepLog
from runner.storage.checkpoint import METADATA_KEY, Checkpoint, read_checkpoint
from tests.processes import wait_for
from tests.support import colour_folders, custom, finish, passes, run_job, start

STREAM = ("mode=train", "data=images", "data.path=photos", "batch_size=5", "optimizer=adamw", "optimizer.lr=0.01")
SCHEDULED = (*custom("with_dropout"), *STREAM, "optimizer.warmup=0.3", "optimizer.max_grad_norm=1", "mode.steps=9")


@pytest.fixture
def stopped(monkeypatch):
    """Runs a job that is stopped in its seventh step, and gives the path of its checkpoint."""
    colour_folders("photos")
    add = StepLog.add

    def run(*job):
        def add_six(log, outcome):
            if len(log.losses) == 6:
                raise KeyboardInterrupt
            add(log, outcome)

        with monkeypatch.context() as patch:
            patch.setattr(StepLog, "add", add_six)
            result = run_job(*job, "mode.checkpoint_every=2")
        assert result.verdict == "interrupted"
        return result.folder / "checkpoint"

    return run


@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
def test_a_resumed_run_is_the_unbroken_one(stopped, device):
    job = (*SCHEDULED, f"device={device}")
    unbroken, resumed = passes(*job), passes(*job, f"mode.resume={stopped(*job)}")
    assert (resumed.provenance["resumed"]["step"], resumed.warnings) == (6, [])
    assert (resumed.losses, resumed.checks) == (unbroken.losses, unbroken.checks)
    ends = [(result.folder / "weights.safetensors") for result in (unbroken, resumed)]
    first, second = map(safetensors.torch.load_file, ends)
    assert all(first[name].equal(second[name]) for name in first)


def test_it_goes_on_on_another_device(stopped):
    job = (*custom("convnet"), *STREAM, "mode.steps=9")
    resumed = passes(*job, "device=onnxruntime", f"mode.resume={stopped(*job, 'device=cpu')}")
    assert resumed.losses == pytest.approx(passes(*job, "device=cpu").losses, rel=1e-3)


@pytest.mark.usefixtures("mlflow")
@pytest.mark.slow
def test_after_sigkill():
    job = (*custom("with_dropout"), "device=cpu", "mode=train", "mode.repeat_batch=true")
    process = start(*job, "mode.steps=10000000", "mode.checkpoint_every=3", "hydra.run.dir=out")
    wait_for(Path("out/checkpoint/state.safetensors").exists)
    process.send_signal(signal.SIGKILL)
    finish(process)
    steps = f"mode.steps={read_checkpoint(Path('out')).state.step + 20}"
    assert passes(*job, steps, "mode.resume=out").losses == passes(*job, steps).losses


def test_a_finished_run_can_be_extended_and_a_changed_course_is_pointed_out():
    job = ("model=linear", "device=cpu", "mode=train")
    first = passes(*job)
    longer = passes(*job, "mode.steps=14", "optimizer.lr=0.001", f"mode.resume={first.folder}")
    assert (longer.losses[:12], len(longer.losses)) == (first.losses, 14)
    assert longer.warnings == ["This is no exact continuation: optimizer.lr was 0.01, and is now 0.001."]


def test_a_run_that_diverges_or_is_told_not_to_saves_none():
    for job in ((*custom("not_a_number"), "mode.checkpoint_every=1"), ("model=linear", "mode.checkpoint_every=0")):
        assert not (run_job(*job, "device=cpu", "mode=train").folder / "checkpoint").exists()


def rewritten(**fields):
    def rewrite(file):
        metadata = {METADATA_KEY: json.dumps(fields)} if fields else None
        safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()), file, metadata)

    return rewrite


@pytest.mark.parametrize(
    ("override", "damage", "message"),
    [
        ("mode.steps=12", None, "has taken 12 steps"),
        ("optimizer=adamw", None, "another model or optimizer. Tensors missing: 1.bias:exp_avg"),
        ("model.num_classes=3", None, "of another shape"),
        ("seed=0", lambda file: file.write_bytes(file.read_bytes()[:-9]), "cannot read the checkpoint"),
        ("seed=0", lambda file: file.write_bytes(file.read_bytes()[:-8192] + bytes(8192)), "is damaged"),
        ("seed=0", Path.unlink, "there is no checkpoint"),
        ("seed=0", rewritten(format=2), "from a newer runner"),
        ("seed=0", rewritten(), "use model.checkpoint"),
    ],
)
def test_a_wrong_checkpoint_is_refused_before_compiling(override, damage, message):
    job = ("model=linear", "device=cpu", "mode=train")
    folder = passes(*job).folder
    if damage:
        damage(folder / "checkpoint" / "state.safetensors")
    result = run_job(*job, "mode.steps=20", override, f"mode.resume={folder}")
    assert (result.verdict, result.evidence) == ("invalid", None)
    assert message in result.message


def test_by_default_a_checkpoint_is_saved_every_ten_minutes(monkeypatch):
    """Each step takes half a minute on this clock."""
    colour_folders("photos")
    job, taken, saved = (*SCHEDULED, "device=cpu", "mode.steps=50"), [], []
    unbroken = passes(*job, "mode.checkpoint_every=0")
    add, save = StepLog.add, Checkpoint.save
    monkeypatch.setattr(checkpoint_clock, "monotonic", lambda: 30.0 * len(taken))
    monkeypatch.setattr(StepLog, "add", lambda log, outcome: taken.append(add(log, outcome)))
    monkeypatch.setattr(Checkpoint, "save", lambda own, folder: saved.append(own.state.step) or save(own, folder))
    assert passes(*job).losses == unbroken.losses
    assert saved == [20, 40, 50]
