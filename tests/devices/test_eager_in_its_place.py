"""A registered compiler that leaves a step, or a part of it, to something else."""

import itertools
from importlib.metadata import EntryPoint

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd

import runner
from runner.devices.pytorch import Torch
from runner.errors import JobError
from runner.host import telemetry
from runner.protocol.job import DeviceSettings
from tests.plugins.backends import calls
from tests.support import matches, run_job

SGD = runner.Optimizer("sgd", lr=0.05)
ALL_EAGER = "ran no part of the step, and left it all to eager PyTorch"


def registered(function):
    torch._dynamo.register_backend(function, f"test_{function.__name__}")
    return f"test_{function.__name__}"


def check(compiler, module=None, **keys):
    torch.manual_seed(0)
    module = module or nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    return runner.check(module, torch.randn(5, 4), device="torch", compiler=compiler, **keys)


def with_tanh(graph, kernel):
    class Lowered(torch.fx.Interpreter):
        def run_node(self, node):
            return kernel(self.env[node.args[0]]) if node in calls(graph, "tanh") else super().run_node(node)

    return lambda *arguments: Lowered(graph).run(*arguments)


def in_numpy(x):
    return torch.from_numpy(np.tanh(x.detach().numpy()))


def in_place(x):
    np.tanh(x.numpy(), out=x.numpy())
    return x


def into_empty(x):
    y = torch.empty_like(x)
    np.tanh(x.numpy(), out=y.numpy())
    return y


@torch.library.custom_op("runner_tests::tanh", mutates_args=())
def custom_operator(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


@registered
def swallows(graph, inputs):
    return graph.forward


@registered
def decomposes_and_swallows(graph, inputs):
    return aot_autograd(fw_compiler=lambda graph, _: graph, decompositions=torch._decomp.core_aten_decompositions())(
        graph, inputs
    )


class Awkward(nn.Linear):
    """Literals, writes through views, and memory that starts empty could each be taken for a compiler's work."""

    def __init__(self):
        super().__init__(4, 4)
        self.norm, self.table = nn.BatchNorm1d(4), torch.randn(4)

    def forward(self, x):
        y = torch.empty_like(x).copy_(self.norm(super().forward(x)) * torch.tensor([1.0, 2.0, 3.0, 4.0]))
        y[0] = 1.0
        return nn.functional.dropout(y[:, [2, 0]] + self.table[:2], 0.1, self.training)


@pytest.mark.parametrize(("compiler", "optimizer"), [(swallows, None), (swallows, SGD), (decomposes_and_swallows, SGD)])
def test_a_compiler_that_ran_nothing_is_not_matched(compiler, optimizer):
    checked = check(compiler, Awkward(), optimizer=optimizer)
    assert ALL_EAGER in checked.message
    assert checked.evidence is None


@registered
def marks_and_swallows(graph, inputs):
    return torch.profiler.record_function("compiled graph")(graph.forward)


def test_a_profilers_mark_is_no_work_of_the_compilers():
    assert ALL_EAGER in check(marks_and_swallows).message


def test_a_packages_compiler_is_no_graph_pass_wherever_it_lies(monkeypatch):
    entry = EntryPoint("test_announced", f"{__name__}:rewrites_tanh", "torch_dynamo_backends")
    monkeypatch.setitem(registry._BACKENDS, entry.name, entry)
    monkeypatch.setitem(registry._COMPILER_FNS, entry.name, rewrites_tanh)
    assert ALL_EAGER in check(entry.name).message


def test_a_graph_break_is_a_fallback_of_runner_check():
    class Broken(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            torch._dynamo.graph_break()
            return hidden.tanh()

    assert repr(check("eager", Broken(4, 3), layers=False)).startswith("<passed: matched, without layers, with fallb")
    assert check("eager", Broken(4, 3), layers=False, allow_fallback=False).message.startswith("no_fallback: ")


def test_autocasts_copy_of_a_weight_is_no_work_of_the_compilers():
    class Twice(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            torch._dynamo.graph_break()
            return super().forward(hidden)

    assert ALL_EAGER in check(swallows, Twice(4, 4), precision="bf16", optimizer=SGD).message


def test_compile_refuses_it_too():
    with pytest.raises(JobError, match=ALL_EAGER):
        runner.compile(nn.Linear(2, 2), torch.ones(1, 2), device="torch", compiler=swallows)


@pytest.mark.parametrize("kernel", [in_numpy, in_place, into_empty, custom_operator])
def test_what_a_compiler_leaves_to_eager_pytorch_is_a_fallback(kernel, request):
    torch._dynamo.register_backend(lambda graph, _: with_tanh(graph, kernel), request.node.name.replace(".", ""))
    checked = check(request.node.name.replace(".", ""), layers=False, allow_fallback=False)
    assert checked.checks["parity"].passed
    assert checked.message == "no_fallback: part of the step does not run on the device: addmm in eager PyTorch"


@registered
def forward_only(graph, inputs):
    return aot_autograd(fw_compiler=lambda graph, _: with_aten_tanh(graph), bw_compiler=lambda graph, _: graph)(
        graph, inputs
    )


def with_aten_tanh(graph):
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = in_numpy
    graph.recompile()
    return graph


def test_a_backward_pass_in_eager_pytorch_is_a_fallback():
    job = ("model=custom", "model.factory=tests.plugins.backends.model", "model.input_shape=[4]", "mode=train")
    result = matches(*job, "mode.steps=3", "mode.layers=false", "device=torch", f"device.compiler={forward_only}")
    assert "tanh_backward in eager PyTorch" in result.provenance["fallbacks"]
    assert "tanh in eager PyTorch" not in result.provenance["fallbacks"]


@registered
def gives_up_later(graph, inputs):
    compiled, numbers = with_tanh(graph, in_numpy), itertools.count()
    return lambda *arguments: (compiled if next(numbers) < 3 else graph)(*arguments)


def test_a_compiler_that_gives_up_in_a_later_step_fails():
    assert ALL_EAGER in check(gives_up_later, layers=False).message


@registered
def takes_one_output(graph, inputs):
    return with_tanh(graph, in_numpy) if len(graph.graph.output_node().args[0]) == 1 else graph


def test_a_checks_program_that_ran_in_eager_pytorch_shows_nothing():
    checked = check(takes_one_output)
    assert checked.evidence == "ran"
    assert ALL_EAGER in checked.checks["layers"].reason


def rewrites_tanh(graph, inputs):
    for node in calls(graph, "tanh"):
        node.op, node.target = "call_method", "tanh"
    graph.recompile()
    return graph.forward


@pytest.mark.parametrize("compiler", ["aot_eager", registered(rewrites_tanh)])
def test_debugging_backends_and_graph_passes_use_torchs_kernels_by_design(compiler):
    assert check(compiler, allow_fallback=False).evidence == "matched"


own_aot_pass = aot_autograd(fw_compiler=lambda graph, _: graph)
torch._dynamo.register_backend(own_aot_pass, "test_own_aot_pass")


@pytest.mark.parametrize("path", [f"{__name__}.own_aot_pass", "torch._dynamo.backends.debugging.eager"])
def test_a_registered_pass_can_be_named_by_its_dotted_path(path):
    assert check(path, layers=False, allow_fallback=False).evidence == "matched"


@registered
def around_inductor(graph, inputs):
    return torch._inductor.compile(graph, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["inductor", around_inductor])
def test_inductor_may_have_nothing_to_do_but_call_torchs_kernel(compiler):
    checked = check(compiler, nn.Linear(4, 3), layers=False, allow_fallback=False)
    assert checked
    assert checked.evidence == "matched"


@registered
def retreats_to_inductor(graph, inputs):
    try:
        raise NotImplementedError("no such board")
    except NotImplementedError:
        return torch._inductor.compile(graph, inputs)


@pytest.mark.slow
def test_inductor_does_not_take_a_compilers_place():
    checked = check(retreats_to_inductor, nn.Linear(4, 3))
    assert "inductor took its place after an error: NotImplementedError: no such board" in checked.message


@pytest.mark.slow
@pytest.mark.parametrize(("options", "message"), [("device=NOSUCH", ALL_EAGER), ("device=CPU", None)])
def test_openvinos_backend_swallows_its_errors(options, message):
    telemetry.turn_off()
    pytest.importorskip("openvino")
    keys = [f"device.options.{each}" for each in (options, "config.INFERENCE_PRECISION_HINT=f32")]
    result = run_job("device=torch", "device.compiler=openvino", *keys, "model=linear", "model.input_shape=[4]")
    if message:
        assert message in result.message
        assert result.evidence is None
    else:
        assert result.evidence == "matched"


def test_the_update_is_not_compared_with_itself():
    on_host = check("aot_eager", optimizer=SGD, layers=False)
    assert on_host.evidence == "matched"
    assert not on_host.checks["update"].due
    assert check(None, type="lazy", optimizer=SGD, layers=False).checks["update"].passed


def test_a_subclass_that_compiles_may_have_an_update_of_its_own():
    class Own(Torch):
        def compile(self, step, folder):
            return super().compile(step, folder)

    assert Torch(DeviceSettings()).updates_on == "cpu"
    assert Own(DeviceSettings()).updates_on is None
