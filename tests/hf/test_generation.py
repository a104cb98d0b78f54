"""`mode=generate`, and routing among experts."""

import pytest
import torch

from runner.checks.zero_init import randomize_zero_init
from runner.models.hf import Transformers
from runner.step import Step
from runner.tasks.causal_lm import PROMPTS
from runner.tasks.tokenizers import ByteTokenizer
from tests.checks.support import TRAIN, blamed, simulated
from tests.hf.support import altered, saved, tiny
from tests.support import command, failure, matches, passes, read_result, run_job

GENERATE = ("mode=generate", "mode.steps=4")


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma3_text", "jamba"])
def test_the_text_is_that_of_transformers_own_generate(name):
    """Among these are learned positions, sliding windows that the prompts outgrow, and recurrent layers."""
    result = passes(*tiny(name, "mode=generate", "mode.steps=6", "mode.layers=false", "device=cpu", "batch_size=8"))
    model = Transformers(name, shrink=True)
    torch.manual_seed(0)
    network = model.build(None, False).eval()
    randomize_zero_init(Step(Logits(network), {"input_ids": torch.ones(1, 2).long()}, root="network"))
    tokenizer, ends = ByteTokenizer(model.inputs.tokens), network.generation_config.eos_token_id
    for prompt, generated in zip(PROMPTS, result.generated, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        new = network.generate(ids, attention_mask=ids >= 0, max_new_tokens=6, do_sample=False, use_cache=True)[
            0, len(prompt) :
        ]
        assert (generated["prompt"], generated["text"]) == (prompt, tokenizer.decode(new[new != ends].tolist()))


class Logits(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids):
        return self.network(input_ids).logits


@pytest.mark.slow
def test_the_command_shows_both_texts_and_the_speed():
    keys = (*saved("AutoModelForCausalLM", "llama"), "data=text", "data.text=the cat sat")
    done = command(*keys, *GENERATE, "tracking=false", "hydra.run.dir=out")
    result = read_result()
    assert (done.returncode, result["evidence"]) == (0, "matched"), done.stdout
    [generated] = result["generated"]
    assert generated["text"] == generated["reference_text"] != ""
    assert f"{generated['text']!r}" in done.stdout
    assert min(result["metrics"]["time_to_first_token_ms"], result["metrics"]["tokens_per_s"]) > 0
    assert result["checks"]["layers"]["widest_limit"] < 0.01  # padding on the left does not blur it


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
def test_a_fault_in_the_caches_position_is_caught(arithmetic):
    reason = failure("parity", *tiny("llama", *GENERATE), *altered("cache_one_place_late", arithmetic)).reason
    assert ("kv_cache" in reason or "logits" in reason, "decoding step 1" in reason) == (True, True)


def test_a_small_fault_in_decoding_alone_is_caught_in_16_bits():
    reason = failure("parity", *tiny("llama", *GENERATE), *altered("values_scaled_in_decoding", "bf16")).reason
    assert "_values in decoding step 1 is 1.02 times" in reason


@pytest.mark.parametrize("arithmetic", ["bf16", "mncore_half"])
def test_a_correct_16_bit_device_generates(arithmetic):
    assert matches(*tiny("mixtral", *GENERATE), *simulated(arithmetic)).checks["layers"].passed


@pytest.mark.parametrize(
    "keys",
    [
        ("device=cpu", "device.precision=bf16"),
        ("device=cpu", "device.precision=fp16"),
        ("device=cpu", "device.precision=bf16", "model.args.dtype=bfloat16"),
        ("device=torch", "device.type=lazy"),
    ],
    ids=" ".join,
)
def test_the_cache_follows_the_devices_precision_and_place(keys):
    result = matches(*tiny("llama", "mode=generate", "mode.steps=3", "data=text", "data.text=the cat"), *keys)
    assert result.checks["layers"].passed


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (("model=linear",), "needs a causal language model"),
        (tiny("bert"), "model.task=causal_lm"),
        (tiny("llama", "data=text", "data.text=too long", "model.sequence_length=4"), "has 8 tokens"),
    ],
)
def test_what_cannot_generate_is_refused(keys, complaint):
    result = run_job(*keys, "mode=generate")
    assert (result.exit_code, complaint in result.message) == (2, True), result.message


def with_tied_experts():
    def tie(model):
        model.model.layers[0].mlp.gate.weight.data[1:] = model.model.layers[0].mlp.gate.weight.data[1]
        return model

    return saved("AutoModelForCausalLM", "mixtral", tie, num_key_value_heads=2, num_local_experts=4)


@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
@pytest.mark.parametrize("change", ["later_of_equal_experts", "earlier_of_equal_experts"])
def test_a_tie_between_experts_is_no_fault(change, mode):
    layers = passes(*with_tied_experts(), "data=synthetic", *mode, *altered(change)).checks["layers"]
    assert (layers.passed, layers.median_limit < 2e-4) == (True, True)


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
def test_one_wrong_expert_is_blamed_on_the_router(arithmetic):
    result = run_job(*tiny("mixtral"), *altered("one_wrong_expert", arithmetic))
    assert (result.exit_code, blamed(result)) == (1, {(f"model.layers.{n}.mlp.gate", "forward") for n in (0, 1)})
