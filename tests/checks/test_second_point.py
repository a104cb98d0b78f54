"""The job's own program is also compared on another input, and from other weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import runner
from runner.checks.other_inputs import other_values
from runner.checks.points import second_point
from runner.reference import Reference
from runner.step import Step
from tests.checks.support import TRAIN, blamed, planted_in_shipped
from tests.plugins.lapsing import Lapsing
from tests.support import colour_folders, custom, failure, matches, run_job

SGD = runner.Optimizer("sgd", lr=1e-6)
BERT = ("model=bert_tiny", "model.hidden=16", "model.sequence_length=12", "model.mask_tokens=2", "batch_size=4")


def lapsing(fault, tensor):
    return "device=lapsing", f"device.fault={fault}", f"device.tensor={tensor}", "mode.layers=false"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def computes_once(graph, inputs):
    results = graph(*inputs)
    return lambda *_: [x.clone() for x in results]


@pytest.mark.parametrize("rows", [1, 4])
def test_a_backend_that_computes_nothing_fails(rows):
    checked = runner.check(network(), torch.randn(rows, 8), device="torch", compiler=f"{__name__}.computes_once")
    assert not checked
    assert "on another input" in checked.checks["parity"].reason


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("mode", [(), TRAIN], ids=["infer", "train"])
def test_a_stale_input_fails(mode, precision):
    failure("parity", *custom("convnet"), *mode, *lapsing("stale_input", "input"), f"device.precision={precision}")


@pytest.mark.parametrize("each", [1, 4], ids=["one batch", "several batches"])
def test_stale_labels_fail(each):
    data = ("data=images", f"data.path={colour_folders('photos', each)}", "batch_size=3")
    check = failure("parity", *custom("convnet"), *TRAIN, *data, *lapsing("stale_input", "label"))
    assert "Step 1 was right" in check.reason


@pytest.mark.parametrize("tensor", ["input_ids", "input_mask", "segment_ids", "masked_lm_ids"])
@pytest.mark.slow
def test_each_stale_tensor_of_a_language_model_fails(tensor):
    failure("parity", *BERT, *TRAIN, *lapsing("stale_input", tensor))


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "phase"), [("stale weight in the forward", "forward"), ("stale weight in the backward", "backward")]
)
def test_a_stale_weight_fails_and_is_named(kind, phase, arithmetic):
    device = planted_in_shipped(kind, "head.weight", arithmetic)
    result = run_job(*custom("convnet"), *TRAIN, "optimizer.lr=1e-9", *device)
    assert result.checks["parity"].passed is False
    assert blamed(result) == {("head", phase)}


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
def test_a_copy_of_a_weight_that_only_a_write_refreshes_fails(arithmetic):
    device = planted_in_shipped("cached weight", "head.weight", arithmetic)
    failure("parity", *custom("convnet"), *TRAIN, "optimizer.lr=1e-9", *device, "mode.layers=false")


@pytest.mark.parametrize("mode", [(), TRAIN], ids=["infer", "train"])
def test_the_same_device_without_a_fault_is_matched(mode):
    assert matches(*BERT, *mode, "device=lapsing").checks["end_of_run"].passed


class Demanding(nn.Linear):
    """It accepts only one value for `version`, and only probabilities for `targets`."""

    def forward(self, x, targets, version):
        assert int(version) == 3
        return functional.binary_cross_entropy(super().forward(x).sigmoid(), targets)


def test_a_tensor_that_cannot_be_changed_is_named():
    sample = {"x": torch.randn(5, 4), "targets": torch.rand(5, 2), "version": torch.tensor(3)}
    checked = runner.check(Demanding(4, 2), sample, device=Lapsing)
    assert checked
    assert any("found for version, so only one was tried" in note for note in checked.checks["parity"].notes)
    assert not runner.check(Demanding(4, 2), sample, device=Lapsing, fault="stale_input", tensor="targets")


def test_the_second_weights_are_far_from_the_first_and_about_as_large():
    class Loss(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    step = Step(Loss(64, 64), {"x": torch.randn(4, 64)}, SGD)
    first, second = step.weights()["weight"].detach(), second_point(Reference(step)).weights["weight"]
    assert float((second - first).norm() / first.norm()) > 0.25
    assert float(second.norm() / first.norm()) == pytest.approx(1.2, abs=0.02)


def test_the_second_input_lies_in_memory_as_the_sample_does():
    class Sum(nn.Module):
        def forward(self, **tensors):
            return {key: x.sum(0) for key, x in tensors.items()}

    block = torch.randn(6, 8)
    sample = {"gaps": block[:, ::2], "overlapping": block[1:], "expanded": torch.randn(4).expand(3, 4)}
    for key, x in second_point(Reference(Step(Sum(), sample))).batch.items():
        assert (x.stride(), x.storage_offset()) == (sample[key].stride(), sample[key].storage_offset())
        assert not x.equal(sample[key])


@settings(max_examples=60)
@given(st.lists(st.integers(1, 4), max_size=3), st.sampled_from(["real", "index", "mask"]), st.integers(0, 99))
def test_other_values_differ_and_stay_within_the_range(shape, kind, seed):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    x = {"real": x, "index": (x * 50).long(), "mask": x > 0.3}[kind]
    others = other_values(x)
    assert others
    for other in others:
        assert (other.shape, other.dtype) == (x.shape, x.dtype)
        assert not other.equal(x)
        if x.min() != x.max():
            assert float(x.min()) - 1e-6 <= float(other.min()) <= float(other.max()) <= float(x.max()) + 1e-6


def test_a_mask_of_padding_keeps_whole_rows():
    mask = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]])
    for other in other_values(mask):
        assert sorted(other.tolist()) == sorted(mask.tolist())
    assert other_values(torch.ones(2, 4, dtype=torch.int64))[0].tolist() == [[1, 1, 1, 0]] * 2
