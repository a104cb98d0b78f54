"""Activation checkpointing changes no gradient."""

import pytest
import torch

import runner
from runner.errors import ExportError
from tests.export.harness import SGD, assert_step_matches, compiled, run, step_of
from tests.plugins.recomputing import model


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["plain", "normalized", "recurrent"])
def test_the_recomputation_uses_the_current_weights(part, reentrant):
    assert_step_matches(step_of(*model(part, use_reentrant=reentrant)), "fx2onnx", steps=10)


def test_the_legacy_exporter_gives_the_same_gradients():
    assert_step_matches(step_of(*model()), "legacy", steps=10)


def test_the_legacy_exporter_refuses_a_buffer_that_changes_twice():
    with pytest.raises(ExportError, match=r"in module 'norm'.*changes this buffer again"):
        compiled(step_of(*model("normalized")), "legacy")


def trained(*arguments, **options):
    executable = compiled(step_of(*model(*arguments, **options)), "fx2onnx")
    return run(executable, 5), executable.read_state().weights


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_recomputation_repeats_the_masks(reentrant):
    torch.testing.assert_close(trained("nested", use_reentrant=reentrant), trained("nested", checkpointed=False))


def test_it_draws_new_masks_where_eager_pytorch_does():
    (first, *_), weights = trained("random", preserve_rng_state=False)
    (same_first, *_), other_weights = trained("random")
    torch.testing.assert_close(first, same_first)
    assert not torch.allclose(weights["inner.weight"], other_weights["inner.weight"], atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["random", "routed"])
def test_every_check_runs_and_passes(part, reentrant):
    checked = runner.check(*model(part, use_reentrant=reentrant), device="onnxruntime", optimizer=SGD, steps=20)
    assert checked.evidence == "matched", str(checked)
    assert checked.checks["layers"].passed
    assert checked.checks["randomness"].passed or part != "random"


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_randomness_is_off_in_a_checkpoint_that_torch_compiles(reentrant):
    checked = runner.check(
        *model("random", use_reentrant=reentrant), device="torch", compiler="aot_eager", optimizer=SGD
    )
    assert checked, str(checked)
