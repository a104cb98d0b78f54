"""No graph holds a weight or an input as a constant."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from runner.data import BatchSource
from runner.errors import ExportError
from runner.step import State
from tests.export.harness import EXPORTERS, compiled, step_of


class Reaching(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.inner, self.outer, self.reach = nn.Linear(4, 4), nn.Linear(4, 4), reach
        self.register_buffer("scale", torch.randn(4))
        self.listed, self.half_scale, self.detached = [self.inner.weight], self.scale[:2], self.inner.weight.detach()
        self.closure = lambda x, inner=self.inner: inner(x) * self.scale
        self.table = torch.randn(4)

    def forward(self, x):
        return {"loss": (self.outer(x) * self.reach(self, x)).square().mean()}


WAYS = {  # and the exporters that can follow each
    "a list": (lambda model, x: x @ model.listed[0], {"legacy"}),
    "a view of a buffer": (lambda model, x: model.half_scale.sum(), set()),
    "a detached parameter": (lambda model, x: x @ model.detached, set()),
    "NumPy": (lambda model, x: torch.from_numpy(np.asarray(x)), set()),
    "Python's numbers": (lambda model, x: torch.tensor([x[0, 0], x[1, 1]]).sum(), set()),
    "deepcopy": (lambda model, x: copy.deepcopy(x), set()),
    "a closure": (lambda model, x: model.closure(x), set(EXPORTERS)),
    "a real constant": (lambda model, x: model.table, set(EXPORTERS)),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_follows_new_weights_and_inputs_or_is_refused(way, exporter):
    reach, able = WAYS[way]
    model = Reaching(reach)
    step = step_of(model, {"x": torch.randn(4, 4)})
    if exporter not in able:
        with pytest.raises(ExportError, match=f"{exporter} cannot export"):
            compiled(step, exporter)
        return
    executable, x = compiled(step, exporter), torch.randn(4, 4)
    weights = {name: torch.randn_like(tensor) for name, tensor in step.weights().items()}
    executable.write_state(State(weights))
    model.load_state_dict(weights)
    [outcome] = executable.run(BatchSource.repeating({"x": x}), 1)
    torch.testing.assert_close(outcome.outputs, model(x))


def test_the_refusal_names_the_weight():
    step = step_of(Reaching(WAYS["a list"][0]), {"x": torch.randn(4, 4)})
    with pytest.raises(ExportError, match=r"test_constants.py:\d+\): inner.weight would become a constant"):
        compiled(step, "fx2onnx")


def test_a_copy_trains_what_its_closures_and_hooks_reach():
    model = Reaching(WAYS["a closure"][0])
    model.outer.register_forward_hook(lambda module, x, y: y + model.inner.bias)
    step = step_of(model, {"x": torch.randn(4, 4)})
    step.module(**step.sample)["loss"].backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    model(**step.sample)["loss"].backward()
    torch.testing.assert_close([p.grad for p in step.module.parameters()], [p.grad for p in model.parameters()])
