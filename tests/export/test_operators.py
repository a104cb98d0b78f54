import functools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runner.devices.onnxruntime import OnnxRuntime
from runner.errors import ExportError
from runner.export.fx2onnx.definitions import AFTER_AUTOGRAD, BEFORE_AUTOGRAD
from runner.export.fx2onnx.rules import RULES, random
from runner.export.fx2onnx.trace import _decompositions
from runner.export.legacy.gradients import GRADIENTS
from tests.export.cases import CASES, FX2ONNX_ONLY, Draw
from tests.export.harness import Applied, assert_function_matches, compiled, run, step_of
from tests.plugins import networks

TABLES = {"fx2onnx": RULES, "legacy": GRADIENTS}
NAMES = {"fx2onnx": list(CASES), "legacy": [name for name in CASES if name not in FX2ONNX_ONLY]}


@functools.cache
def check_case(name, exporter):
    """Returns the rules that the case used."""
    table, used = TABLES[exporter], set()

    def spy(rule):
        return functools.wraps(rule)(lambda *arguments, **named: used.add(rule) or rule(*arguments, **named))

    @given(st.data())
    def check(data):
        assert_function_matches(*CASES[name](Draw(data)), exporter)

    with (
        mock.patch.dict(table, {operator: spy(rule) for operator, rule in table.items()}),
        mock.patch.dict(BEFORE_AUTOGRAD, {operator: spy(each) for operator, each in BEFORE_AUTOGRAD.items()}),
        mock.patch.dict(_decompositions(), {operator: spy(each) for operator, each in AFTER_AUTOGRAD.items()}),
    ):
        check()
    return used


@pytest.mark.parametrize(("exporter", "name"), [(exporter, name) for exporter in NAMES for name in NAMES[exporter]])
@pytest.mark.slow
def test_values_and_gradients_match_torch(exporter, name):
    check_case(name, exporter)


@pytest.mark.parametrize("name", [name for name in CASES if "convolution" in name])
def test_plain_convolutions_match_torch(name):
    given(st.data())(lambda data: assert_function_matches(*CASES[name](Draw(data)), "plain"))()


@pytest.mark.parametrize("exporter", TABLES)
@pytest.mark.slow
def test_every_rule_has_a_case(exporter):
    used = set().union(*(check_case(name, exporter) for name in NAMES[exporter]))
    untested = [op for op, rule in TABLES[exporter].items() if rule not in used and rule.__module__ != random.__name__]
    assert untested == []  # test_randomness.py has the random ones


def test_every_missing_operator_is_listed_at_once():
    module = nn.Sequential(networks.Lambda(torch.lgamma), nn.Tanh(), networks.Lambda(torch.erfinv))
    with pytest.raises(ExportError, match=r"lgamma.* in module 'function.0'.*erfinv.* in module 'function.2'"):
        compiled(step_of(Applied(module, [torch.rand(3)]), {}), "fx2onnx")


def test_an_average_of_integers_is_refused():
    pool = networks.Lambda(lambda x: x * nn.AvgPool2d(2, ceil_mode=True)(x.long()).sum())
    with pytest.raises(ExportError, match="it averages integers"):
        compiled(step_of(Applied(pool, [torch.rand(1, 1, 3, 3)]), {}), "fx2onnx")


def test_the_model_is_told_that_it_is_traced():
    told = networks.Lambda(lambda x: x + torch.compiler.is_exporting() + 2 * torch.compiler.is_compiling())
    [outputs] = run(compiled(step_of(Applied(told, [torch.zeros(1)]), {}, None), "fx2onnx"))
    assert (outputs["y0"].item(), torch.compiler.is_compiling()) == (3, False)


def test_every_definition_has_a_case():
    used = set().union(*(check_case(name, "fx2onnx") for name in NAMES["fx2onnx"]))
    assert [op for op, definition in (AFTER_AUTOGRAD | BEFORE_AUTOGRAD).items() if definition not in used] == []


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 9, 8), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((3, 7, 6), {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 1), "ceil_mode": True}),
        ((1, 2, 5, 4, 5), {"kernel_size": 2, "ceil_mode": True}),
    ],
)
def test_pooling_by_comparisons_takes_the_first_of_equal_maxima(shape, options, monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "rewrites", ("pooling_positions",))
    pool = torch.nn.functional.max_pool3d if len(shape) == 5 else torch.nn.functional.max_pool2d
    x = torch.randint(-3, 0, shape, generator=torch.Generator().manual_seed(0)).float()
    assert_function_matches(lambda x: pool(x, **options, return_indices=True), [x], "fx2onnx")
