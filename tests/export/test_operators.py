import functools
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.export.fx2onnx.rules import RULES, random
from runner.export.legacy.gradients import GRADIENTS
from tests.export.cases import CASES, FX2ONNX_ONLY, Draw
from tests.export.harness import assert_function_matches

TABLES = {"fx2onnx": RULES, "legacy": GRADIENTS}
NAMES = {"fx2onnx": list(CASES), "legacy": [name for name in CASES if name not in FX2ONNX_ONLY]}


@functools.cache
def check_case(name, exporter):
    """Returns the rules that the case used."""
    table, used = TABLES[exporter], set()

    def spy(rule):
        return lambda *arguments: used.add(rule) or rule(*arguments)

    @given(st.data())
    def check(data):
        assert_function_matches(*CASES[name](Draw(data)), exporter)

    with mock.patch.dict(table, {operator: spy(rule) for operator, rule in table.items()}):
        check()
    return used


@pytest.mark.parametrize(("exporter", "name"), [(exporter, name) for exporter in NAMES for name in NAMES[exporter]])
def test_values_and_gradients_match_torch(exporter, name):
    check_case(name, exporter)


@pytest.mark.parametrize("name", [name for name in CASES if "convolution" in name])
def test_plain_convolutions_match_torch(name):
    given(st.data())(lambda data: assert_function_matches(*CASES[name](Draw(data)), "plain"))()


@pytest.mark.parametrize("exporter", TABLES)
def test_every_rule_has_a_case(exporter):
    used = set().union(*(check_case(name, exporter) for name in NAMES[exporter]))
    untested = [op for op, rule in TABLES[exporter].items() if rule not in used and rule.__module__ != random.__name__]
    assert untested == []  # test_randomness.py has the random ones
