"""`device.compile_update`, with backends that are wrong in the update alone."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import runner
from tests.plugins import optimizers
from tests.support import ROOT, matches, passes, run_job

ADAMW = runner.Optimizer("adamw", lr=0.01)
MODEL = ("model=custom", "model.factory=tests.plugins.optimizers.perceptron", "model.input_shape=[3,2,2]")
TRAIN = (*MODEL, "mode=train", "mode.steps=4", "mode.layers=false", "device.compile_update=true", "optimizer=custom")
slow = pytest.mark.slow


def check(compiler, optimizer, **keys):
    torch.manual_seed(0)
    compiler = f"tests.plugins.optimizers.{compiler}" if hasattr(optimizers, compiler) else compiler
    keys = {"device": "torch", "compiler": compiler, "compile_update": True, "steps": 4, "layers": False, **keys}
    return runner.check(torch.nn.Linear(12, 16), torch.randn(8, 12), optimizer=optimizer, **keys)


@pytest.mark.parametrize("optimizer", [ADAMW, pytest.param(optimizers.adafactor, marks=slow)])
def test_a_compiled_update_is_judged(optimizer):
    result = check("eager", optimizer, schedule="cosine")
    assert result, result
    assert (result.provenance.update, result.checks["update"].passed, result.fallbacks) == ("compiled", True, [])


@pytest.mark.parametrize(
    ("compiler", "optimizer", "reason"),
    [
        ("wrong_after_a_recompile", optimizers.two_groups, "in call 2"),
        pytest.param("bakes_the_rate", optimizers.two_groups, "in call 5", marks=slow),
        pytest.param("bakes_the_rate", ADAMW, "the change of", marks=slow),
        pytest.param("bakes_the_count", optimizers.two_groups, ":step in call 1 is 0", marks=slow),
        pytest.param("keeps_old_gradients", optimizers.two_groups, "in call 1", marks=slow),
        pytest.param("other_groups_rate", optimizers.two_groups, "the change of bias", marks=slow),
        pytest.param("other_groups_decay", optimizers.two_groups, "bias", marks=slow),
        pytest.param("drops_muons_decay", optimizers.muon, "the change of weight in call 1", marks=slow),
        pytest.param("muons_rate_off", optimizers.muon, "times the reference's", marks=slow),
        pytest.param("wrong_newton_schulz", optimizers.muon, "the change of weight", marks=slow),
    ],
)
def test_a_fault_of_the_update_is_found(compiler, optimizer, reason):
    found = check(compiler, optimizer).checks["update"]
    assert found.passed is False
    assert reason in found.reason


def test_an_optimizer_that_is_left_to_eager_pytorch_is_a_fallback():
    result = check("eager", optimizers.Odd, allow_fallback=False)
    assert (result.provenance.update, result.fallbacks) == ("eager", ["the step of Odd in eager PyTorch"])
    assert result.checks["no_fallback"].passed is False


@slow
def test_a_registered_compiler_that_swallows_the_update_is_found_out():
    def swallows_the_update(graph, inputs):
        return optimizers.in_the_update(lambda *_: graph.forward, otherwise=in_numpy)(graph, inputs)

    def in_numpy(graph, inputs):
        return lambda *given: [x + torch.from_numpy(np.zeros(x.shape, np.float32)) for x in graph(*given)]

    torch._dynamo.register_backend(swallows_the_update, "swallows_the_update")
    result = check("swallows_the_update", optimizers.two_groups)
    assert result.provenance.update == "eager", result
    assert "the step of Adam in eager PyTorch" in result.fallbacks


@slow
def test_a_step_that_is_compiled_again_and_again_ends_the_job():
    assert "would now run it eagerly" in check("eager", optimizers.CountsInPython, dynamic=False).message


@slow
def test_by_default_a_count_in_python_becomes_symbolic_as_in_the_users_loop():
    result = check("eager", optimizers.CountsInPython)
    assert result, result
    assert result.provenance.update == "compiled"


def test_an_error_of_the_backend_names_the_optimizer():
    assert "the step of Adam: NotImplementedError" in check("lacks_the_update", optimizers.two_groups).message


@slow
def test_a_run_resumes_exactly():
    job = (*TRAIN, "device=torch", "device.compiler=eager", "optimizer.factory=torch.optim.NAdam")
    resumed = passes(*job, "mode.steps=7", f"mode.resume={passes(*job).folder}")
    assert resumed.losses == passes(*job, "mode.steps=7").losses


@slow
def test_the_fault_is_located_and_its_reproducer_fails(monkeypatch):
    device = ("device=torch", "device.compiler=tests.plugins.optimizers.other_groups_rate", "locate=true")
    result = run_job(*TRAIN, *device, "optimizer.factory=tests.plugins.optimizers.two_groups", "optimizer.args.lr=0.01")
    assert (result.located.type, result.located.phase) == ("optimizer", "update")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, result.folder / "repro/repro.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:20]) == (1, "FAILS: the change of"), done.stdout + done.stderr


@slow
def test_inductor_compiles_muon_adafactor_and_adam():
    result = matches(*TRAIN, "device=inductor", "optimizer.factory=tests.plugins.optimizers.one_of_each")
    assert "fallbacks" not in result.provenance
    assert (result.provenance["update"], result.checks["update"].passed) == ("compiled", True)
