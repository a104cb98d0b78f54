"""Nothing that an earlier job, an earlier check or the user's code has left in torch decides a verdict."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.devices.pytorch import float32
from runner.devices.pytorch.executable import EagerExecutable
from runner.errors import JobError
from tests.support import command, matches, read_result

SGD = runner.Optimizer("sgd", lr=0.1)
LOWERING = """
import torch
from torch._inductor import lowering

right = lowering.lowerings[torch.ops.aten.{operator}.default]
lowering.lowerings[torch.ops.aten.{operator}.default] = lambda x: lowering.mul(right(x), {factor})

class Wave(torch.nn.Linear):
    def forward(self, x):
        return {{"loss": (x * self.weight).sin().sum()}}

def make():
    return Wave(4, 1, bias=False), {{"x": torch.randn(2, 4)}}
"""


@pytest.mark.parametrize(
    ("operator", "mode", "variables"), [("sin", "infer", {}), ("cos", "train", {"TORCHINDUCTOR_FX_GRAPH_CACHE": "1"})]
)
@pytest.mark.slow
def test_an_edited_lowering_is_compiled_though_inductor_has_cached_the_graph(operator, mode, variables):
    job = (
        "device=torch",
        "device.compiler=inductor",
        "device.imports=[mine]",
        "model=custom",
        "model.factory=mine.make",
    )
    job += (f"mode={mode}", "mode.steps=1", "mode.layers=false", "tracking=false")
    for factor in (1.0, 1.5):
        Path("mine.py").write_text(LOWERING.format(operator=operator, factor=factor))
        command(*job, f"hydra.run.dir={factor}", **variables)
    assert [read_result(folder)["checks"]["parity"]["passed"] for folder in ("1.0", "1.5")] == [True, False]


class Broken(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        torch._dynamo.graph_break()
        return {"y": hidden.tanh()}


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


FACTOR = [1.0]


def scaling(graph, inputs):
    factor = FACTOR[0]
    return lambda *arguments: [y * factor for y in graph(*arguments)]


def test_each_check_compiles_the_frames_after_a_graph_break_anew(monkeypatch):
    def check():
        return runner.check(Broken(4, 4), torch.randn(2, 4), device="torch", compiler=f"{__name__}.scaling")

    assert check()
    assert check()
    monkeypatch.setitem(globals(), "FACTOR", [1.5])
    assert check().checks["parity"].passed is False


def test_a_step_that_compiles_again_in_each_call_does_not_turn_eager_unnoticed():
    step = runner.compile(Counting(4, 4), x := torch.randn(2, 4), device="torch", compiler="eager")
    for _ in range(7):
        step(x)
    with pytest.raises(JobError, match="compiled the step again 8 times"):
        step(x)


def flags():
    backends = torch.backends
    owners = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    return [each.fp32_precision for each in (*owners, backends.cudnn.conv, backends.cudnn.rnn)]


SWITCHES = {
    "general": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "general, exact": lambda: setattr(torch.backends, "fp32_precision", "ieee"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "one flag": lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
}
SEEN = set()


@pytest.fixture(autouse=True)
def _restoring_flags():
    SEEN.clear()
    with contextlib.ExitStack() as stack:
        for switch in (float32.PRODUCTS, float32.CUDNN):
            stack.callback(switch.write, switch.read())
        stack.enter_context(torch.backends.flags("none"))
        yield


class Watching(nn.Linear):
    """Few CPUs have the narrow formats, so the flags are watched and not their effect."""

    def forward(self, x):
        SEEN.update(flags()[:4])
        return {"loss": super().forward(x).square().mean()}


def switching_factory(switch):
    SWITCHES[switch]()
    return Watching(4, 2), {"x": torch.randn(2, 4)}


@pytest.mark.parametrize("switch", SWITCHES)
def test_the_api_computes_in_float32_and_leaves_the_callers_switches(switch):
    model, sample = switching_factory(switch)
    callers = flags()
    assert runner.check(model, sample, device="onnxruntime", optimizer=SGD)
    with runner.compile(model, sample, device="cpu", optimizer=SGD) as step:
        step(sample)
    assert {"none", "ieee"} >= SEEN
    assert flags() == callers


@pytest.mark.parametrize("switch", ["general", "medium"])
def test_a_factorys_switch_reaches_neither_the_device_nor_the_reference(switch, monkeypatch):
    call = EagerExecutable._forward_pass
    seen = set()
    monkeypatch.setattr(EagerExecutable, "_forward_pass", lambda *given: seen.update(flags()[:4]) or call(*given))
    job = ("model=custom", f"model.factory={__name__}.switching_factory", f"model.args.switch={switch}")
    matches(*job, "device=torch", "device.type=lazy", "mode=train", "mode.steps=1")
    assert seen
    assert seen <= {"none", "ieee"}


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_gpu_gets_the_declared_flags_and_torch_finds_no_conflict_in_them(switch, tf32):
    SWITCHES[switch]()
    callers = flags()
    with float32.declared("cuda", tf32=tf32):
        assert [flag in ("tf32", "bf16") for flag in flags()] == [tf32, False, False, False, tf32, tf32]
        assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (tf32, tf32)
    assert flags() == callers


def test_flags_that_followed_the_general_one_still_do_afterwards():
    SWITCHES["general"]()
    assert runner.check(nn.Linear(4, 2), torch.randn(2, 4), device="onnxruntime")
    torch.backends.fp32_precision = "ieee"
    assert flags()[:4] == ["ieee"] * 4


@pytest.mark.slow
def test_a_program_may_get_its_own_cached_graph_as_the_users_would():
    """pytorch/pytorch#194976: with torch's caches on, a later call gets an earlier call's bound."""

    def capped(x, bound):
        return torch.nn.functional.silu(x).clamp(max=bound) * x.clamp(-bound, bound)

    first, *others = ((torch.randn(4, 16, requires_grad=True), bound) for bound in (2.0, 1.5, 1.0, 0.5))
    compiled, has_fault = torch.compile(capped), False
    for sample in (first, *others):
        y = compiled(*sample)
        y.sum().backward()  # torch stores a graph once it has the backward pass
        has_fault |= not torch.allclose(y, capped(*sample))
    keys = {"device": "inductor", "backend": "cpu", "hard_inputs": False}
    checked = runner.check(capped, first, reference=capped, other_samples=others, **keys)
    assert checked.checks["shapes"].passed is not has_fault
