"""Operators of `torch.library`."""

import pytest
import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.nn import functional

import runner
from runner import definitions
from runner.errors import InvalidInput
from tests.plugins.replacements import softplus

SGD = runner.Optimizer("sgd", lr=0.01)


@torch.library.custom_op("tests::add_one_", mutates_args=["x"])
def add_one_(x: torch.Tensor) -> None:
    x.add_(1)


library = torch.library.Library("tests_composite", "DEF")
library.define("cube(Tensor x) -> Tensor")
library.impl("cube", lambda x: x * x * x, "CompositeImplicitAutograd")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Linear(4, 6), function

    def forward(self, x):
        return self.function(self.first(x))


@pytest.fixture(autouse=True)
def _no_definitions(monkeypatch):
    monkeypatch.setattr(definitions, "_REGISTERED", {})


def checked(function=lambda x: softplus(x, 1.0), **keys):
    return runner.check(Calling(function), torch.randn(5, 4), device="onnxruntime", steps=2, **keys)


def definition(x, slope):
    return functional.softplus(x)


def test_without_a_definition_the_message_says_how_to_give_one():
    assert "runner.register_export" in checked().message


@pytest.mark.parametrize(
    "operator", [softplus, torch.ops.tests.softplus, torch.ops.tests.softplus.default, "tests::softplus"]
)
def test_a_registered_definition_exports(operator):
    runner.register_export(operator, definition)
    assert checked(optimizer=SGD)


def test_the_legacy_exporter_takes_it_for_inference_alone():
    runner.register_export(softplus, definition)
    assert checked(exporter="legacy")
    assert "its own backward pass" in checked(exporter="legacy", optimizer=SGD).message


def test_a_decomposition_exports(monkeypatch):
    monkeypatch.setitem(decomposition_table, torch.ops.tests.softplus.default, definition)
    assert checked(optimizer=SGD)
    assert checked(torch.ops.tests_composite.cube, optimizer=SGD)


def test_one_that_writes_to_its_argument_exports():
    runner.register_export(add_one_, lambda x: x.add_(1))
    assert checked(lambda x: add_one_(x) or x)


def test_its_own_backward_pass_is_the_one_in_the_graph():
    runner.register_export(softplus, definition)
    assert checked(lambda x: softplus(x, 0.5), optimizer=SGD, surrogates=["tests::softplus"])


def test_a_wrong_definition_fails():
    runner.register_export(softplus, lambda x, slope: x.relu())
    assert checked().checks["parity"].passed is False


@pytest.mark.parametrize("operator", [torch.ops.aten.relu, torch.relu, "softplus"])
def test_only_a_custom_operator_can_be_defined(operator):
    with pytest.raises(InvalidInput, match="is no operator"):
        runner.register_export(operator, definition)
