"""Accumulation, replicas and recomputation each give the updates of one plain large batch."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from runner.errors import InvalidInput
from runner.models.bert import BertForPretraining, Size
from tests.models.test_bert import RECORDS, REQUEST, BertRecords, write_records
from tests.processes import free_port
from tests.support import command, custom, finish, matches, passes, plan, read_result, run_job, start

# Its micro-batches have different numbers of masked words. SGD, since Adam would hide a wrongly scaled gradient.
BERT = (*RECORDS, "mode=train", "model.dropout=0", "mode.steps=4", "optimizer=sgd", "optimizer.lr=0.1")


@pytest.fixture
def large():
    write_records(20)
    return passes(*BERT, "device=cpu", "batch_size=8")


def assert_same_updates(losses, folder, large):
    assert losses == pytest.approx(large.losses, rel=1e-5)
    weights = [safetensors.torch.load_file(Path(each, "weights.safetensors")) for each in (folder, large.folder)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", ["device=cpu", "mode.exporter=fx2onnx", "mode.exporter=legacy"])
@pytest.mark.slow
def test_accumulation(large, device):
    result = passes(*BERT, device, "batch_size=2", "mode.global_batch_size=8")
    assert_same_updates(result.losses, result.folder, large)


def test_accumulation_with_batch_norm_dropout_and_clipping_has_parity():
    job = ("mode=train", "batch_size=2", "mode.global_batch_size=6", "optimizer=adamw", "optimizer.max_grad_norm=0.5")
    assert len(matches(*custom("with_dropout"), *job).predictions) == 6


@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
def test_micro_batches_draw_masks_of_their_own(device):
    job = (*custom("with_dropout"), f"device={device}", "mode=train", "optimizer.lr=0", "batch_size=2")
    with pytest.MonkeyPatch.context() as patch:  # so that two micro-batches hold the same examples
        patch.setattr("runner.data.Feed.indices", lambda feed, start=0: iter([[0, 1] * (feed.batch_size // 2)]))
        one, two = (run_job(*job, f"mode.global_batch_size={size}", "mode.steps=1").losses for size in (2, 4))
    assert one != pytest.approx(two)


@pytest.mark.slow
def test_two_replicas_with_accumulation(large, mlflow):
    job = (*BERT, "device=cpu", "batch_size=2", "mode.global_batch_size=8", "mode.replicas=2")
    done = command(*job, "device.options.api_key=hunter22", "hydra.run.dir=out")
    assert [file for file in Path("out").rglob("*") if file.is_file() and b"hunter22" in file.read_bytes()] == []
    result = read_result()
    assert (done.returncode, result["evidence"]) == (0, "matched"), done.stdout
    assert_same_updates(result["losses"], "out", large)
    assert len(mlflow.get_metric_history(result["mlflow_run_id"], "step_samples_per_s")) == 4


@pytest.mark.slow
def test_two_nodes_with_batch_norm_and_dropout_and_the_first_records(mlflow):
    job = (*custom("with_dropout"), "mode=train", "device=cpu", "optimizer.max_grad_norm=1", "mode.replicas=2")
    meeting = ("mode.nodes=2", f"mode.rendezvous=127.0.0.1:{free_port()}")
    nodes = [start(*job, *meeting, f"mode.node_rank={rank}", f"hydra.run.dir=node{rank}") for rank in (0, 1)]
    assert [finish(node).returncode for node in nodes] == [0, 0]
    first, second = read_result("node0"), read_result("node1")
    assert (first["evidence"], second["evidence"], second["mlflow_run_id"]) == ("matched", "ran", None)
    assert len(mlflow.get_metric_history(first["mlflow_run_id"], "gradient_norm")) == 12


@pytest.mark.slow
def test_recomputing_keeps_less_and_changes_nothing(large):
    result = passes(*BERT, "device=cpu", "batch_size=8", "model.recompute=true")
    assert_same_updates(result.losses, result.folder, large)
    for device in (("device=cpu", "device.precision=fp16"), ("device=onnxruntime",)):
        matches(*RECORDS, "mode=train", "model.recompute=true", *device, "mode.steps=4")

    def tensors_kept(recompute):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            BertForPretraining(Size(4, 16, 2), recompute)(**BertRecords(REQUEST, "records").batch([0]))
        return len(kept)

    assert tensors_kept(True) < tensors_kept(False) / 2


@pytest.mark.parametrize(
    ("device", "override"),
    [
        ("faulty", "model.recompute=true"),
        ("onnxruntime", "mode.replicas=2"),
        ("cpu", "mode.device_iterations=4"),
    ],
)
def test_what_a_device_lacks_is_refused_by_name(device, override):
    write_records(8)
    result = run_job(*BERT, f"device={device}", override)
    assert (result.verdict, result.evidence) == ("invalid", None)
    assert f"does not support {override.partition('=')[0]}" in result.message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mode.global_batch_size=24 mode.replicas=2", "no multiple of batch_size=8"),
        ("mode.replicas=3 mode.nodes=2", "must divide"),
        ("mode.replicas=2 mode.nodes=2", "mode.rendezvous must be"),
    ],
)
def test_numbers_that_do_not_divide_are_refused(overrides, message):
    with pytest.raises(InvalidInput, match=message):
        plan("mode=train", *overrides.split())
