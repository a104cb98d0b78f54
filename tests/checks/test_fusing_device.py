"""The benchmark's fusing device, and the faults that only its shipped program has."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.data import BatchSource
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import State, Step
from tests.checks.support import FORMATS, TRAIN, awkward, fusing, planted_in_shipped
from tests.plugins.fusing import FusingExecutable
from tests.plugins.shipped_kinds import SHIPPED_KINDS, InPair, Late, ShippedFault, across_blocks, within_a_block
from tests.plugins.simulated import ARITHMETICS, SimulatedExecutable
from tests.plugins.with_shipped_fault import ShippedExecutable, has_fired
from tests.support import custom, matches, run_job

IN_A_BLOCK = "blocks.0.conv:convolution+blocks.0.norm:native_batch_norm"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Conv2d(4, 4, 1), nn.Sequential(Block(), Block()), nn.Linear(64, 5)

    def forward(self, input, mask, label=None):  # noqa: A002
        logits = self.head(self.blocks(self.stem(input * mask)).flatten(1))
        return {"logits": logits, "loss": functional.cross_entropy(logits, label)}


def batches(start=0):
    generator = torch.Generator().manual_seed(0)
    while True:
        x = torch.randn(2, 6, 4, 4, 4, generator=generator)
        yield {"input": x[0], "mask": x[1] > -1, "label": torch.randint(5, (6,), generator=generator)}


def tiny_step(*, training=True, hook=None):
    """`hook` sees the output of the first block's convolution."""
    torch.manual_seed(0)
    network = Network().train(training)
    if hook:
        network.blocks[0].conv.register_forward_hook(lambda module, args, y: hook(y))
    return Step(network, next(batches()), Optimizer("sgd", 0.1) if training else None, Schedule(0.1))


def results(executable, steps=1):
    """The last logits and the weights, as one vector."""
    *_, outcome = executable.run(BatchSource(batches, {}), steps)
    tensors = [outcome.outputs["logits"], *executable.read_state().weights.values()]
    return torch.cat([x.flatten() for x in tensors])


def planted(kind, site, arithmetic="fp32", hook=None):
    found = next(each for each in SHIPPED_KINDS if each.name.startswith(kind))
    return ShippedExecutable(tiny_step(hook=hook), arithmetic, ShippedFault(found, site))


def correct(arithmetic="fp32", hook=None):
    return ShippedExecutable(tiny_step(hook=hook), arithmetic, None)


def test_pairs_follow_the_data_flow():
    results(executable := correct())
    survey = executable.survey()
    assert [str(pair) for pair in survey.pairs if within_a_block(pair, survey.model)][:3] == [
        IN_A_BLOCK,
        "blocks.0.norm:native_batch_norm+blocks.0:add_",
        "blocks.0:add_+blocks.0:relu_",
    ]
    across = [str(pair) for pair in survey.pairs if across_blocks(pair, survey.model)]
    assert across == ["blocks.0:relu_+blocks.1.conv:convolution"]
    assert str(survey.pairs[-1]) == "blocks.1:relu_+head:addmm"  # through a view


@pytest.mark.parametrize("arithmetic", FORMATS)
@pytest.mark.parametrize("training", [True, False])
def test_fusing_changes_only_the_rounding(arithmetic, training):
    fused = results(FusingExecutable(tiny_step(training=training), arithmetic))
    unfused = results(SimulatedExecutable(tiny_step(training=training), ARITHMETICS[arithmetic]))
    assert fused.equal(unfused) == (arithmetic == "fp32")
    assert fused.dist(unfused) < 0.02 * unfused.norm()


def take_out(y):
    y.detach().clone()


@pytest.mark.parametrize("hook", [take_out, torch.clone])
@pytest.mark.parametrize("kind", ["fused in a block: scale of the value", "fused in a block: scale of the gradient"])
def test_a_tensor_taken_out_stops_the_fusion_and_the_fault(kind, hook):
    executable = planted(kind, IN_A_BLOCK, hook=hook)
    assert results(executable).equal(results(correct(hook=hook)))
    assert IN_A_BLOCK not in map(str, executable.survey().pairs)


@pytest.mark.parametrize("kind", SHIPPED_KINDS, ids=lambda kind: kind.name)
def test_each_kind_changes_a_result_but_only_when_it_is_due(kind):
    """In 16 bits, where an unrounded intermediate could hide the fault."""
    results(surveyed := correct())
    sites = kind.sites(surveyed.survey())
    site = next((site for site in sites if site.startswith("blocks")), sites[0])
    right_steps = 0 if isinstance(kind, InPair) else 1
    if isinstance(kind, Late):
        right_steps = 3
    for steps in range(max(right_steps, 1), right_steps + 2):
        is_same = results(planted(kind.name, site, "bf16"), steps).equal(results(correct("bf16"), steps))
        assert is_same == (steps == right_steps)


@pytest.mark.parametrize(
    ("kind", "site", "is_cured"),
    [
        ("cached weight", "head.weight", True),
        ("stale weight in the forward pass", "head.weight", False),
        ("late by step number", "head:addmm", True),
        ("late by count of calls", "head:addmm", False),
    ],
)
def test_what_writing_the_state_cures(kind, site, is_cured):
    wrong, right = planted(kind, site), correct()
    results(wrong, 4)
    state = wrong.read_state()
    for executable in (wrong, right):
        executable.write_state(State(state.weights, state.slots, step=0))
    assert results(wrong).equal(results(right)) == is_cured


@pytest.mark.parametrize(
    ("job", "arithmetic"),
    [
        ((*TRAIN, *awkward("recomputing")), "fp32"),
        ((*TRAIN, *custom("convnet")), "bf16"),
        (custom("convnet"), "mncore_half"),
    ],
)
def test_without_a_fault_it_is_a_correct_device(job, arithmetic):
    matches(*job, *fusing(arithmetic))


@pytest.mark.parametrize(("consumer", "is_fused"), [("block.1:native_batch_norm", True), ("head:addmm", False)])
def test_a_job_can_have_a_fault_planted(consumer, is_fused):
    device = planted_in_shipped("fused: last channel", f"block.0:convolution+{consumer}")
    result = run_job(*TRAIN, *custom("convnet"), *device)
    assert has_fired(result.folder) == is_fused
    assert result.checks["parity"].passed == (not is_fused)
