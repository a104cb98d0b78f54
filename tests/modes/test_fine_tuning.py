"""Augmentation, evaluation during training, and what is said when the loss does not fall."""

import shutil
from pathlib import Path

import pytest

from runner.storage.weights import fingerprint, read_weights
from tests.support import colour_folders, command, custom, failure, passes, read_result

TUNING = (*custom("convnet"), "device=cpu", "mode=train", "data=images", "data.path=colours", "batch_size=4")


def test_augmentation_follows_the_seed_and_resumes_exactly():
    colour_folders("colours")
    augmented = (*TUNING, "data.augment=true", "mode.eval_every=3")
    whole, start = passes(*augmented, "mode.steps=12"), passes(*augmented, "mode.steps=6", "data.workers=3")
    resumed = passes(*augmented, "mode.steps=12", "data.workers=0", f"mode.resume={start.folder}")
    assert (resumed.losses, resumed.evaluations) == (whole.losses, whole.evaluations)
    assert len({fingerprint(read_weights(each.folder / "best.safetensors").tensors) for each in (whole, resumed)}) == 1
    assert passes(*TUNING, "mode.steps=12").losses[0] != whole.losses[0]


@pytest.mark.slow
def test_the_best_weights_are_kept_and_the_curve_is_in_mlflow(mlflow):
    colour_folders("colours/train")
    shutil.copytree("colours/train", "colours/val")
    Path("colours/val/red").rename("colours/val/was_red")  # so that learning makes the evaluation worse
    Path("colours/val/blue").rename("colours/val/red")
    Path("colours/val/was_red").rename("colours/val/blue")
    assert (
        command(*TUNING, "device=onnxruntime", "mode.steps=14", "mode.eval_every=4", "hydra.run.dir=out").returncode
        == 0
    )
    result = read_result()
    metrics, curve = result["metrics"], mlflow.get_metric_history(result["mlflow_run_id"], "eval.loss")
    assert [(point.step + 1, point.value) for point in curve] == [
        (e["step"], e["eval_loss"]) for e in result["evaluations"]
    ]
    assert [each["step"] for each in result["evaluations"]] == [4, 8, 12, 14]
    assert metrics["best_step"] < 14
    best = passes(*TUNING, "mode=infer", "model.checkpoint=out/best.safetensors")
    assert best.metrics["loss"] == pytest.approx(metrics["best_eval_loss"], rel=1e-4)
    assert "data:image/jpeg" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "finding"),
    [
        (("optimizer.lr=0",), "does not learn with these settings either (the loss went from"),
        (("device=faulty", "device.fault=rate", "device.factor=0"), "does learn with these settings (the loss fell"),
        (
            ("device=simulated", "device.arithmetic=bf16", "mode.steps=1", "optimizer.lr=3e-5"),
            "but rounding to bf16 can hide that fall",
        ),
        (("device=faulty", "device.fault=rate", "device.factor=0"), "so suspect the device"),
        (("device=cpu", "optimizer.lr=0"), "This device is eager PyTorch"),
    ],
)
def test_a_loss_that_does_not_fall_is_tried_in_eager_pytorch(keys, finding):
    assert finding in failure("loss_decreased", "model=linear", "mode=train", *keys).reason
