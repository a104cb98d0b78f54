"""`mode=generate`, and routing among experts."""

import pytest
import torch

from runner.checks.judging import Finding, Rules, Subject, compare, conclude
from runner.checks.padding import choose_padding
from runner.checks.parity.generation import of_both_programs
from runner.checks.zero_init import randomize_zero_init
from runner.data import DataRequest
from runner.datasets.samples import Samples
from runner.formats import FORMATS
from runner.models.hf import Transformers
from runner.reference import Reference
from runner.step import Step
from runner.tasks import task_of
from runner.tasks.causal_lm import PROMPTS
from runner.tasks.padding import on_the_left, on_the_right
from runner.tasks.tokenizers import ByteTokenizer
from tests.checks.support import TRAIN, blamed, simulated
from tests.models.hf.support import altered, saved, tiny
from tests.support import command, failure, matches, passes, read_result, run_job

GENERATE = ("mode=generate", "mode.steps=4")


def network_of(name):
    """With the weights that a job gives it, and its tokenizer."""
    model = Transformers(name, task="causal_lm", shrink=True)
    torch.manual_seed(0)
    network = model.build(None, False).eval()
    randomize_zero_init(Step(Logits(network), {"input_ids": torch.ones(1, 2).long()}, root="network"))
    return network, ByteTokenizer(model.inputs.tokens)


def generated_on_the_host(name):
    return passes(*tiny(name, "model.task=causal_lm", "mode=generate", "mode.steps=6", "device=cpu", "batch_size=8"))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "mistral", "gemma3_text", "jamba", "mamba", "bart"])
def test_the_text_is_that_of_transformers_own_generate_for_the_prompt_alone(name):
    """Among these are learned positions, ALiBi, sliding windows that the prompts outgrow, and recurrent layers."""
    result = generated_on_the_host(name)
    network, tokenizer = network_of(name)
    plain = {"do_sample": False, "use_cache": True, "forced_eos_token_id": None}
    for prompt, generated in zip(PROMPTS, result.generated, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        new = network.generate(ids, attention_mask=ids >= 0, max_new_tokens=6, **plain)[0, len(prompt) :]
        text = tokenizer.decode(new[new != network.generation_config.eos_token_id].tolist())
        assert (generated["prompt"], generated["text"]) == (prompt, text)
    assert any("one length" in warning for warning in result.warnings) == (name == "bart")


@pytest.mark.parametrize(
    ("name", "dtype", "padding"),
    [
        ("roberta", "float32", on_the_right),  # its first position is not 0
        ("blenderbot-small", "bfloat16", on_the_right),  # rounding could hide what the padding does to it
        ("inkling_text", "float32", on_the_left),  # it reads the cache's length before a write, and uses it after
        ("doge", "float32", on_the_left),  # it chooses among equal scores, which is no effect of the padding
    ],
)
def test_the_padding_follows_what_the_model_computes(name, dtype, padding):
    model = Transformers(name, task="causal_lm", shrink=True, args={"dtype": dtype})
    inputs = task_of(model.inputs).for_generation(4)
    task, dataset = task_of(inputs), Samples(DataRequest(inputs, False, 2, 1, 0))
    torch.manual_seed(0)
    step = Step(task.wrap(model.build(None, False)), dataset.batch([0, 1]), root=task.root)
    assert choose_padding(task, Reference(step), dataset) is padding


def test_prompts_padded_on_the_right_are_compiled_and_checked():
    keys = tiny("bart", "model.task=causal_lm", "mode=generate", "mode.steps=3", "mode.layers=false")
    result = matches(*keys, "device=onnxruntime")
    assert [each["prompt"] for each in result.generated] == list(PROMPTS)
    assert all(each["text"] == each["reference_text"] for each in result.generated)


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
    assert "kv_cache" in reason or "logits" in reason
    assert "decoding step 1" in reason


@pytest.mark.parametrize(
    "fault",
    [
        "ForgetsItsWrites",
        "CommitsOnlyWhenRead",
        "AttendsBeforeItWrites",
        "PositionOneTooLow",
        "FrozenPosition",
        "FrozenCachePosition",
        "FrozenMask",
    ],
)
@pytest.mark.slow
def test_a_stale_cache_or_a_wrong_position_is_caught_under_autocast_after_a_long_prompt(fault):
    """Rounded to bfloat16, the angles of such positions are mostly noise."""
    device = ("device=torch", "device._target_=tests.plugins.decoding.WrongDecoding", f"+device.fault={fault}")
    prompt = ("data=text", f"data.text={'the cat sat on a mat ' * 12}", "model.sequence_length=256")
    keys = tiny("llama", "mode=generate", "mode.steps=3", "mode.layers=false", *prompt)
    assert "in decoding step" in failure("parity", *keys, *device, "device.precision=bf16").reason


@pytest.mark.parametrize("program", ["prefill", "decoding"])
def test_a_check_that_ran_on_one_program_alone_has_not_passed(program):
    rules, same = Rules(FORMATS["fp32"]), {Subject("layer", "x"): torch.ones(3).detach}
    findings = dict.fromkeys(["prefill", "decoding"], conclude(compare(same, same, (), rules), rules))
    assert of_both_programs(*findings.values(), rules).check.passed
    findings[program] = Finding.not_run("it does not compile")
    check = of_both_programs(*findings.values(), rules).check
    assert (check.passed, check.due, check.reason) == (None, True, f"in {program}, it does not compile")


def test_a_small_fault_in_decoding_alone_is_caught_in_16_bits():
    reason = failure("parity", *tiny("llama", *GENERATE), *altered("values_scaled_in_decoding", "bf16")).reason
    assert "_values in decoding step 1 is 1.02 times" in reason


@pytest.mark.parametrize("arithmetic", ["bf16", "mncore_half"])
@pytest.mark.slow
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
        (tiny("gpt_neo"), "does not give the logits of a prompt alone"),  # it counts its window from the cache's end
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
    """Such ties leave parity nothing to judge in inference."""
    job = (*with_tied_experts(), "data=synthetic", *mode, *altered(change), "mode.require=ran")
    layers = passes(*job).checks["layers"]
    assert layers.passed is True
    assert layers.median_limit < 2e-4


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
@pytest.mark.slow
def test_one_wrong_expert_is_blamed_on_the_router(arithmetic):
    result = run_job(*tiny("mixtral"), *altered("one_wrong_expert", arithmetic))
    assert (result.exit_code, blamed(result)) == (1, {(f"model.layers.{n}.mlp.gate", "forward") for n in (0, 1)})
