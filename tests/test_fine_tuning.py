"""Label files, augmentation, evaluation during training, and what is said when the loss does not fall."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from runner.data import DataRequest
from runner.datasets.images import Images
from runner.errors import InvalidInput
from runner.model import InputSpec
from runner.storage.weights import fingerprint, read_weights
from tests.support import colour_folders, command, custom, failure, passes, read_result

FILES = ("a.jpg", "b c.png", "sub/10.jpg")
LABELLED = {"a.jpg": "cat", "b c.png": "dog, big", "10.jpg": "cat"}
TUNING = (*custom("convnet"), "device=cpu", "mode=train", "data=images", "data.path=colours", "batch_size=4")


def read(text, encoding="utf-8", training=False):
    Path("flat/sub").mkdir(parents=True, exist_ok=True)
    for name in FILES:
        Image.new("RGB", (4, 4)).save(Path("flat", name))
    Path("labels").write_bytes(text.encode(encoding))
    images = Images(DataRequest(InputSpec((3, 4, 4)), training, 1, 1, 0), str(Path("flat").absolute()), "labels")
    return {file.name: images.classes[label] for file, label in zip(images.files, images.labels, strict=True)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        'a.jpg,cat\nb c.png,"dog, big"\nsub/10.jpg,cat\n',
        'File Name,Label\r\n"a.jpg", cat\r\n\r\nb c.png,"dog, big"\r\n10.jpg,cat\r\n,\r\n',
        "sep=;\nBild;Tier\na.jpg;cat\nb c.png;dog, big\nsub\\10.jpg;cat",
        "id\tbreed\na\tcat\nb c\tdog, big\n10\tcat\n",
        "./a.jpg cat\nb c.png   dog, big\n/elsewhere/sub/10.jpg cat\n",
        ',animal,path\n0,cat,a.jpg\n1,"dog, big",b c.png\n2,cat,10.jpg\n',
        'Our pets,\nSaved on Monday\n\nfile,label\na.jpg,cat\nb c.png,"dog, big"\n10.jpg,cat\n',
        'image,width,class\na.jpg,4,cat\nb c.png,4,"dog, big"\n10.jpg,4,cat\n',
    ],
)
def test_each_form_of_a_label_file_gives_the_same(text, encoding):
    assert read(text, encoding) == LABELLED


def test_labels_alone_follow_the_sorted_files():
    assert read("label\n10\n2.0\n10\n") == {"a.jpg": "10", "b c.png": "2", "10.jpg": "10"}


def test_a_column_of_splits_holds_images_out():
    text = "file,label,split\na.jpg,x,train\nb c.png,y,train\n10.jpg,y,val\n"
    assert (read(text, training=True), read(text)) == ({"a.jpg": "x", "b c.png": "y"}, {"10.jpg": "y"})


def test_labels_that_are_almost_the_same_are_pointed_out(caplog):
    assert len(set(read("a.jpg,Cafe\u0301\nb c.png,Caf\xe9\n10.jpg,caf\xe9").values())) == 2
    assert "count as different classes: 'Caf\xe9', 'caf\xe9'" in caplog.text


def test_an_image_without_a_label_is_named(caplog):
    assert read("a.jpg,cat\nb c.png,\n10.jpg,dog") == {"a.jpg": "cat", "10.jpg": "dog"}
    assert "left out: b c.png" in caplog.text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is empty"),
        ("a.jpg,cat\nz.jpg,dog", "not in .*: z.jpg"),
        ("id,label\nz,dog\na,cat", "not in .*: z"),
        ("x.jpg,cat", "no column .* names images"),
        ("a.jpg,cat\na.jpg,dog", "two labels: cat and dog"),
        ("a.jpg,cat\n10.jpg,dog,big", "has 3 columns"),
        ("a.jpg,cat,big\n10.jpg,dog,small", "the heading 'label'"),
        ("cat\ndog", "one column of 2 lines"),
    ],
)
def test_a_bad_label_file_is_refused_with_its_cause(text, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        read(text)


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
    assert ([each["step"] for each in result["evaluations"]], metrics["best_step"] < 14) == ([4, 8, 12, 14], True)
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
