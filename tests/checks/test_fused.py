"""Faults that a compiler has only where it fuses, and which a tap between two modules would hide."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.checks.layers import cuts
from runner.checks.layers.hooks import TapId
from runner.checks.layers.taps import find_taps
from runner.reference import Reference
from runner.step import Step
from tests.plugins.backends import calls
from tests.plugins.faulty import Faulty

SGD = runner.Optimizer("sgd", lr=0.05)
FACTORS = {"fp32": 1.002, "bf16": 1.02}


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)

    def forward(self, x):
        return x + self.c(self.b(self.a(x)))


def blocks():
    return nn.Sequential(Residual(32), Residual(32), nn.Linear(32, 8))


def flat():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8))


def scale_gradient(y, factor):
    return y.detach() + (y - y.detach()) * factor


def wrong_after(graph, producer, consumer, change):
    """Changes the first `consumer` that reads a `producer` directly."""
    for node in [each for each in calls(graph, consumer) if each.args[0] in calls(graph, producer)][:1]:
        factor = FACTORS["bf16" if torch.is_autocast_enabled("cpu") else "fp32"]
        users = list(node.users)
        with graph.graph.inserting_after(node):
            changed = graph.graph.call_function(change, (node, factor))
        for user in users:
            user.replace_input_with(node, changed)
    graph.recompile()
    return graph.forward


def gelu_after_product(graph, inputs):
    return wrong_after(graph, "linear", "gelu", scale_gradient)


def product_after_sum(graph, inputs):
    """A tap adds a parameter too, but that is no residual sum."""
    for node in calls(graph, "add"):
        if node.args[1] in calls(graph, "to"):
            node.target = torch.Tensor.__add__
    return wrong_after(graph, "add", "linear", torch.mul)


def check(factory, compiler, precision="fp32"):
    torch.manual_seed(0)
    keys = {"device": "torch", "compiler": compiler, "precision": precision, "optimizer": SGD, "steps": 3}
    return runner.check(factory(), torch.randn(64, 32), **keys)


@pytest.mark.parametrize(
    ("factory", "precision", "place"), [(blocks, "bf16", "0 (Residual)"), (flat, "fp32", "the model")]
)
def test_a_gradient_that_is_wrong_only_when_fused_fails(factory, precision, place):
    layers = check(factory, f"{__name__}.gelu_after_product", precision).checks["layers"]
    assert layers.passed is False
    assert layers.reason.startswith(place)
    assert "wrong only when fused" in layers.reason


class Faint(Residual):
    def __init__(self, width):
        super().__init__(width)
        self.c.weight.data /= 2
        self.c.bias.data /= 2


def faint():
    return nn.Sequential(Faint(32), Faint(32))


def product_after_gelu(graph, inputs):
    return wrong_after(graph, "gelu", "linear", torch.mul)


def test_a_wrong_scale_shows_in_a_branch_that_is_small_beside_its_shortcut():
    torch.manual_seed(0)
    keys = {"device": "torch", "compiler": f"{__name__}.product_after_gelu", "precision": "bf16"}
    checked = runner.check(faint(), torch.randn(256, 32), **keys)
    assert checked.checks["parity"].passed
    assert checked.checks["layers"].reason.startswith("0 (Faint) forward: a branch's part of the output of 0")


def test_a_fault_across_two_blocks_fails():
    layers = check(blocks, f"{__name__}.product_after_sum", "bf16").checks["layers"]
    assert layers.passed is False
    assert "fused across blocks" in layers.reason


def test_the_same_backend_without_the_fault_passes():
    assert check(blocks, "eager", "bf16")


def test_a_traced_model_keeps_its_taps():
    traced = nn.Sequential(torch.fx.symbolic_trace(Residual(32)), torch.fx.symbolic_trace(flat()))
    wrong = {"fault": "gradient", "tensor": "0.c.weight", "optimizer": SGD}
    assert runner.check(traced, torch.randn(8, 32), device=Faulty, optimizer=SGD)
    assert repr(runner.check(traced, torch.randn(8, 32), device=Faulty, **wrong)).startswith("<failed: 0.c backward")


def taps_around_blocks(network):
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            return {"loss": self.network(x).square().mean()}

    step = Step(Loss(), {"x": torch.randn(2, 32)}, SGD, root="network")
    cut = cuts.around_blocks(step, find_taps(Reference(step)))
    return [key.path for key in cut if isinstance(key, TapId) and key.path]


def test_blocks_are_found_by_structure():
    assert taps_around_blocks(blocks()) == ["network.0", "network.1", "network.2"]


def test_a_flat_model_is_cut_before_each_product():
    assert taps_around_blocks(flat()) == ["network.1", "network.3", "network.4"]


def test_a_right_float32_device_compiles_one_program_with_taps(monkeypatch):
    compiled, compile_step = [], Faulty.compile

    def noting(device, step, folder):
        compiled.append(folder.name)
        return compile_step(device, step, folder)

    monkeypatch.setattr(Faulty, "compile", noting)
    assert runner.check(blocks(), torch.randn(8, 32), device=Faulty, optimizer=SGD)
    assert compiled.count("layers") == 1


class Activated(nn.Linear):
    def __init__(self, function):
        super().__init__(128, 64)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)).square().sum()


@pytest.mark.parametrize(
    ("function", "limit"),
    [(functional.gelu, 1e-3), (torch.tanh, 1e-3), (torch.relu, 3e-2), (lambda x: x.amax(1), 3e-2), (torch.abs, 3e-2)],
)
def test_only_a_model_with_a_kink_has_a_wide_floor(function, limit):
    torch.manual_seed(0)
    parity = runner.check(Activated(function), torch.randn(8, 128), device=Faulty, optimizer=SGD).checks["parity"]
    assert parity.widest_limit == pytest.approx(limit, rel=0.6)


@pytest.mark.parametrize("function", [functional.gelu, torch.relu])
def test_parity_alone_sees_a_gradient_that_is_a_little_too_large(function):
    wrong = {"fault": "gradient", "tensor": "weight", "factor": 1.002, "optimizer": SGD}
    checked = runner.check(Activated(function), torch.randn(8, 128), device=Faulty, layers=False, **wrong)
    assert checked.checks["parity"].passed is False
