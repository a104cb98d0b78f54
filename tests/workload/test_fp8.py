import pytest
import torch
from torch import nn

from runner.protocol.job import Fp8
from runner.workload import fp8
from tests.support import custom, matches, run_job, write_digits

TORCH_TYPES = {fp8.E4M3: torch.float8_e4m3fnuz, fp8.E5M2: torch.float8_e5m2fnuz, fp8.FLOAT16: torch.float16}
DIGITS = ("experiment=mnist_fp8", "data.path=digits", "mode.epochs=3")


def cast(x, form, scale=0):
    """By torch's own types, which share no code with ours."""
    return (x * 2.0**scale).clamp(-form.largest, form.largest).to(TORCH_TYPES[form]).float() / 2.0**scale


@pytest.mark.parametrize("form", TORCH_TYPES)
def test_rounding_is_that_of_torchs_types(form):
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(20_000, generator=generator) * 2.0 ** torch.randint(-28, 20, (20_000,), generator=generator)
    ties = (torch.arange(-64, 65)[:, None] * 2.0 ** torch.arange(-28, 14)).flatten()
    x = torch.cat([spread, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([torch.inf])])
    assert torch.equal(form.round(x), cast(x, form))
    assert form.round(torch.tensor(torch.nan)).isnan()


@pytest.mark.parametrize(("largest", "scale"), [(240, 0), (240.001, -1), (1.875, 7), (1, 7), (2**-12, 19)])
def test_amax_is_the_largest_scale_without_overflow(largest, scale):
    assert fp8.amax_scale(torch.tensor([0, -largest, largest / 3]), fp8.E4M3) == scale


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1, 0], -2),  # it fits from -10 to 7
        ([2**-10, 2**7], 0),  # they just fit
        ([2**-20, 2**3], -5),  # the small one is given up at any scale from -13 to 4 ...
        ([2**-20, 2**3, 2**-12], 3),  # ... and these two fit from 2 to 4
    ],
)
def test_mse_is_the_middle_of_the_cheapest_scales(values, scale):
    assert fp8.mse_scale(torch.tensor(values, dtype=torch.float32), fp8.E4M3) == scale


def test_the_layer_follows_the_recipe_in_both_passes():
    torch.manual_seed(0)
    layer = fp8.with_fp8(nn.Linear(10, 6), Fp8("manual_scale", 2))
    x, dy = torch.randn(4, 10, requires_grad=True), torch.randn(4, 6) / 1000
    (y := layer(x)).backward(dy)
    x8, w8, dy8 = cast(x.detach(), fp8.E4M3, 2), cast(layer.weight.detach(), fp8.E4M3, 2), cast(dy, fp8.E5M2, 2 - 3)
    expected = [(x8 @ w8.T).half() + layer.bias, dy8 @ w8, dy8.T @ x8, dy.sum(0)]
    torch.testing.assert_close([y, x.grad, layer.weight.grad, layer.bias.grad], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("metric", ["amax", "mse"])
def test_zeros_stay_zeros(metric):
    layer = fp8.with_fp8(nn.Linear(3, 2, bias=False), Fp8(metric, 0))
    (y := layer(torch.zeros(2, 3))).backward(torch.zeros(2, 2))
    assert [y.abs().sum(), layer.weight.grad.abs().sum()] == [0, 0]


@pytest.mark.parametrize("metric", ["amax", "manual_scale", "mse"])
def test_the_recipe_learns_inside_the_graph(metric):
    write_digits("digits")
    result = matches(*DIGITS, f"model.scale_metric={metric}")
    assert (result.checks["accuracy"].passed, result.provenance["fp8_layers"]) == (True, 1)


@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
@pytest.mark.slow
def test_a_bad_manual_scale_ruins_it_and_float32_does_not_mind(device):
    write_digits("digits")
    job = (*DIGITS, f"device={device}", "model.scale_metric=manual_scale", "model.scale=-14")
    assert run_job(*job).metrics["top1_accuracy"] < 0.2
    assert run_job(*job, "model.fp8=false").metrics["top1_accuracy"] > 0.9


def test_it_swaps_into_a_timm_model_and_changes_its_answers_a_little():
    job = ("model=timm", "model.name=test_vit", "model.pretrained=false", "device=cpu", "mode.steps=1")
    exact, rounded = (run_job(*job, f"model.fp8={on}") for on in (False, True))
    assert (rounded.provenance["fp8_layers"], rounded.provenance["weights"]) == (25, exact.provenance["weights"])
    best = [result.predictions[0]["top5"][0]["probability"] for result in (exact, rounded)]
    assert 1e-4 < abs(best[1] / best[0] - 1) < 0.2


def test_a_device_without_it_refuses_before_compiling():
    result = run_job("model=linear", "model.fp8=true", "device=faulty")
    assert (result.verdict, result.evidence) == ("invalid", None)
    assert "does not support model.fp8" in result.message


def test_a_model_without_a_linear_layer_is_refused():
    assert "no nn.Linear" in run_job(*custom("without_loss"), "model.fp8=true").message
