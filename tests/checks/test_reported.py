"""Real faults of the versions in constraints.txt, and models that are easy to judge wrongly."""

import pytest
import torch._functorch.config

from tests.checks.support import TRAIN, blamed
from tests.support import failure, matches, run_job


def reported(name):
    return "model=custom", f"model.factory=tests.plugins.reported.{name}"


@pytest.mark.slow
def test_inductors_dropout_passes():
    assert matches(*reported("dropout_mlp"), "device=inductor", *TRAIN).checks["randomness"].passed


@pytest.mark.slow
def test_a_mask_that_inductor_draws_again_fails():
    with torch._functorch.config.patch(activation_memory_budget=1.0):  # which undoes the model's own setting
        failure("randomness", *reported("dropout_redrawn"), "device=inductor", *TRAIN)


@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
@pytest.mark.slow
def test_a_buffer_that_inductor_copies_too_late_fails(mode):
    assert "body.suspect.before" in failure("parity", *reported("copy_then_update"), "device=inductor", *mode).reason


def test_a_wrong_fusion_shows_beside_a_mask():
    assert failure("parity", *reported("wrong_fusion_beside_a_mask"), "mode.exporter=legacy").value > 0.1


@pytest.mark.slow
def test_torchs_layer_norm_fails_in_bfloat16():
    result = run_job(*reported("layer_norm_of_many_rows"), "device=cpu", "device.precision=bf16", *TRAIN)
    assert (result.exit_code, blamed(result)) == (1, {("body.suspect", "backward")})


@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
def test_state_in_python_is_never_matched(mode):
    assert "keeps state in Python" in failure("require", *reported("python_state"), *mode).reason


@pytest.mark.parametrize("cache", ["cache", "null"])
def test_a_padded_encoder_matches(cache):
    assert matches(*reported("padded_encoder"), f"cache_dir={cache}").checks["layers"].passed


@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
@pytest.mark.slow
def test_limits_follow_the_models_own_type(mode):
    assert matches(*reported("bfloat16_weights"), "device=inductor", *mode).checks["layers"].passed


@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
@pytest.mark.parametrize("name", ["weight_norm", "cumulative_batch_norm", "complex_rotary", "embedding_bag"])
def test_less_common_layers_match(name, mode):
    assert matches(*reported(name), *mode).checks["layers"].passed


@pytest.mark.parametrize("mode", [TRAIN, ()], ids=["train", "infer"])
def test_weights_in_bfloat16_are_cast_for_a_graph(mode):
    assert "cast from bfloat16 to float32" in matches(*reported("bfloat16_weights"), *mode).warnings[0]
