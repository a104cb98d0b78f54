"""`model=hf` with a LoRA adapter: a saved one, or a new one."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from runner.models.hf import Transformers
from runner.storage.weights import read_weights
from tests.models.hf.support import WORDS, saved, tiny
from tests.support import matches, passes, run_job

TEXT = ("device=cpu", "data=text", "data.text=the cat sat on")
IDS = torch.tensor([[WORDS.index(word) for word in ("the", "cat", "sat", "on")]])
TRAIN = ("mode=train", "mode.epochs=3", "optimizer.lr=0.01")


def adapter(folder="adapter", auto="AutoModelForCausalLM", task_type="CAUSAL_LM", **config):
    """The keys of a job, and the model as peft has it."""
    keys = saved("AutoModelForCausalLM", "llama")
    base = getattr(transformers, auto).from_pretrained(str(Path("saved").absolute()), **config)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type=task_type, init_lora_weights=False))
    model.save_pretrained(folder)
    return (*keys, f"model.name={folder}"), model.eval()


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss.item()


def without(file, part):
    tensors = safetensors.torch.load_file(file)
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items() if part not in name}, file)


@pytest.mark.parametrize("folder", ["adapter", "saved"])
def test_an_adapter_gives_the_loss_that_peft_gives(folder):
    keys, theirs = adapter(folder)
    result = passes(*keys, *TEXT)
    assert result.metrics["loss"] == pytest.approx(loss_of(theirs), rel=1e-5)
    with theirs.disable_adapter():
        assert result.metrics["loss"] != pytest.approx(loss_of(theirs), rel=1e-3)


@pytest.mark.parametrize("new", [(), ("model.name=saved", "model.lora.init_lora_weights=pissa", "model.lora.r=2")])
def test_training_updates_the_adapter_alone_and_the_result_loads_everywhere(new):
    keys = (*adapter()[0], *new)
    trained = passes(*keys, *TEXT, *TRAIN)
    folder, loss = trained.folder / "transformers", pytest.approx(trained.metrics["loss_after"], rel=1e-4)
    assert trained.metrics["loss_after"] < trained.metrics["loss_before"]
    assert loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(folder)) == loss
    assert loss_of(transformers.AutoModelForCausalLM.from_pretrained(folder)) == loss
    assert passes(*keys, *TEXT, f"model.checkpoint={trained.folder}/weights.safetensors").metrics["loss"] == loss
    shutil.move(folder, "moved")
    assert passes(*keys[:4], *TEXT, "model.name=moved").metrics["loss"] == loss
    if not new:
        before, after = (read_weights(Path(each, "model.safetensors")).tensors for each in ("saved", "moved"))
        torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_classifiers_adapter_brings_its_task_and_its_head():
    keys, theirs = adapter(auto="AutoModelForSequenceClassification", task_type="SEQ_CLS", num_labels=3)
    assert "set model.num_classes" in run_job(*keys, *TEXT).message
    assert "score.weight" in passes(*keys, *TEXT, "model.num_classes=4").warnings[-1]
    result = passes(*keys, *TEXT, "model.num_classes=3")
    assert not any("new head" in warning for warning in result.warnings)
    [prediction] = result.predictions
    expected = theirs(input_ids=IDS).logits[0].softmax(0).sort(descending=True).values.tolist()
    assert [guess["probability"] for guess in prediction["top5"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("folder", "file", "part"),
    [
        ("adapter", "adapter/adapter_model.safetensors", "v_proj.lora_B"),
        ("adapter", "saved/model.safetensors", "up_proj"),
        ("saved", "saved/model.safetensors", "up_proj"),
    ],
)
def test_a_missing_weight_is_refused(folder, file, part):
    keys, _ = adapter(folder)
    without(file, part)
    result = run_job(*keys, *TEXT)
    assert result.exit_code == 2
    assert part in result.message.partition("missing")[2]


def test_other_kinds_of_adapter_are_refused():
    Path("prompt").mkdir()
    Path("prompt/adapter_config.json").write_text(json.dumps({"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM"}))
    assert "no plain LoRA" in run_job("model=hf", "model.name=prompt").message


def test_without_peft_an_adapter_is_not_ignored(monkeypatch):
    keys, _ = adapter("saved")
    monkeypatch.setitem(sys.modules, "peft", None)
    result = run_job(*keys, *TEXT)
    assert result.exit_code == 3
    assert "pip install peft" in result.message


def test_recomputing_runs_each_layer_again():
    network, calls = Transformers("llama", shrink=True, recompute=True, lora={"r": 2}).build(None, False), []
    network.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(None))
    network.train()(input_ids=IDS, labels=IDS).loss.backward()
    assert len(calls) == 2
    assert {"lora_" in name for name, x in network.named_parameters() if x.grad is not None} == {True}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["train", "generate"])
def test_a_shrunken_model_with_lora_matches(mode):
    matches(*tiny("llama", "model.lora.r=4", "model.lora.lora_dropout=0.1"), f"mode={mode}", "mode.steps=3")
