"""`model=hf` prepares inputs, builds models and shows their outputs as transformers itself does."""

import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.data import ImageNetInfo

from runner.data import DataRequest
from runner.datasets.images import Images
from runner.datasets.samples import Samples
from runner.errors import InvalidInput
from runner.model import InputSpec
from runner.models.hf import Transformers
from runner.reports import wording
from runner.tasks import task_of
from tests.models.hf.support import saved
from tests.support import ROOT, colour_folders, matches, passes

PHOTO = ROOT / "datasets/photos/cat.jpg"
TEXT = ("device=cpu", "data=text", "data.text=the cat sat")
CLASSIFIER = "AutoModelForSequenceClassification"


def pixels(inputs, path=PHOTO):
    return Images(DataRequest(inputs, False, 1, 1, 0), str(path)).example(0)["input"]


def image_model(model_type, processor, **keys):
    transformers.AutoConfig.for_model(model_type).save_pretrained("saved")
    getattr(transformers, processor)(**keys).save_pretrained("saved")


@pytest.mark.parametrize(
    ("model_type", "processor", "keys"),
    [
        ("vit", "ViTImageProcessor", {}),
        ("mobilevit", "MobileViTImageProcessor", {"size": 288, "crop_size": 256}),
        ("levit", "LevitImageProcessor", {}),
        ("convnext", "ConvNextImageProcessor", {"size": 384}),
        ("efficientnet", "EfficientNetImageProcessor", {}),
        ("dinov2", "BitImageProcessor", {"size": 256, "crop_size": 196}),
    ],
)
def test_images_go_through_the_models_own_processor(model_type, processor, keys):
    image_model(model_type, processor, **keys)
    theirs = transformers.AutoImageProcessor.from_pretrained("saved")(Image.open(PHOTO), return_tensors="pt")
    inputs = Transformers("saved").inputs
    assert torch.equal(pixels(inputs), theirs.pixel_values[0])
    from_a_manifest = InputSpec(inputs.shape, json.loads(json.dumps(inputs.preprocessing)))
    assert torch.equal(pixels(from_a_manifest), theirs.pixel_values[0])


def test_the_processor_follows_a_size_that_the_user_gives():
    image_model("levit", "LevitImageProcessor")
    assert pixels(Transformers("saved", args={"image_size": 64}).inputs).shape == (3, 64, 64)


def test_a_processor_without_a_fixed_size_is_refused():
    image_model("bit", "BitImageProcessor", do_center_crop=False)
    Image.new("RGB", (30, 20)).save("wide.png")
    with pytest.raises(InvalidInput, match="all inputs must be"):
        pixels(Transformers("saved").inputs, "wide.png")


def test_a_manifest_can_name_nothing_but_an_image_processor():
    with pytest.raises(InvalidInput, match="no image processor AutoConfig"):
        pixels(InputSpec((3, 8, 8), {"image_processor_type": "AutoConfig"}))


def assert_shown_as_by_the_pipeline(prediction, task, folder, given):
    theirs = transformers.pipeline(task, str(folder))(given, top_k=5)
    scores = [guess.get("score", guess["probability"]) for guess in prediction["top5"]]
    assert scores == pytest.approx([each["score"] for each in theirs], 1e-4)
    return [guess["label"] for guess in prediction["top5"]], [each["label"] for each in theirs]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["timm", "vit"])
def test_an_image_classifier_predicts_and_is_fine_tuned(kind):
    if kind == "timm":
        timm.models.save_for_hf(timm.create_model("test_vit"), "saved", safe_serialization=True)
        config = json.loads(Path("saved/config.json").read_text())
        config.pop("model_args", None)  # with which transformers cannot build it
        Path("saved/config.json").write_text(json.dumps(config))
    else:
        config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
        transformers.ViTForImageClassification(config).save_pretrained("saved")
        transformers.ViTImageProcessor(size=32).save_pretrained("saved")
    keys = ("model=hf", "device=cpu", "data=images", "batch_size=2", "model.name=saved")
    [prediction] = passes(*keys, f"data.path={PHOTO}").predictions
    assert_shown_as_by_the_pipeline(prediction, "image-classification", "saved", str(PHOTO))

    tuning = (f"data.path={colour_folders('colours')}", "mode=train", "mode.epochs=3", "data.augment=true")
    folder = passes(*keys, *tuning, "optimizer.lr=1e-3", "batch_size=12").folder / "transformers"
    [prediction] = passes(*keys, f"data.path={PHOTO}", f"model.name={folder}").predictions
    ours, theirs = assert_shown_as_by_the_pipeline(prediction, "image-classification", folder, str(PHOTO))
    assert ours == theirs
    assert set(ours) == {"blue", "green", "red"}


def test_only_imagenets_classes_get_its_names():
    imagenet = ImageNetInfo().label_descriptions()
    for names, expected in ((imagenet, None), (imagenet[::-1], imagenet[::-1])):
        transformers.ViTConfig(id2label=dict(enumerate(names))).save_pretrained("saved")
        assert Transformers("saved").class_names == expected


HEADS = [
    {"num_labels": 1},
    {"num_labels": 3, "problem_type": "multi_label_classification"},
    {"num_labels": 1, "problem_type": "regression"},
]


@pytest.mark.parametrize("head", [*HEADS, {"id2label": {n: f"topic {n}" for n in range(1000)}}, {"num_labels": 1000}])
def test_a_text_classifier_is_shown_as_by_the_pipeline(head):
    [prediction] = passes(*saved(CLASSIFIER, "bert", **head), *TEXT).predictions
    ours, theirs = assert_shown_as_by_the_pipeline(prediction, "text-classification", "saved", "the cat sat")
    assert ours == [label.removeprefix("LABEL_") for label in theirs]


def test_a_regression_is_shown_as_no_percentage():
    [guess] = passes(*saved(CLASSIFIER, "bert", **HEADS[2]), *TEXT).predictions[0]["top5"]
    assert wording.guess(guess) == f"0 {guess['score']:.3g}"


@pytest.mark.parametrize("head", HEADS[1:])
def test_a_head_without_a_softmax_has_the_loss_of_transformers(head):
    saved(CLASSIFIER, "bert", **head)
    model = Transformers("saved")
    task = task_of(model.inputs)
    network, ids = model.build(model.num_classes, True), torch.tensor([[4, 6], [5, 7]])
    label = torch.tensor([0, head["num_labels"] - 1])
    theirs = network(ids, labels=torch.eye(head["num_labels"])[label]).loss
    torch.testing.assert_close(task.wrap(network)(ids, torch.ones_like(ids), label)["loss"], theirs)


@pytest.mark.slow
def test_an_executable_keeps_the_kind_of_its_head():
    keys = (*saved(CLASSIFIER, "bert", **HEADS[1]), "mode.save_executable=true", "mode.layers=false")
    compiled = passes(*keys)
    assert passes(f"executable={compiled.executable}").predictions[0]["top5"] == compiled.predictions[0]["top5"]


@pytest.mark.slow
def test_a_head_with_one_output_learns():
    assert matches(*saved(CLASSIFIER, "bert", num_labels=1), "mode=train", "mode.steps=3").losses[0] > 0


@pytest.mark.parametrize(("auto", "task"), [("AutoModelForCausalLM", "causal_lm"), (CLASSIFIER, "text_classification")])
@pytest.mark.parametrize("args", [{}, {"sliding_window": 3}])
def test_the_class_is_the_one_that_auto_config_chooses(auto, task, args):
    saved(auto, "mistral", num_key_value_heads=2, head_dim=8, layer_types=["full_attention"])
    model = Transformers("saved", args=args)
    assert model.inputs.task == task
    assert type(model.build(model.num_classes, True)) is type(getattr(transformers, auto).from_pretrained("saved"))


@pytest.mark.parametrize("name", ["t5gemma", "mbart", "bart"])
def test_a_decoder_is_given_what_transformers_gives_it(name):
    model = Transformers(name, task="seq2seq", shrink=True)
    batch = Samples(DataRequest(model.inputs, False, 2, 1, 0)).batch([0, 1])
    theirs, used = model.build(None, False).prepare_decoder_input_ids_from_labels(batch["labels"]), batch["labels"] >= 0
    assert torch.equal(batch["decoder_input_ids"][used], theirs[used])


def test_the_generation_config_survives_other_weights_and_training():
    keys = saved("AutoModelForCausalLM", "llama")
    # transformers loads this one, but refuses to save it.
    Path("saved/generation_config.json").write_text(json.dumps({"eos_token_id": [3, 7], "temperature": 0.5}))
    assert Transformers("saved").build(None, False).generation_config.eos_token_id == [3, 7]
    trained = passes(*keys, *TEXT, "mode=train", "mode.epochs=2", "model.checkpoint=saved/model.safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(trained.folder / "transformers")
    assert theirs.generation_config.eos_token_id == [3, 7]
    assert theirs.generation_config.use_cache is not False
    assert theirs.config.use_cache
