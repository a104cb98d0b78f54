"""Measuring and judging, on tensors alone."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.checks.judging import Judge, Rules, Slack, Subject, compare, conclude
from runner.formats import FORMATS
from runner.measuring import CHUNK, measure
from runner.reference.rounding import Rounding

RULES = Rules(FORMATS["fp32"])


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def judged(actual, expected, reruns=()):
    def observed(tensors):
        return {Subject("output", name): x.clone for name, x in tensors.items()}

    return conclude(compare(observed(actual), observed(expected), map(observed, reruns), RULES), RULES).check


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_measures_are_those_of_float64(size):
    expected = noise(3, CHUNK - 7) * size
    actual = expected * 1.01 + noise(3, CHUNK - 7, seed=1) * (size / 100)
    actual[2, 5] = 40 * size
    found, (ours, theirs) = measure(actual, expected), (x.double().flatten() for x in (actual, expected))
    assert found.error == pytest.approx(float((ours - theirs).norm() / theirs.norm()), rel=1e-3)
    assert found.scale_error == pytest.approx(float(ours @ theirs / (theirs @ theirs) - 1), rel=1e-3)
    assert found.worst.index == (2, 5)


@pytest.mark.parametrize("value", [7, 2**40, 2**53, 2**62, -(2**62)])
def test_integers_are_exact(value):
    expected = torch.full((1000,), value)
    actual = expected.clone()
    assert judged({"ids": actual}, {"ids": expected}).passed
    actual[17] += 1
    assert judged({"ids": actual}, {"ids": expected}).passed is False


def test_elements_that_are_lost_and_gained_are_no_wrong_scale():
    """As when some ReLUs flip each way."""
    x, position = noise(100_000), torch.arange(100_000) % 100
    assert abs(measure(x * (position != 0), x * (position != 1)).scale_error) < 1e-3
    assert measure(x * 0.99, x).scale_error == pytest.approx(-0.01, rel=1e-3)


def test_one_wrong_element_shows_in_a_large_tensor():
    expected = noise(1000, 1000)
    actual = expected.clone()
    actual[3, 4] += 0.02
    assert measure(actual, expected).error < 1e-4
    assert "at [3, 4]" in judged({"y": actual}, {"y": expected}).reason


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_mask_hides_nothing_and_is_itself_compared(mask):
    def masked(x, value=mask):
        return {"y": x.masked_fill(torch.arange(8) == 7, value)}

    x = noise(8, 8)
    assert judged(masked(x), masked(x)).passed
    assert judged(masked(x * 1.001), masked(x)).passed is False
    assert judged(masked(x, 0.0), masked(x)).passed is False


def test_a_tensor_that_cannot_be_judged_is_listed_and_the_others_count():
    expected = {"clear": noise(50), "noisy": noise(50, seed=1)}
    reruns = [{"clear": expected["clear"], "noisy": noise(50, seed=2)}]
    actual = {**expected, "noisy": noise(50, seed=3)}
    check = judged(actual, expected, reruns)
    assert check.passed is True
    assert "output noisy" in check.notes[0]
    assert judged({**actual, "clear": expected["clear"] * 1.01}, expected, reruns).passed is False


@settings(max_examples=60)
@given(st.floats(-6, 1), st.floats(-6, 1), st.integers(0, 9))
def test_a_larger_fault_never_turns_a_failure_into_a_pass(rounding, fault, seed):
    expected = {"y": noise(64), "z": noise(64)}
    reruns = [{"y": expected["y"] + noise(64, seed=20 + n) * 10**rounding, "z": expected["z"]} for n in range(3)]
    faults = [noise(64, seed=seed + 1) * 10**fault * growth for growth in (1, 2, 10, 1e3, 1e9, math.inf)]
    verdicts = [judged({**expected, "y": expected["y"] + each}, expected, reruns).passed for each in faults]
    assert verdicts == sorted(verdicts, reverse=True)
    assert verdicts[-1] is False


def test_integers_must_be_equal():
    ids = torch.arange(100_000)
    assert judged({"ids": ids}, {"ids": ids}).passed
    assert judged({"ids": ids.where(ids != 5, 6)}, {"ids": ids}).passed is False


@pytest.mark.parametrize(("new_share", "error", "passed"), [(1.0, 0.15, False), (0.02, 0.15, True), (0.02, 1.0, False)])
def test_momentum_does_not_make_a_noisy_gradient_look_exact(new_share, error, passed):
    subject, expected = Subject("slot", "w:momentum_buffer"), noise(1000)
    actual, rerun = ({subject: (expected + size * noise(1000, seed=1)).clone} for size in (error, 0.02))
    [found] = Judge(actual, {subject: expected.clone}, RULES, slack=lambda _: Slack(new_share=new_share)).settle(
        [rerun]
    )
    assert (found.passed, found.judged) == (passed, new_share == 1)


def test_a_rerun_keeps_masks_as_they_are():
    masks = torch.tensor([-torch.inf, torch.finfo(torch.float32).min, 0.3])
    assert [Rounding(FORMATS["bf16"], rerun).round(masks).isinf().tolist() for rerun in (0, 1)] == [
        [True, False, False]
    ] * 2


def test_one_rerun_errs_alike_along_a_row_of_softmaxs_gradient():
    """As a compiler does that rounds the row's sum. Then a row no longer adds up to zero."""
    torch.manual_seed(0)
    y, gradient = torch.full((64, 256), 1 / 256), (torch.randn(64, 256) + 100).bfloat16().float()

    def row_sums(rerun):
        with Rounding(FORMATS["bf16"], rerun):
            found = torch.ops.aten._softmax_backward_data(gradient, y, -1, torch.float32)
        return found.sum(1).abs().mean()

    assert row_sums(2) > 100 * row_sums(0)
