"""`model=hf`: its names, tasks, data and weights."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

from runner.data import DataRequest
from runner.datasets.samples import Samples
from runner.datasets.synthetic import Synthetic
from runner.models.hf import Transformers
from runner.storage.results import read_sweep
from tests.checks.support import TRAIN, simulated
from tests.models.hf.support import WORDS, saved, tiny
from tests.support import command, matches, passes, run_job

ON_CPU = ("device=cpu",)
CORPUS = "the cat sat on the mat\n\na naïve dog ran under a tree\nthe 猫 sat\n"


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("llama", TRAIN),
        *((name, ()) for name in ("mixtral", "bert", "t5", "vit")),
    ],
)
@pytest.mark.slow
def test_shrunken_types_match(name, mode):
    assert matches(*tiny(name), *mode).checks["layers"].passed


@pytest.mark.parametrize("arithmetic", ["bf16", "mncore_half"])
@pytest.mark.slow
def test_a_correct_16_bit_device_trains_a_mixture_of_experts(arithmetic):
    assert matches(*tiny("mixtral"), *TRAIN, *simulated(arithmetic)).checks["layers"].passed


def test_shrinking_keeps_the_features():
    gemma, deepseek = (Transformers(name, shrink=True).build(None, False) for name in ("gemma3_text", "deepseek_v3"))
    assert set(gemma.config.layer_types) == {"sliding_attention", "full_attention"}
    assert gemma.config.num_key_value_heads < gemma.config.num_attention_heads
    assert gemma.config.sliding_window < Transformers("gemma3_text", shrink=True).inputs.tokens.sequence_length
    assert [type(layer.mlp).__name__ for layer in deepseek.model.layers] == ["DeepseekV3MLP", "DeepseekV3MoE"]
    assert max(model.num_parameters() for model in (gemma, deepseek)) < 500_000


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
@pytest.mark.parametrize("data", ["samples", "synthetic"])
def test_the_default_batch_has_padding(name, data):
    request = DataRequest(Transformers(name, shrink=True).inputs, False, 2, 1, 0)
    dataset = Samples(request) if data == "samples" else Synthetic(request)
    assert dataset.batch([0, 1])["attention_mask"].unique().tolist() == [0, 1]


def test_the_loss_and_the_top_5_are_those_of_transformers():
    keys = saved("AutoModelForCausalLM", "llama")
    result = matches(*keys, "data=text", "data.text=the cat sat on")
    ids = torch.tensor([[WORDS.index(word) for word in ("the", "cat", "sat", "on")]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained("saved")(ids, labels=ids)
    assert result.metrics["loss"] == pytest.approx(theirs.loss.item(), rel=1e-5)
    labels = [guess["label"] for guess in result.predictions[0]["top5"]]
    assert labels == [repr(WORDS[index]) for index in theirs.logits[0, -1].topk(5).indices]


def test_a_mask_in_the_text_is_filled():
    result = passes(*saved("AutoModelForMaskedLM", "bert"), "data=text", "data.text=the [MASK] sat", *ON_CPU)
    assert [(each["input"], each["target"]) for each in result.predictions] == [("the [MASK] sat (token 1)", None)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_trained_weights_load_in_transformers(encoding):
    Path("corpus.txt").write_bytes(CORPUS.replace("\n", "\r\n").encode(encoding))
    keys = (*saved("AutoModelForCausalLM", "llama"), "data=text", "data.path=corpus.txt", *ON_CPU)
    trained = passes(*keys, "mode=train", "mode.steps=40", "optimizer.lr=0.02")
    assert trained.provenance["data"]["examples"] == 3
    generator = transformers.pipeline("text-generation", str(trained.folder / "transformers"))
    assert (
        generator("a naïve", max_new_tokens=3, do_sample=False, return_full_text=False)[0]["generated_text"].strip()
        == "dog ran under"
    )


def test_a_text_classifier_learns_its_folders():
    for name in ("good", "bad"):
        for number, text in enumerate([f"the {name} cat", f"a {name}\ndog", f"{name} " * 20]):
            Path("reviews", name).mkdir(parents=True, exist_ok=True)
            Path("reviews", name, f"{number}.txt").write_text(text)
    keys = (*saved("AutoModelForMaskedLM", "bert"), "model.task=text_classification", "data=text", "data.path=reviews")
    result = passes(*keys, *ON_CPU, "mode=train", "mode.epochs=20", "optimizer.lr=0.01")
    assert result.metrics["top1_accuracy"] == 1
    assert any("2 of 6 texts" in each for each in result.warnings)
    assert any("lacks these weights" in each for each in result.warnings)
    assert json.loads((result.folder / "transformers/config.json").read_text())["id2label"] == {"0": "bad", "1": "good"}


def test_micro_batches_add_up_to_the_whole_batch():
    keys = (*tiny("llama"), *ON_CPU, *TRAIN)
    assert passes(*keys, "mode.global_batch_size=4").losses == pytest.approx(passes(*keys, "batch_size=4").losses, 1e-5)


def test_weights_in_bfloat16_are_cast_with_a_note():
    keys = saved("AutoModelForCausalLM", "llama", lambda model: model.bfloat16())
    assert "stored in bfloat16, and are cast to float32" in matches(*keys).warnings[0]
    assert matches(*keys, "model.args.dtype=bfloat16", *simulated("fp32")).checks["layers"].widest_limit >= 0.01


@pytest.mark.slow
def test_code_from_a_repository_runs_only_on_request():
    keys = saved("AutoModelForCausalLM", "llama")
    Path("saved/own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(Path('ran').absolute())!r}).touch()\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    config = json.loads(Path("saved/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    Path("saved/config.json").write_text(json.dumps(config))
    refused = run_job(*keys, *ON_CPU)
    assert refused.exit_code == 2
    assert "model.trust_remote_code=true" in refused.message
    assert not Path("ran").exists()
    done = command(*keys, *ON_CPU, "model.trust_remote_code=true", "tracking=false", HF_MODULES_CACHE="modules")
    assert (done.returncode, Path("ran").exists()) == (0, True), done.stdout


def test_an_executable_runs_without_the_models_code():
    compiled = passes(*tiny("llama", "mode.save_executable=true", "mode.layers=false"))
    loaded = passes(f"executable={compiled.executable}")
    assert [each["top5"] for each in loaded.predictions] == [each["top5"] for each in compiled.predictions]


@pytest.mark.slow
def test_a_sweep_takes_wildcards_and_arguments():
    keys = ("model=hf", "model.name=qwen[23]", "model.shrink=true", "model.args.num_hidden_layers=1,3", *ON_CPU)
    assert command("-m", *keys, "tracking=false", "hydra.sweep.dir=out").returncode == 0
    results = [entry.result for entry in read_sweep(Path("out"))[0]]
    assert sorted(result.model for result in results) == ["qwen2", "qwen2", "qwen3", "qwen3"]
    assert len({result.provenance["weights"]["sha256"] for result in results}) == 4


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (tiny("lama"), "Did you mean llama"),
        (tiny("/no/such/folder"), "cannot read the config"),
        (tiny("llama", "model.lora.alpha=2"), "Did you mean lora_alpha"),
        (tiny("llama", "model.args.hiden_size=8"), "Did you mean hidden_size"),
        (tiny("llama", "model.task=speech"), "It has causal_lm, text_classification"),
        (tiny("llama", "model.args.attn_implementation=some/kernel"), "model.trust_remote_code"),
        (tiny("llama", "data=images", "data.path=."), "images need a model"),
        (tiny("vit", "data=text", "data.text=a"), "needs a model that takes text"),
    ],
)
def test_bad_input_is_named(keys, complaint):
    result = run_job(*keys)
    assert (result.exit_code, complaint in result.message) == (2, True), result.message


def test_without_transformers_the_job_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = run_job(*tiny("llama"))
    assert result.exit_code == 3
    assert "pip install transformers" in result.message
