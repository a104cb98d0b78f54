import dataclasses

import pytest
import torch
from timm.layers import drop_path
from torch.nn import functional as F

from runner.reference import Reference, ReferenceState
from runner.step import State
from tests.export.harness import EXPORTERS, Applied, compiled, run, step_of

pytestmark = pytest.mark.parametrize("exporter", [*EXPORTERS, "plain"])

COUNT = 40_000
DROPPED = 0.25


def attention_dropout(ones):
    tokens = ones.reshape(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=DROPPED).flatten()


# Each maps ones to draws of this mean and deviation.
DRAWS = {
    "dropout": (lambda ones: F.dropout(ones, DROPPED), 1, 3**-0.5),
    "attention_dropout": (attention_dropout, 1, 3**-0.5),
    "stochastic_depth": (lambda ones: drop_path(ones, DROPPED, training=True), 1, 3**-0.5),
    "bernoulli": (lambda ones: ones * torch.bernoulli(ones.detach() / 2), 0.5, 0.5),
    "rand": (lambda ones: ones * torch.rand(COUNT), 0.5, 12**-0.5),
    "rand_like": (lambda ones: ones * torch.rand_like(ones), 0.5, 12**-0.5),
    "randn_like": (lambda ones: ones * torch.randn_like(ones), 0, 1),
    "uniform": (lambda ones: ones * torch.empty(COUNT).uniform_(1, 3), 2, 3**-0.5),
    "normal": (lambda ones: ones * torch.empty(COUNT).normal_(1, 2), 1, 2),
}


def step_on_ones(function, **options):
    step = step_of(Applied(function, [torch.ones(COUNT)]), {}, **options)
    return dataclasses.replace(step, schedule=dataclasses.replace(step.schedule, peak=0.0))


def correlation(first, second):
    return abs(float(torch.corrcoef(torch.stack([first, second]))[0, 1]))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_their_distribution_and_switch_off_as_in_the_reference(exporter, name):
    if exporter == "legacy" and name in ("uniform", "normal"):
        pytest.skip("torch's TorchScript exporter cannot write it")
    function, mean, deviation = DRAWS[name]
    step = step_on_ones(function)
    executable, reference = compiled(step, exporter), Reference(step)
    assert (reference.is_random, reference.stays_random) == (True, False)

    outputs, state = reference.run(ReferenceState({}), {})
    torch.testing.assert_close(run(executable, randomness=False)[0]["y0"], outputs["y0"])
    torch.testing.assert_close(executable.read_state().slots, dict(state.slots), rtol=1e-3, atol=1e-3)
    drawn = run(executable)[0]["y0"]
    assert float(drawn.mean()) == pytest.approx(mean, abs=0.03 * deviation)
    assert float(drawn.std()) == pytest.approx(deviation, rel=0.03)


def test_masks_are_independent_between_steps_seeds_sites_and_neighbours(exporter):
    def two_sites(ones):
        return F.dropout(ones, 0.5), F.dropout(ones, 0.5)

    first, second = run(compiled(step_on_ones(two_sites), exporter), 2)
    [reseeded] = run(compiled(step_on_ones(two_sites, seed=1), exporter))
    for other in (second["y0"], reseeded["y0"], first["y1"], first["y0"].roll(1)):
        assert correlation(first["y0"], other) < 0.02


def test_a_new_load_continues_with_the_same_masks(exporter):
    step = step_on_ones(DRAWS["dropout"][0])
    unbroken, resumed = run(compiled(step, exporter), 3), compiled(step, exporter)
    resumed.write_state(State({}, step=2))
    assert torch.equal(run(resumed)[0]["y0"], unbroken[2]["y0"])


def test_the_backward_pass_uses_the_mask_of_the_forward_pass(exporter):
    executable = compiled(step_on_ones(DRAWS["dropout"][0]), exporter)
    [outputs] = run(executable)
    gradient = executable.read_state().slots["operands.x0:momentum_buffer"]
    torch.testing.assert_close(gradient, outputs["y0"] * torch.arange(1.0, COUNT + 1).sin(), rtol=1e-3, atol=1e-3)
