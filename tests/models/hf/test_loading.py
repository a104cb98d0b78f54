"""`model=hf` loads all the weights of a folder or refuses it, and fetches no code unasked."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from runner.models.hf import Transformers
from runner.storage.weights import fingerprint
from tests.models.hf.support import saved, tiny
from tests.support import passes, run_job

WEIGHTS = "saved/model.safetensors"
TRAIN = ("device=cpu", "mode=train", "mode.epochs=1")


def rewrite(rename):
    """Leaves out a tensor whose new name is empty."""
    tensors = {rename(name): x.clone() for name, x in safetensors.torch.load_file(WEIGHTS).items() if rename(name)}
    safetensors.torch.save_file(tensors, WEIGHTS, {"format": "pt"})


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layers.0.", "layers.0._orig_mod."),
    ],
)
def test_weights_that_were_saved_while_compiled_load(rename):
    keys, original = saved("AutoModelForCausalLM", "llama"), fingerprint(safetensors.torch.load_file(WEIGHTS))
    rewrite(rename)
    trained = passes(*keys, *TRAIN)
    assert trained.provenance["weights"]["sha256"] == original
    _, found = transformers.AutoModel.from_pretrained(trained.folder / "transformers", output_loading_info=True)
    assert not found["missing_keys"]


@pytest.mark.parametrize(
    ("lacking", "more"),
    [
        ("lm_head", ()),
        ("up_proj", ()),
        ("up_proj", ("model.task=text_classification", "model.num_classes=3")),
    ],
)
def test_a_missing_weight_is_refused(lacking, more):
    keys = saved("AutoModelForCausalLM", "llama")
    rewrite(lambda name: "" if lacking in name else name)
    result = run_job(*keys, *more, "device=cpu")
    assert result.exit_code == 2
    assert lacking in result.message.partition("missing")[2]


def test_a_new_head_is_all_that_may_have_another_shape():
    keys = (*saved("AutoModelForSequenceClassification", "bert"), "device=cpu", "model.num_classes=3")
    assert "classifier.weight" in passes(*keys).warnings[0]
    assert "of another shape: bert.encoder" in run_job(*keys, "model.args.intermediate_size=8").message


def test_tied_weights_that_are_stored_apart_stay_apart():
    keys = (*saved("AutoModelForCausalLM", "llama"), "model.args.tie_word_embeddings=true", "model.cache_dir=weights")
    original = fingerprint(safetensors.torch.load_file(WEIGHTS))
    loaded, cached = passes(*keys, *TRAIN), passes(*keys, *TRAIN)
    assert loaded.provenance["weights"]["sha256"] == cached.provenance["weights"]["sha256"] == original
    exported = transformers.AutoModelForCausalLM.from_pretrained(loaded.folder / "transformers").state_dict()
    assert fingerprint(exported) == fingerprint(safetensors.torch.load_file(loaded.folder / "weights.safetensors"))


def test_the_result_says_when_weights_are_random_and_tokens_are_bytes():
    keys = (*saved("AutoModelForCausalLM", "llama"), "device=cpu", "mode.steps=1")
    for change in ("model.pretrained=false", "model.shrink=true"):
        assert passes(*keys, change).provenance["weights"]["source"] == "random"
    assert passes(*keys).provenance["data"]["tokenizer"] == str(Path("saved").absolute())
    assert passes(*keys, "model.shrink=true").provenance["data"]["tokenizer"] == "bytes"
    assert Transformers("gpt2").pretrained_source == "random"


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_shrunken_model_trains_on_from_its_own_folder(name):
    batch = ("batch_size=8", "optimizer.lr=1e-4")
    first = passes(*tiny(name), *TRAIN, *batch)
    again = passes("model=hf", f"model.name={first.folder}/transformers", *TRAIN, *batch)
    trained = safetensors.torch.load_file(first.folder / "weights.safetensors")
    assert again.provenance["weights"]["sha256"] == fingerprint(trained)
    assert (again.folder / "transformers/model.safetensors").exists()


@pytest.mark.parametrize("kernel", ["kernels-community/flash-attn2", "flash_attention_2"])
@pytest.mark.parametrize("in_config", [True, False])
def test_a_kernel_is_fetched_only_on_request(kernel, in_config, monkeypatch):
    keys, fetched = (*saved("AutoModelForCausalLM", "llama"), "device=cpu"), []

    def fetch(name, **_):
        fetched.append(name)
        raise OSError("no network")

    monkeypatch.setattr("kernels.get_kernel", fetch)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", fetch)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if in_config:
        config = json.loads(Path("saved/config.json").read_text())
        Path("saved/config.json").write_text(json.dumps({**config, "attn_implementation": kernel}))
        passes(*keys, "model.args.attn_implementation=sdpa")
    else:
        keys = (*keys, f"model.args.attn_implementation={kernel}")
    refused = run_job(*keys)
    assert fetched == []
    assert refused.exit_code == 2
    assert "model.trust_remote_code=true" in refused.message
    assert os.environ["USE_HUB_KERNELS"] == "NO"
    run_job(*keys, "model.trust_remote_code=true")
    assert fetched


def test_a_model_beyond_the_memory_is_refused_before_it_is_built(monkeypatch):
    build = Transformers.build

    def only_on_meta(*arguments, **keywords):
        assert torch.empty(0).is_meta
        return build(*arguments, **keywords)

    monkeypatch.setattr(Transformers, "build", only_on_meta)
    monkeypatch.setattr("runner.workload.initial_weights.total_bytes", lambda: 32e9)
    result = run_job("model=hf", "model.name=llama", "device=cpu")
    assert result.exit_code == 2
    assert "take 27 GB" in result.message
    assert "model.shrink=true" in result.message


def test_kept_initial_weights_do_not_outlive_the_folders():
    def doubled(model):
        model.lm_head.weight.data *= 2
        return model

    job = (*saved("AutoModelForCausalLM", "llama"), "device=cpu", "model.cache_dir=kept")
    passes(*job)
    saved("AutoModelForCausalLM", "llama", doubled)
    assert passes(*job).provenance["weights"]["sha256"] == fingerprint(safetensors.torch.load_file(WEIGHTS))
