"""`runner.check`, and plain modules in `runner.compile`."""

import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.errors import InvalidInput
from tests.plugins.faulty import Faulty
from tests.support import PLUGINS, ROOT

SGD = runner.Optimizer("sgd", lr=0.1)
WRONG_GRADIENT = {"fault": "gradient", "tensor": "2.weight", "factor": 1.01, "optimizer": SGD}


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(5, 4)


class Pair(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale, {"mean": x.mean(0)}


@pytest.mark.parametrize(("optimizer", "own"), [(None, {"no_nan"}), (SGD, {"update", "loss_decreased"})])
def test_it_runs_the_checks_of_the_command_line(mlp, optimizer, own):
    before = (mlp[0][0].weight.clone(), torch.get_rng_state(), random.getstate())
    checked = runner.check(*mlp, device="onnxruntime", optimizer=optimizer)
    assert (bool(checked), checked.evidence, checked.located) == (True, "matched", None)
    passed = {name for name, check in checked.checks.items() if check.passed}
    assert passed == {"parity", "layers", "arguments", "end_of_run", "repeatable", *own}
    assert max(row["error"] for row in checked.tensors if row["check"] == "layers") < 1e-5
    assert torch.equal(before[0], mlp[0][0].weight)
    assert torch.equal(before[1], torch.get_rng_state())
    assert (before[2], list(Path().iterdir())) == (random.getstate(), [])


@pytest.mark.parametrize(
    "device", [{"device": Faulty}, {"device": "faulty", "config_dir": PLUGINS}], ids=["class", "folder"]
)
def test_a_fault_is_named_and_located(mlp, device):
    checked = runner.check(*mlp, **device, **WRONG_GRADIENT)
    assert (bool(checked), repr(checked)) == (False, "<failed: 2 backward is off by 0.01>")


@pytest.mark.slow
def test_locating_leaves_a_reproducer_in_the_folder(mlp):
    compiler = "tests.plugins.backends.wrong_tanh"
    checked = runner.check(*mlp, device="torch", compiler=compiler, locate=True, folder="kept")
    assert (checked.located.module, checked.located.operator, Path("kept/repro/repro.py").exists()) == (
        "1",
        "tanh",
        True,
    )


def test_a_compilers_error_is_a_failure_and_bad_input_is_raised(mlp):
    assert "no kernel" in runner.check(*mlp, device="torch", compiler="tests.plugins.backends.lacks_tanh").message
    assert not runner.check(*mlp, device="cpu", require="matched")
    with pytest.raises(InvalidInput, match="fails in eager PyTorch"):
        runner.check(mlp[0], torch.ones(2, 9), device="cpu")
    with pytest.raises(InvalidInput, match="no key 'precison'"):
        runner.check(*mlp, device="cpu", precison="bf16")


def test_it_works_in_a_thread(mlp):
    found = []
    (thread := threading.Thread(target=lambda: found.append(runner.check(*mlp, device=Faulty, optimizer=SGD)))).start()
    thread.join()
    assert [each.evidence for each in found] == ["matched"]


@pytest.mark.slow
def test_the_readmes_test_prints_the_wrong_layer_and_loads_no_hydra_or_mlflow():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    wrong = 'runner.check(block, x, device="torch", compiler="tests.plugins.backends.wrong_tanh")'
    alone = "import sys\ndef test_alone(): assert not {'hydra', 'mlflow'} & sys.modules.keys()\n"
    Path("test_mine.py").write_text(f"{example}def test_wrong(): assert {wrong}\n{alone}")
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:hydra_pytest",
        "-o",
        f"pythonpath={ROOT}",
        "test_mine.py",
    ]
    printed = subprocess.run(pytest_command, capture_output=True, text=True, check=False).stdout
    assert ("1 failed, 4 passed" in printed, "assert <failed: 1 forward is off by" in printed) == (True, True), printed


def test_a_plain_module_compiles_and_is_called_like_itself(mlp):
    with runner.compile(*mlp, device="onnxruntime") as compiled:
        torch.testing.assert_close(compiled(mlp[1]), mlp[0](mlp[1]))
    module, sample = Pair(2, 3), (torch.randn(4, 2), torch.tensor(2.0))
    with runner.compile(module, sample, device="onnxruntime") as compiled:
        assert compiled.state_dict().keys() == module.state_dict().keys()
        compiled.save("pair.exec")
    with runner.load("pair.exec") as loaded:
        torch.testing.assert_close(loaded(*sample), module(*sample))


def test_a_plain_module_that_returns_its_loss_trains():
    class Fit(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    with runner.compile(Fit(2, 1), x := torch.randn(8, 2), device="onnxruntime", optimizer=SGD) as step:
        assert step(x) > step(x)
