"""A Llama on two ranks: right plans match, and wrong ones fail with the name of a parameter."""

import itertools
import os

import pytest

from tests.models.hf.support import SMALL, saved
from tests.support import matches, run_job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]

TEXTS = "the cat sat on the mat under a\na dog ran under the tree\ngood cat ran\nbad dog\n"
FIRST = "model.layers.0"
# With a parameter that the message must name. A prefix stands for any that the fault reaches.
FAULTS = {
    "ddp_sums": "model.",
    "ddp_divides_twice": "model.",
    "fsdp_sums_in_one_block": "model.layers.1.",
    "nothing_is_reduced": "model.",
    "ddp_forgets_a_norm": f"{FIRST}.input_layernorm.weight",
    "fsdp_forgets_a_norm": f"{FIRST}.input_layernorm.weight",
    "only_the_first_rank_gets_the_mean": "model.",
    "tp_forgets_the_forward_sum": f"{FIRST}.",
    "tp_forgets_the_backward_sum": f"{FIRST}.",
    "tp_forgets_to_sum_a_norms_gradient": f"{FIRST}.post_attention_layernorm.weight",
    "fsdp_clips_by_the_local_norm": "model.",
    "tp_clips_by_the_local_norm": "model.",
    "tp_unties_the_head": "model.embed_tokens.weight",
    "each_rank_takes_the_mean_of_its_tokens": "model.",
    "fsdp_keeps_gathered_weights": f"{FIRST}.",
    "one_shard_is_gathered_only_once": f"{FIRST}.mlp.up_proj.weight",
    "each_rank_loads_the_first_shard": f"{FIRST}.mlp.up_proj.weight",
}


@pytest.fixture
def llama(tmp_path, monkeypatch):
    monkeypatch.setitem(SMALL, "num_hidden_layers", 2)
    (tmp_path / "texts.txt").write_text(TEXTS)
    model = saved("AutoModelForCausalLM", "llama", tie_word_embeddings=True)
    data = "data=text", "data.path=texts.txt", "mode.repeat_batch=true"
    return *model, *data, "device=cpu", "mode=train", "mode.replicas=2", "mode.steps=3", "optimizer.max_grad_norm=1"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tp"])
def test_torchs_own_plans_match(llama, plan, precision):
    result = matches(*llama, f"mode.parallel={plan}", f"device.precision={precision}")
    assert all(result.checks[name].passed for name in ("sharding", "layers", "update"))
    rows = "all 2 ranks compute the same rows" if plan == "tp" else "2 ranks compute 2 shares of the rows"
    assert result.checks["sharding"].notes == [rows]


@pytest.mark.parametrize(
    ("plan", "more"),
    [
        ("sequence_parallel_norm", ""),
        ("fsdp_with_checkpoints", "mode.global_batch_size=8 optimizer=sgd"),
        ("fsdp_in_bfloat16", "device.precision=bf16"),
        ("scales_first_and_sums", ""),
        ("two_dimensions", "mode.replicas=4"),
    ],
)
def test_a_users_right_plan_matches(llama, plan, more):
    matches(*llama, f"mode.parallel=tests.plugins.plans.{plan}", *more.split())


ONE_OF_EACH_KIND = [
    "fsdp_sums_in_one_block",
    "tp_forgets_to_sum_a_norms_gradient",
    "fsdp_clips_by_the_local_norm",
    "tp_unties_the_head",
    "each_rank_takes_the_mean_of_its_tokens",
    "one_shard_is_gathered_only_once",
]
# `make test-sharding` tries them all.
TRIED = (
    itertools.product(FAULTS, ["fp32", "bf16"])
    if os.environ.get("TEST_ALL_PLANS")
    else itertools.product(ONE_OF_EACH_KIND, ["bf16"])
)


@pytest.mark.parametrize(("fault", "precision"), list(TRIED))
def test_a_wrong_plan_fails_and_a_parameter_is_named(llama, fault, precision):
    result = run_job(*llama, f"mode.parallel=tests.plugins.plans.{fault}", f"device.precision={precision}")
    assert (result.verdict, result.evidence) == ("failed", "ran"), result.message
    named = [word for word in result.message.replace(":", " ").split() if word.rstrip(",;.").endswith(".weight")]
    assert any(word.startswith(FAULTS[fault]) for word in named), result.message
