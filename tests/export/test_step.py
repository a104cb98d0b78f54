"""Whole steps: the update, the state, the origins of nodes, and what cannot be exported."""

import inspect

import onnx
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import runner
from runner.errors import ExportError
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import State, Step
from runner.tasks.classification import Classifier
from tests.export.harness import (
    EXPORTERS,
    SGD,
    Applied,
    assert_function_matches,
    assert_step_matches,
    compiled,
    run,
    step_of,
)
from tests.plugins import networks

pytestmark = pytest.mark.parametrize("exporter", EXPORTERS)


def classifier_step(network, optimizer=SGD):
    torch.manual_seed(0)
    labels = {"label": torch.tensor([0, 1, 2, 3])} if optimizer else {}
    return step_of(Classifier(network()), {"input": torch.randn(4, 3, 8, 8), **labels}, optimizer, root="network")


@pytest.mark.parametrize(
    "optimizer",
    [
        Optimizer("sgd", 0.1),
        Optimizer("sgd", 0.1, momentum=0.9, weight_decay=0.1),
        Optimizer("sgd", 0.1, momentum=0.5, max_grad_norm=0.05),
        Optimizer("adamw", 0.01, beta1=0.8, beta2=0.9, eps=1e-6, weight_decay=0.5),
    ],
)
def test_four_updates_match_torch(exporter, optimizer):
    assert_step_matches(classifier_step(networks.convnet, optimizer), exporter, steps=4, tolerance=2e-5)


def test_the_learning_rate_is_an_input(exporter):
    step = classifier_step(networks.convnet)
    rising = Step(step.module, step.sample, SGD, Schedule(0.1, warmup=0.5, steps=4), root="network")
    assert_step_matches(rising, exporter, steps=4)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(192, 192) for _ in range(4))
        self.first_again = nn.Sequential(self.first)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(192)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("average", torch.zeros(192))
        self.register_buffer("expanded", torch.ones(1).expand(192))
        self.plain = torch.rand(192)

    def forward(self, x):
        self.calls += 1
        x = self.norm(self.tied(self.norm(self.first_again(x.flatten(1))).tanh()))
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return self.frozen(x) * self.plain * self.expanded + self.calls * self.average


@pytest.mark.parametrize("optimizer", [Optimizer("sgd", 0.01, momentum=0.9, weight_decay=0.1), None])
def test_tied_frozen_and_unused_weights_and_changing_buffers(exporter, optimizer):
    assert_step_matches(classifier_step(Awkward, optimizer), exporter, steps=3)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(192, 4)
        self.register_buffer("history", torch.zeros(1))

    def forward(self, x):
        self.history = torch.cat([self.history, x.mean()[None]])
        return super().forward(x.flatten(1))


def test_a_buffer_that_changes_its_shape_is_named(exporter):
    with pytest.raises(ExportError, match=r"buffer history changes its shape from \[1\] to \[2\]"):
        compiled(classifier_step(Growing), exporter)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_an_autograd_function_keeps_its_own_gradient_or_is_refused(exporter):
    function, operands = networks.Lambda(lambda x: StraightThrough.apply(x * 3) * x), [torch.randn(5)]
    assert_function_matches(function, operands, exporter, training=False)
    if exporter == "fx2onnx":
        assert_function_matches(function, operands, exporter)
    else:
        with pytest.raises(ExportError, match=r"an autograd.Function in module 'function'"):
            assert_function_matches(function, operands, exporter)


def test_a_sum_of_millions_keeps_its_precision(exporter):
    class Squares(nn.Module):
        def forward(self, x):
            return {"sum": (x * x).sum()}

    x = torch.rand(4, 64, 112, 112) + 1
    with runner.compile(Squares(), {"x": x}, device="onnxruntime", exporter=exporter) as compiled:
        assert compiled(x=x)["sum"].item() == pytest.approx(x.double().square().sum().item(), rel=2e-5)


def test_a_step_runs_no_torch_operator(exporter):
    class Forbidden(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func.is_view, f"{func} ran in torch"
            return func(*args, **kwargs or {})

    executable = compiled(classifier_step(networks.convnet), exporter)
    with Forbidden():
        first, second = run(executable, 2)
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize("optimizer", [SGD, None])
def test_written_state_takes_effect(exporter, optimizer):
    executable = compiled(classifier_step(networks.convnet, optimizer), exporter)
    initial = executable.read_state()
    [first] = run(executable)
    executable.write_state(State({"head.bias": initial.weights["head.bias"] + 1}))
    assert (run(executable)[0]["logits"] - first["logits"]).mean() == pytest.approx(1, abs=0.2)
    run(executable)
    executable.write_state(initial)
    torch.testing.assert_close(run(executable)[0], first, rtol=0, atol=0)


def test_every_node_has_its_module_phase_and_source_line(exporter, tmp_path):
    compiled(classifier_step(networks.convnet), exporter, tmp_path)
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    nodes = onnx.load(tmp_path / "step.onnx").graph.node
    origins = [{entry.key: entry.value for entry in node.metadata_props} for node in nodes]
    assert all(origin["source"] for origin in origins)
    lines, first = inspect.getsourcelines(networks.ConvNet.forward)
    line = first + next(number for number, text in enumerate(lines) if "self.block(" in text)
    of_convolution = {(origin["phase"], origin["source"]) for origin in origins if origin["module"] == "block.0"}
    assert {(phase, f"{networks.__file__}:{line}") for phase in ("forward", "backward")} < of_convolution
    assert {phase for phase, _ in of_convolution} == {"forward", "backward", "update"}


def test_weights_for_inference_are_stored_beside_the_graph(exporter, tmp_path):
    compiled(classifier_step(Awkward, None), exporter, tmp_path)
    assert (tmp_path / "step.onnx").stat().st_size < 4 * 192 * 192 < (tmp_path / "step.weights").stat().st_size
    onnx.checker.check_model(tmp_path / "step.onnx")


def test_a_training_graph_holds_no_weights(exporter, tmp_path):
    """So no size of model meets protobuf's limit of 2 GB."""
    compiled(classifier_step(Awkward), exporter, tmp_path)
    stored = onnx.load(tmp_path / "step.onnx").graph.initializer
    assert sum(tensor.ByteSize() for tensor in stored) < 4 * 192 * 192


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (torch.lgamma, "lgamma"),
        (lambda x: x * 2 if x.sum() > 0 else x, "depends on a tensor's values"),
        (lambda x: x[x > 0], "depends on a tensor's values|not static"),
    ],
)
def test_what_cannot_be_exported_is_named_with_its_module(exporter, function, complaint):
    step = step_of(Applied(nn.Sequential(nn.Tanh(), networks.Lambda(function)), [torch.rand(3)]), {})
    with pytest.raises(ExportError, match=complaint) as raised:
        compiled(step, exporter)
    assert "in module 'function.1'" in str(raised.value)
