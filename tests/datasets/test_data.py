import csv
import itertools
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data import DataRequest, Feed
from runner.datasets.samples import Samples
from runner.datasets.synthetic import Synthetic
from runner.model import InputSpec
from runner.protocol.optimizer import Schedule
from runner.storage.images import read_rgb
from tests.processes import wait_for
from tests.support import COLOURS, TINY_RESNET, colour_folders, custom, matches, passes, run_job

CONVNET = custom("convnet")


def request(batch_size=4, batches=1, training=True):
    return DataRequest(InputSpec((3, 16, 16)), training, batch_size, batches, seed=0)


def images(path):
    return "data=images", f"data.path={path}"


def test_each_pass_holds_each_example_once_in_a_new_order():
    feed = Feed(Synthetic(request(batch_size=10)), batch_size=4, training=True)
    order = list(itertools.chain(*itertools.islice(feed.indices(), 5)))
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
    assert next(feed.indices(start=3)) == order[12:16]


def test_a_source_pickles_and_threads_keep_its_order():
    plain, threaded = (Feed(Samples(request()), 3, training=True, workers=count).source() for count in (0, 2))
    batches = [list(itertools.islice(pickle.loads(pickle.dumps(source)).open(), 4)) for source in (plain, threaded)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_the_next_batches_are_decoded_while_the_device_has_the_first_and_no_more():
    decoded = []

    class Watched(Synthetic):
        def batch(self, indices):
            decoded.append(indices[0])
            return super().batch(indices)

    batches = Feed(Watched(request(batch_size=1, batches=9)), 1, workers=2).source().open()
    next(batches)
    wait_for(lambda: len(decoded) == 3)
    batches.close()
    assert sorted(decoded) == [0, 1, 2]


def test_a_training_batch_larger_than_the_samples_has_distinct_images():
    batch = Feed(Samples(request(batch_size=20)), 20, training=True).first_batch()["input"]
    assert len(batch.flatten(1).unique(dim=0)) == 20


def test_the_schedule_rises_and_falls():
    rates = [Schedule(0.3, warmup=0.4, steps=5).rate(step) for step in range(6)]
    assert rates == pytest.approx([0, 0.15, 0.3, 0.2, 0.1, 0], abs=1e-6)
    assert Schedule(0.0, warmup=0.4, steps=5).rate(0) == 0


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("CMYK", "tif"), ("P", "png"), ("L", "bmp")])
def test_every_colour_mode_gives_the_same_grey(mode, suffix):
    Image.new("RGB", (4, 4), (102,) * 3).convert(mode).save(f"grey.{suffix}")
    assert read_rgb(f"grey.{suffix}").getpixel((0, 0)) == (102,) * 3


def test_sixteen_bit_grey_is_rescaled():
    Image.fromarray(np.full((4, 4), 102 * 257, np.uint16)).save("deep.png")
    assert read_rgb("deep.png").getpixel((0, 0)) == (102,) * 3


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("turned.jpg", exif=exif)
    assert read_rgb("turned.jpg").size == (4, 8)


def test_predictions_do_not_depend_on_the_batch_size_and_stray_files_are_ignored():
    root = Path(colour_folders("farben ü [1], x"))
    for stray in (".DS_Store", "red/._0.png", "red/notes.txt"):
        (root / stray).write_text("no image")
    (root / "red/0.png").rename(root / "red/0.JPG")
    whole, padded = (matches(*CONVNET, *images(root), f"batch_size={size}").predictions for size in (12, 5))
    assert [entry["input"] for entry in padded] == sorted(str(path.absolute()) for path in root.glob("*/[0-9].*"))
    assert [entry["top5"][0]["probability"] for entry in padded] == pytest.approx(
        [entry["top5"][0]["probability"] for entry in whole]
    )


def test_steps_limits_the_batches_of_inference():
    assert len(passes(*CONVNET, *images(colour_folders("data")), "batch_size=2", "mode.steps=3").predictions) == 6


def test_wordnet_folders_are_scored_and_labels_follow_the_size_of_the_head():
    colour_folders("data", each=2)
    Path("imagenet").mkdir()
    shutil.move("data/red", "imagenet/n01440764")
    shutil.move("data/blue", "imagenet/n15075141")
    result = passes(*TINY_RESNET, *images("imagenet"))
    assert [entry["target"] for entry in result.predictions] == [0, 0, 999, 999]
    hits = [entry["target"] in [guess["index"] for guess in entry["top5"]] for entry in result.predictions]
    assert result.metrics["top5_accuracy"] == sum(hits) / 4

    labels = {name: passes(*custom(name)).predictions[0]["top5"][0] for name in ("convnet", "imagenet_21k_head")}
    assert labels["convnet"]["label"] == str(labels["convnet"]["index"])
    assert not labels["imagenet_21k_head"]["label"].isdigit()


def test_folders_that_are_not_the_models_classes_give_a_warning_and_no_accuracy():
    result = passes(*CONVNET, *images(colour_folders("data")))
    assert "top1_accuracy" not in result.metrics
    assert "blue, green, red" in result.warnings[0]
    assert run_job(*CONVNET, *images("data"), "mode.min_accuracy=0.5").verdict == "invalid"


@pytest.mark.slow
def test_fine_tuning_sizes_the_head_learns_and_saves_weights_that_know_their_classes():
    colour_folders("data/train")
    colour_folders("data/val", each=3, seed=1)
    job = (*TINY_RESNET, *images("data"), "mode.min_accuracy=0.99")
    tuned = matches(*job, "mode=train", "mode.epochs=10", "mode.eval_batch_size=2", "optimizer=adamw")
    assert len(tuned.losses) == 30
    assert [Path(entry["input"]).parent.parent.name for entry in tuned.predictions] == ["val"] * 9

    reloaded = matches(*job, f"model.checkpoint={tuned.folder}/weights.safetensors")
    assert [entry["top5"][0]["label"] for entry in reloaded.predictions[::3]] == list(COLOURS)
    assert len(reloaded.predictions[0]["top5"]) == 3


def test_accuracy_below_the_minimum_fails():
    job = ("model=linear", "model.input_shape=[1,4,4]", "model.num_classes=3", *images(colour_folders("data")))
    assert run_job(*job, "mode.min_accuracy=0.9").message.startswith("accuracy: top-1 accuracy is")


def test_names_stay_text_in_the_spreadsheet():
    Path(colour_folders("data"), "red").rename("data/=SUM(1,2)")
    result = run_job(*CONVNET, *images("data"), "mode=train", "mode.epochs=1")
    with (result.folder / "predictions.csv").open() as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"'=SUM(1,2)", "blue", "green"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*CONVNET, *images("empty")], "there are no images in"),
        ([*CONVNET, *images("damaged")], "red/3.png"),
        ([*CONVNET, *images("data/red"), "mode=train"], "a folder for each class"),
        ([*custom("two_classes"), *images("data"), "mode=train"], "3 classes, but the model has only 2 outputs"),
        (["model=linear", "data=samples"], "inputs of shape [784]"),
        ([*custom("regression"), "data=samples"], "other inputs"),
    ],
)
def test_unusable_data_is_named(overrides, message):
    Path("empty").mkdir()
    colour_folders("data")
    damaged = Path(colour_folders("damaged"), "red/3.png")
    damaged.write_bytes(damaged.read_bytes()[:200])
    result = run_job(*overrides)
    assert result.verdict == "invalid"
    assert message in result.message
