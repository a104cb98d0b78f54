"""Every check can fail, and none does without cause."""

import math

import pytest
import torch

from runner.checks import judging
from runner.checks.learning import _could_hide_the_fall, loss_decreased
from runner.checks.parity.inference import _ranked_alike
from runner.devices.pytorch.executable import EagerExecutable
from runner.formats import FORMATS
from runner.reference.arithmetic import RoundedExecutable
from runner.reference.rounding import Rounding
from tests.checks.support import awkward, planted, simulated
from tests.support import TINY_RESNET, custom, failure, matches, passes, run_job

TRAIN = ("mode=train", "mode.steps=3", *TINY_RESNET)
HIDDEN_BY_A_ZERO_SCALE = "layer1.0.conv1.weight"


@pytest.mark.parametrize("optimizer", ["sgd", pytest.param("adamw", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "tensor", "blamed"),
    [
        ("gradient", HIDDEN_BY_A_ZERO_SCALE, HIDDEN_BY_A_ZERO_SCALE),
        ("held", "running_", "the change of buffer"),
        ("held", "layer2.0.bn1.bias", "the change of layer2.0.bn1.bias"),
        ("nan_weight", "fc.bias", "not finite"),
        ("rate", "null", "the change of"),
    ],
)
@pytest.mark.slow
def test_training_parity_catches(optimizer, fault, tensor, blamed):
    faulty = ("device=faulty", f"device.fault={fault}", f"device.tensor={tensor}", f"optimizer={optimizer}")
    assert blamed in failure("parity", *TRAIN, *faulty, "mode.layers=false").reason


@pytest.mark.parametrize("readable", ["all", "weights"])
@pytest.mark.slow
def test_dropped_momentum_shows_in_the_second_step(readable):
    faulty = ("device=faulty", "device.fault=momentum_dropped", f"device.readable={readable}")
    assert "Step 1 was right" in failure("parity", *TRAIN, *faulty).reason


@pytest.mark.slow
def test_parity_has_a_learning_rate_of_its_own():
    faulty = ("device=faulty", "device.fault=held", "device.tensor=fc.weight")
    assert "fc.weight" in failure("parity", *TRAIN, *faulty, "optimizer.lr=1e-12").reason


def test_what_a_device_cannot_read_back_is_listed():
    notes = matches(*TRAIN, "device=faulty", "device.readable=weights").checks["parity"].notes
    assert any("cannot read back" in note and "momentum_buffer" in note for note in notes)
    assert any("second program" in note for note in notes)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_training_parity_raises_no_false_alarm(optimizer, seed):
    matches(*TRAIN, f"optimizer={optimizer}", f"seed={seed}")


@pytest.mark.slow
def test_the_probe_leaves_no_trace_in_the_run():
    probed, unprobed = (passes(*TRAIN, f"device={device}").losses for device in ("faulty", "cpu"))
    assert len(probed) == 3
    assert probed == unprobed


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("factor", [1, 0, 2, -1])
def test_below_float32_a_zero_doubled_or_flipped_gradient_is_still_caught(precision, factor):
    device = ("device=faulty", f"device.precision={precision}", "device.fault=gradient", "device.tensor=block.0.weight")
    parity = run_job("mode=train", *custom("convnet"), *device, f"device.factor={factor}").checks["parity"]
    assert parity.passed is (factor == 1)


@pytest.mark.parametrize("check", ["parity", "top5"])
def test_swapped_samples_are_caught_even_with_untrained_weights(check):
    failure(check, *TINY_RESNET, "device=faulty", "device.fault=swapped")


@pytest.mark.parametrize("check", ["parity", "top5", "no_nan"])
def test_one_nan_in_the_output_is_caught(check):
    failure(check, *custom("convnet"), "device=faulty", "device.fault=nan_output")


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_lost_output_is_caught(mode):
    faulty = ("device=faulty", "device.fault=output_lost", "device.tensor=estimate")
    assert "estimate" in failure("parity", *custom("regression"), f"mode={mode}", *faulty).reason


def test_inference_compares_buffers():
    assert matches(*awkward("counting"))
    faulty = ("device=faulty", "device.fault=held", "device.tensor=running_total")
    assert "buffer running_total" in failure("parity", *awkward("counting"), *faulty).reason


@pytest.mark.parametrize(("job", "why"), [(["device=cpu"], "itself"), (["mode=compile"], "only 'compiled'")])
def test_a_job_that_must_match_fails_if_it_was_not_compared(job, why):
    assert why in failure("require", *custom("convnet"), *job, "mode.require=matched").reason
    assert matches(*custom("convnet"), "mode.require=matched").checks["require"].passed


@pytest.mark.parametrize(("mode", "check"), [("infer", "no_nan"), ("train", "loss_decreased")])
@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
def test_a_nan_on_both_sides_is_no_pass(device, mode, check):
    failure(check, *custom("not_a_number"), f"device={device}", f"mode={mode}")


def test_eager_is_not_compared_with_itself():
    result = passes(*custom("convnet"), "device=cpu")
    assert result.evidence == "ran"
    assert [result.checks[name].passed for name in ("parity", "top5")] == [None, None]
    assert "itself" in result.checks["parity"].reason


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.slow
def test_sums_in_a_varying_order_are_repeatable_but_a_race_is_not(mode):
    model = ("model=timm", "model.name=mobilenetv3_small_050", "model.pretrained=false", "batch_size=2")
    device = (*simulated("bf16"), "device._target_=tests.plugins.simulated.Unordered")
    check = run_job(*model, *device, f"mode={mode}", "mode.steps=1", "mode.layers=false").checks["repeatable"]
    assert check.passed is True
    assert check.largest_error > 1e-3
    racing = ("device=faulty", "device.precision=bf16", "device.fault=race", "device.factor=500")
    assert run_job(*custom("convnet"), *racing, f"mode={mode}").checks["repeatable"].passed is False


def test_outputs_that_ignore_the_input_prove_nothing():
    assert "do not depend on the input" in failure("require", *custom("deaf")).reason


def test_a_tolerance_replaces_the_limit_and_the_result_says_so():
    faulty = ("device=faulty", "device.fault=gradient", "device.tensor=head.weight")
    lenient = matches("mode=train", *custom("convnet"), *faulty, "mode.tolerance=0.2").checks["parity"]
    assert "mode.tolerance=0.2" in lenient.notes[0]
    assert failure("parity", *custom("convnet"), "mode.tolerance=1e-12").limit == pytest.approx(1e-12)


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_random_model_is_checked_on_the_same_program_where_the_device_has_a_switch(mode):
    switched = matches(*custom("always_noisy"), f"mode={mode}")
    assert [folder.name for folder in (switched.folder / "compile").iterdir()] == [mode]
    recompiled = matches(*custom("always_noisy"), f"mode={mode}", "device=faulty")
    assert any("second program" in note for note in recompiled.checks["parity"].notes)


def test_randomness_that_cannot_be_switched_off_is_reported():
    result = run_job(*custom("stubbornly_random"), "mode=train", "device=faulty")
    assert result.checks["loss_decreased"].passed
    assert "cannot be switched off" in result.checks["parity"].reason
    assert (result.exit_code, result.evidence) == (1, "ran")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stream", ["true", "false"])
@pytest.mark.parametrize(
    ("model", "device"),
    [("convnet", "cpu"), ("with_dropout", "cpu"), ("with_dropout", "onnxruntime"), ("stubbornly_random", "cpu")],
)
def test_without_learning_the_loss_has_not_decreased(model, device, stream, seed):
    job = (*custom(model), f"device={device}", "mode=train", f"mode.repeat_batch={stream}", f"seed={seed}")
    failure("loss_decreased", *job, "optimizer.lr=0")


def test_slow_learning_under_dropout_is_a_decrease():
    result = matches(*custom("with_dropout"), "mode=train", "optimizer.lr=1e-4")
    assert result.checks["loss_decreased"].value < max(result.losses) - min(result.losses)


@pytest.mark.parametrize("losses", [[2, math.nan, 1], [2, math.inf, 1]])
def test_a_loss_that_was_not_finite_has_not_decreased(losses):
    assert loss_decreased([2], [1], losses).passed is False


def test_top5_excuses_near_ties_only():
    expected = torch.tensor([[9.0, 8.0, 8.00001, 5, 4, 3]] * 3)
    actual = torch.tensor([[9.0, 8.00001, 8.0, 5, 4, 3], [8.0, 9.0, 8.0, 5, 4, 3], [9.0, 8.0, 8.00001, 5, 3, 4]])
    assert _ranked_alike(actual, expected, 1e-4) == [True, False, False]


@pytest.mark.parametrize(("arithmetic", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_rounding_imitates_the_format(arithmetic, dtype):
    x = torch.linspace(-7.001, 9.003, 997)
    assert torch.equal(Rounding(FORMATS[arithmetic]).round(x), x.to(dtype).float())


@pytest.mark.parametrize("keys", [(), ("optimizer.max_grad_norm=0.1",), ("optimizer=adamw",)])
@pytest.mark.slow
def test_reruns_for_only_some_parameters_give_the_limits_of_whole_ones(keys, monkeypatch):
    job = (*TRAIN, *keys, *planted("scale of a gradient", "fc", "mm"), "mode.layers=false")
    monkeypatch.setattr(judging, "KINKED_FLOORS", {})
    for kind in judging.FLOORS:  # so that the fault draws reruns
        monkeypatch.setitem(judging.FLOORS, kind, judging.Errors(1e-5, 1e-5, 1e-4))
    backward, counts = RoundedExecutable._backward, set()

    def counting(self, loss, gradient):
        counts.add(len(self.wanted or ()))
        backward(self, loss, gradient)

    monkeypatch.setattr(RoundedExecutable, "_backward", counting)
    narrowed = (run_job(*job).folder / "tensors.csv").read_text()
    assert len(counts - {0}) > 1  # some reruns wanted fewer parameters than others
    monkeypatch.setattr(RoundedExecutable, "_backward", EagerExecutable._backward)
    assert (run_job(*job).folder / "tensors.csv").read_text() == narrowed


@pytest.mark.parametrize(("rounded", "hides"), [(6.45, True), (6.94, True), (6.85, False), (6.8, False)])
def test_rounding_that_moves_a_fall_by_a_quarter_could_hide_it(rounded, hides):
    exact, rerun = (loss_decreased([7.13], [after], []) for after in (6.85, rounded))
    assert rerun.passed
    assert _could_hide_the_fall(exact, rerun) is hides
