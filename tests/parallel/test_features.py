"""Ranks together with the other features, on small models of our own."""

import os
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import runner
from runner.errors import InvalidInput
from tests.plugins import plans
from tests.support import colour_folders, custom, failure, matches, plan, run_job

pytestmark = pytest.mark.usefixtures("forked")
slow = pytest.mark.slow

RANKS = ("device=cpu", "mode=train", "mode.replicas=2", "batch_size=2", "mode.steps=4")
SGD = {"name": "sgd", "lr": 0.1}


def mlp(num_classes=5):
    blocks = [nn.Sequential(nn.Linear(9, 9), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 9), *blocks, nn.Linear(9, num_classes))


MLP = ("model=custom", f"model.factory={__name__}.mlp", "model.input_shape=[12]", "data=synthetic")


def wrong_tanh(graph, inputs):
    """A compiler. It would pass if the model's layers were left to eager PyTorch."""
    for node in graph.graph.nodes:
        if node.target is torch.tanh:
            node.target = functional.softsign
    graph.recompile()
    return graph.forward


class Tagger(nn.Module):
    """Its loss is the mean over the labelled rows: of this rank, or of all."""

    def __init__(self, counts_all):
        super().__init__()
        self.layers, self.counts_all = mlp(), counts_all

    def forward(self, x, labels):
        logits, count = self.layers(x), (labels >= 0).sum().float()
        if self.counts_all and dist.is_initialized():
            dist.all_reduce(count)
            count = count / dist.get_world_size()
        return {"loss": functional.cross_entropy(logits, labels, reduction="sum") / count, "scores": logits}


def uneven():
    torch.manual_seed(0)
    return {"x": torch.randn(8, 12), "labels": torch.tensor([0, 1, 2, 3, 4, -100, -100, -100])}


def weights(result):
    return safetensors.torch.load_file(Path(result.folder, "weights.safetensors"))


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tp"])
def test_batch_norm_dropout_accumulation_and_an_evaluation(parallel):
    data = (
        "data=images",
        f"data.path={colour_folders('colours')}",
        "mode.global_batch_size=8",
        "mode.steps=null",
        "mode.epochs=8",
    )
    result = matches(*custom("with_dropout"), *RANKS, *data, "optimizer.max_grad_norm=1", f"mode.parallel={parallel}")
    assert result.checks["randomness"].passed
    assert "the evaluation runs in one process" in result.checks["evaluation"].notes


@slow
def test_a_checkpoint_goes_on_under_another_plan_and_number_of_ranks():
    data = "model.input_shape=[3,2,2]", "data=images", f"data.path={colour_folders('colours', each=12)}"
    job = (*MLP, *RANKS, *data, "optimizer=adamw", "mode.global_batch_size=12", "mode.repeat_batch=false")
    whole = run_job(*job, "mode.replicas=1", "mode.steps=6")
    first = run_job(*job, "mode.parallel=fsdp", "mode.steps=2")
    second = run_job(*job, "mode.parallel=tp", "mode.replicas=3", f"mode.resume={first.folder}")
    last = run_job(*job, "mode.replicas=1", "mode.steps=6", f"mode.resume={second.folder}")
    assert (first.evidence, second.evidence, second.warnings) == ("matched", "matched", [])
    assert last.losses == pytest.approx(whole.losses, rel=1e-5)
    torch.testing.assert_close(weights(last), weights(whole), rtol=1e-4, atol=1e-6)


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tp"])
def test_with_a_compiler(parallel):
    job = (*MLP, *RANKS, "device=torch", f"mode.parallel={parallel}")
    assert matches(*job, "device.compiler=aot_eager", "device.allow_fallback=false").checks["layers"].passed
    assert failure("layers", *job, f"device.compiler={__name__}.wrong_tanh").reason.startswith(("2 (", "3 ("))


@slow
@pytest.mark.parametrize(("optimizer", "parallel"), [("muon", "fsdp"), ("two_groups", "tp"), ("adafactor", "ddp")])
def test_with_a_custom_optimizer_and_its_checkpoint(optimizer, parallel):
    job = (*MLP, *RANKS, "optimizer=custom", f"optimizer.factory=tests.plugins.optimizers.{optimizer}")
    first = matches(*job, f"mode.parallel={parallel}", "mode.steps=2")
    resumed = matches(*job, f"mode.parallel={parallel}", f"mode.resume={first.folder}")
    assert resumed.checks["update"].passed
    alone = run_job(*job, "mode.replicas=1", "mode.global_batch_size=4")
    assert resumed.losses == pytest.approx(alone.losses, rel=1e-3)


@slow
def test_a_missing_reduction_under_a_custom_optimizer_is_named():
    job = (*MLP, *RANKS, "optimizer=custom", "optimizer.factory=torch.optim.Adam")
    check = failure("sharding", *job, "mode.parallel=tests.plugins.plans.only_the_first_rank_gets_the_mean")
    assert check.reason.startswith("the change of ")


@slow
def test_with_a_compiled_update():
    job = (*MLP, *RANKS, "device=torch", "device.compiler=aot_eager", "device.compile_update=true", "optimizer=adamw")
    result = matches(*job, "mode.parallel=fsdp")
    assert (result.provenance["update"], result.checks["update"].passed) == ("compiled", True)


def fails_with_taps(graph, inputs):
    if "zeros" in graph.code:
        raise NotImplementedError("too many inputs")
    return graph.forward


@slow
def test_no_job_passes_without_layers_on_its_ranks():
    check = failure("require", *MLP, *RANKS, "device=torch", f"device.compiler={__name__}.fails_with_taps")
    assert check.reason.startswith("layers was not run")


@slow
def test_with_a_transform():
    job = (*MLP, *RANKS, "mode.parallel=fsdp")
    assert matches(*job, f"model.transform={__name__}.tanh_by_hand").checks["replacement"].passed
    result = run_job(*job, f"model.transform={__name__}.tanh_by_hand", "model.transform_args.factor=2.02")
    assert (result.checks["layers"].passed, result.provenance["at_fault"]) == (False, "replacement")


def tanh_by_hand(model, factor=2):
    model[2][1].forward = lambda x: 2 * torch.sigmoid(factor * x) - 1


def wrong_when_symbolic(graph, inputs):
    return wrong_tanh(graph, inputs) if any(isinstance(x, torch.SymInt) for x in inputs) else graph.forward


@slow
def test_with_further_shapes():
    job = (*MLP, *RANKS, "device=torch", "mode.parallel=fsdp", "mode.shapes.batch=3")
    assert matches(*job, "device.compiler=eager").metrics["recompiles"] == 1
    result = run_job(*job, f"device.compiler={__name__}.wrong_when_symbolic")
    assert result.message.startswith("shapes: at batch 3")
    assert result.checks["layers"].reason.startswith(("at batch 3, 2 (", "at batch 3, 3 ("))


@slow
def test_float16_and_a_profile():
    result = matches(*MLP, *RANKS, "mode.parallel=fsdp", "device.precision=fp16", "profile=true")
    assert any("mm" in row["operator"] for row in result.profile)


def test_a_mean_over_each_ranks_own_tokens_fails_and_a_parameter_is_named():
    found = runner.check(Tagger(counts_all=False), uneven(), device="cpu", optimizer=SGD, replicas=2)
    assert not found
    assert "The gradient of layers." in found.checks["accumulation"].reason


def test_a_loss_that_counts_the_tokens_of_all_ranks_matches():
    found = runner.check(Tagger(counts_all=True), uneven(), device="cpu", optimizer=SGD, replicas=2, parallel="fsdp")
    assert found, found
    assert found.checks["sharding"].notes == ["2 ranks compute 2 shares of the rows, which the forward pass joins"]
    assert any("the output of layers.2" in row["tensor"] for row in found.tensors if row["check"] == "layers")


class Reentrant(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 9), nn.Linear(9, 5)

    def forward(self, x):
        return checkpoint(self.second, self.first(x).tanh(), use_reentrant=True)


class Routed(nn.Module):
    """Each layer gets a gradient on one rank only, and the third on none."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(12, 5) for _ in range(3))

    def forward(self, x):
        return torch.stack([self.layers[int(row[0] > 0)](row) for row in x])


@slow
@pytest.mark.parametrize("network", [Reentrant, Routed])
def test_what_ddp_needs_to_be_told(network):
    x = torch.randn(4, 12)
    x[:, 0] = torch.tensor([-1, -1, 1, 1])
    found = runner.check(network(), x, device="cpu", optimizer=SGD, replicas=2)
    assert found, found


@slow
def test_ranks_with_the_same_rows_must_draw_the_same_masks():
    result = run_job(*custom("with_dropout"), *RANKS, "mode.parallel=tests.plugins.plans.draws_its_own_masks")
    assert (result.verdict, result.checks["parity"].passed) == ("failed", True)
    assert "on rank 1 against rank 0 after one step" in result.message


@slow
def test_a_drift_during_the_run_is_found():
    result = run_job(*MLP, *RANKS, "mode.steps=20", "mode.parallel=tests.plugins.plans.drifts_late")
    assert result.message.startswith("sharding: the change of 1.weight on rank 1 against rank 0 after the run")


@slow
def test_locating_says_that_one_process_is_right():
    found = runner.check(
        mlp(), uneven()["x"], device="cpu", optimizer=SGD, replicas=2, parallel=plans.ddp_sums, locate=True
    )
    assert found.located.message.startswith("the sharded step differs from the same step in one process in ")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("is_killed", "rank 1 was killed by SIGKILL, which often means that memory ran out"),
        ("raises", "rank 1 fails: ZeroDivisionError: division by zero"),
        pytest.param("hangs", f"rank 1 hangs at {plans.__file__}:", marks=slow),
        pytest.param("is_stopped", "rank 1 hangs; the others have waited for 5 s", marks=slow),
    ],
)
def test_a_rank_that_dies_or_hangs_ends_the_job_with_its_cause(fault, message, monkeypatch):
    monkeypatch.setattr("runner.devices.parallel.ranks.GRACE_S", 1.0)
    patience = ["timeout=20"] if "hangs" in message else []
    result = run_job(*MLP, *RANKS, f"mode.parallel=tests.plugins.plans.{fault}", *patience)
    assert (result.verdict, result.evidence != "matched") == ("error", True)
    assert result.message.startswith(message)


def signalled(model, mesh):
    os.kill(os.getpid(), signal.SIGTERM)
    return nn.parallel.DistributedDataParallel(model)


def test_ranks_leave_a_schedulers_signal_to_the_job():
    matches(*MLP, *RANKS, f"mode.parallel={__name__}.signalled")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mode.parallel=tests.plugins.plans.plain_shards", "the plan changes the shape of 1.weight. Make each shard"),
        ("mode.parallel=fsdp device=onnxruntime", "device=onnxruntime does not support mode.parallel"),
    ],
)
def test_what_cannot_be_checked_is_refused(overrides, message):
    result = run_job(*MLP, *RANKS, *overrides.split())
    assert (result.verdict, result.message[: len(message)]) == ("invalid", message)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mode=train mode.parallel=fsdp", "needs mode.replicas=2 or more"),
        ("mode=infer mode.parallel=tp mode.replicas=2", "which mode=infer does not run"),
        ("mode=train mode.parallel=fsdp2 mode.replicas=2", "is none of ddp, fsdp, tp"),
    ],
)
def test_no_job_passes_without_the_plan_that_it_names(overrides, message):
    with pytest.raises(InvalidInput, match=message):
        plan(*overrides.split())
