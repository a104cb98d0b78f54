"""`randomness` checks the dropout that every other check switches off."""

import pytest

from tests.checks.support import FORMATS, TRAIN, blamed, planted, simulated
from tests.support import custom, matches, run_job

JOB = (*TRAIN, *custom("with_dropout"))


@pytest.mark.parametrize("arithmetic", FORMATS)
@pytest.mark.parametrize(
    ("kind", "operator", "phase", "said"),
    [
        ("keep rate", "bernoulli_", "forward", "the keep rate"),
        ("the same mask", "bernoulli_", "forward", "steps"),
        ("kept values", "div_", "forward", "the value of a kept one"),
        ("another mask", "mul", "backward", "the forward pass's mask"),
    ],
)
def test_a_fault_is_found_and_explained(kind, operator, phase, said, arithmetic):
    result = run_job(*JOB, *planted(f"dropout: {kind}", "middle", operator, arithmetic))
    check = result.checks["randomness"]
    assert (result.exit_code, result.evidence, result.checks["parity"].passed) == (1, "ran", True)
    assert ("middle", phase) in blamed(result, "randomness")
    assert said in " ".join([check.reason, *check.notes])


@pytest.mark.parametrize("model", ["with_dropout", "always_noisy", "every_dropout"])
@pytest.mark.parametrize("device", [*map(simulated, FORMATS), ("device=onnxruntime",)], ids=lambda each: each[-1])
def test_correct_randomness_passes(model, device):
    assert matches(*TRAIN, *custom(model), *device).checks["randomness"].passed


def test_masks_that_change_less_than_the_format_holds_are_no_fault():
    assert matches(*TRAIN, *custom("faint_dropout"), *simulated("bf16")).checks["randomness"].passed


def test_the_legacy_exporters_dropout_passes():
    assert matches(*JOB, "mode.exporter=legacy").checks["randomness"].passed


def test_without_randomness_it_is_not_run():
    check = matches(*TRAIN, *custom("convnet")).checks["randomness"]
    assert (check.passed, check.reason) == (None, "the model draws no random numbers")
