"""The reference as a value, against a plain PyTorch loop."""

import pytest
import torch
from torch import nn

import runner
from runner.formats import FORMATS
from runner.protocol.optimizer import Optimizer
from runner.reference import Reference, ReferenceState, rounding
from runner.reference.rounding import Float64, Rounding
from runner.step import Step, snapshot
from tests.plugins.faulty import Faulty

OPTIMIZERS = {
    "sgd": (Optimizer("sgd", 0.1, momentum=0.9, weight_decay=0.1), torch.optim.SGD, {"momentum": 0.9}),
    "adamw": (Optimizer("adamw", 0.1, weight_decay=0.1, max_grad_norm=0.1), torch.optim.AdamW, {}),
}


class Restless(nn.Module):
    """Changes a buffer, a parameter and its Python state in each call. Only from the third does the last show."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.unused = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(2, 2)
        self.history = []

    def forward(self, x):
        self.linear.weight.data.clamp_(-0.3, 0.3)
        self.history.append(y := self.norm(self.linear(x)))
        return {"loss": (y * x).square().mean() * (1 if len(self.history) < 3 else 2)}


def restless(optimizer):
    torch.manual_seed(0)
    return Step(Restless(), {"x": torch.randn(8, 4)}, optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_its_steps_are_those_of_a_plain_loop(name):
    spec, kind, keys = OPTIMIZERS[name]
    reference, plain, state = Reference(restless(spec)), restless(spec), ReferenceState({})
    optimizer = kind(plain.parameter_groups(), lr=0.1, **keys)
    for _ in range(4):
        outputs, state = reference.run(state, plain.sample, 0.1)
        (loss := plain.module(**plain.sample)["loss"]).backward()
        plain.clip_gradients()
        optimizer.step()
        optimizer.zero_grad()
        assert outputs["loss"] == loss
    torch.testing.assert_close(dict(state.weights), snapshot(plain.weights()), rtol=0, atol=0)
    slot = spec.slots[-1]
    assert state.slots[f"linear.weight:{slot}"].equal(optimizer.state[plain.module.linear.weight][slot])


def test_no_call_changes_it_or_a_state():
    step = restless(OPTIMIZERS["adamw"][0])
    reference, initial = Reference(step), snapshot(step.weights())
    state = reference.run(ReferenceState({}), step.sample, 0.1).state
    first = reference.run(state, step.sample, 0.1)
    expected = snapshot({**first.outputs, **first.state.weights, **first.state.slots})
    reference.run(first.state, {"x": torch.randn(3, 4)}, 0.5, Rounding(FORMATS["bf16"]))
    for outputs, after in (first, reference.run(state, step.sample, 0.1)):
        torch.testing.assert_close({**outputs, **after.weights, **after.slots}, expected, rtol=0, atol=0)
    torch.testing.assert_close(snapshot(step.weights()), initial, rtol=0, atol=0)
    assert step.module.history == []


class Growing(nn.Linear):
    """Keeps a table that it makes in its first call, and a flag that says so."""

    has_table = False

    def forward(self, x):
        if not self.has_table:
            self.tables, self.has_table = {"wave": torch.arange(4.0).sin()}, True
        return super().forward(x) + self.tables["wave"]


@pytest.mark.parametrize("optimizer", [None, Optimizer("sgd", 0.1)])
def test_a_model_with_a_cache_in_python_matches(optimizer):
    assert runner.check(Growing(4, 4), torch.randn(8, 4), device=Faulty, precision="bf16", optimizer=optimizer)


@pytest.mark.parametrize("shape", [(70, 9, 5), (5, 70, 9), (9, 5, 70), (3, 3, 3)])
@pytest.mark.parametrize("keys", [None, {}, {"alpha": 0.5, "beta": 2}, {"beta": 0}])
def test_a_product_in_slices_is_that_of_float64(shape, keys, monkeypatch):
    monkeypatch.setattr(rounding, "SLICE", 100)
    torch.manual_seed(0)
    rows, terms, columns = shape
    operands = [torch.randn(columns), torch.randn(rows, terms), torch.randn(columns, terms).T]

    def product(added, left, right):
        return left @ right if keys is None else torch.addmm(added, left, right, **keys)

    with Float64():
        found = product(*operands)
    assert found.equal(product(*(x.double() for x in operands)).float())
