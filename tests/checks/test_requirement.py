"""No job passes that was not checked."""

import errno
import os

import pytest
import torch
from torch import nn

import runner
from runner.checks.layers import replay
from runner.errors import InvalidInput
from runner.reports.wording import verdict_line
from tests.plugins.faulty import Faulty
from tests.support import colour_folders, custom, failure, matches, passes, run_job

LINEAR = ("model=linear", "model.input_shape=[4]", "device=faulty")
TRAIN = (*custom("with_dropout"), "device=faulty", "mode=train", "batch_size=2")
SGD = runner.Optimizer("sgd", lr=0.01)


@pytest.fixture
def refuse(monkeypatch):
    """Makes the device raise when it compiles, or runs, the program of that name."""
    compile_step = Faulty.compile

    def arrange(program, error=None, when="compile"):
        def fail(*_):
            raise error or RuntimeError("too many outputs")

        def compile_or_fail(device, step, folder):
            if folder.name == program and when == "compile":
                fail()
            executable = compile_step(device, step, folder)
            if folder.name == program:
                executable.call = fail
            return executable

        monkeypatch.setattr(Faulty, "compile", compile_or_fail)

    return arrange


def line(result, **mode):
    result.config = {"mode": mode}
    return verdict_line(result)


@pytest.mark.parametrize(
    ("program", "when", "advice"),
    [
        ("layers", "compile", "mode.layers=false"),
        ("update", "run", "mode.require=ran"),
        ("randomness", "compile", "mode.require=ran"),
    ],
)
def test_a_job_fails_if_the_program_of_a_check_does_not_work(refuse, program, when, advice):
    refuse(program, when=when)
    result = run_job(*TRAIN)
    assert (result.exit_code, result.evidence) == (1, "ran")
    assert result.checks[program].passed is None
    assert all(text in result.message for text in (f"{program} was not run", "too many outputs", advice))


def test_the_verdict_says_what_was_waived(refuse):
    refuse("layers")
    ran = passes(*LINEAR, "mode.require=ran")
    assert ran.evidence == "ran"
    assert "passed parity, but layers could not be checked (mode.require=ran)" in line(ran, require="ran")
    assert "without the check layers (mode.layers=false)" in line(matches(*LINEAR, "mode.layers=false"))


def test_the_verdict_says_when_weights_are_random():
    assert line(matches(*LINEAR)).endswith("matched eager PyTorch. The weights are random.")
    assert "random" not in line(matches(*custom("convnet"), "device=faulty"))


def test_asking_for_less_hides_no_fault():
    failure("parity", *LINEAR, "device.fault=swapped", "mode.require=ran")


def test_a_full_disk_is_an_error(refuse):
    refuse("layers", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    result = run_job(*LINEAR, "mode.require=ran")
    assert result.exit_code == 4
    assert "Free some space" in result.message


def test_an_error_on_the_host_is_an_error(monkeypatch):
    monkeypatch.setattr(replay.Replay, "run", lambda *_, **__: [][0])
    result = run_job(*LINEAR, "mode.require=ran")
    assert (result.exit_code, result.evidence) == (4, "ran")
    assert "the check layers stopped: IndexError" in result.message


@pytest.mark.parametrize(("job", "evidence"), [("device=cpu", "ran"), ("mode=compile", "compiled")])
@pytest.mark.parametrize("require", ["null", "ran"])
def test_a_job_with_nothing_to_compare_with_passes(job, evidence, require):
    assert passes("model=linear", "model.input_shape=[4]", job, f"mode.require={require}").evidence == evidence


def test_a_stand_in_passes_unless_a_match_was_typed():
    job = ("model=linear", "model.input_shape=[4]", "device=mncore2")
    assert matches(*job).device.stand_in
    assert "a stand-in ran the job" in failure("require", *job, "mode.require=matched").reason


class StaysRandom(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randint(9, x.shape)


class Gumbel(nn.Linear):
    def forward(self, x):
        return nn.functional.gumbel_softmax(super().forward(x))


class Counter(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Zero(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0


@pytest.mark.parametrize("require", [None, "ran"])
@pytest.mark.parametrize(
    ("kind", "device"),
    [*((kind, Faulty) for kind in (StaysRandom, Gumbel, Counter, Zero)), (nn.Linear, "cpu"), (nn.Linear, "torch")],
)
def test_check_is_false_if_nothing_was_compared(kind, device, require):
    checked = runner.check(kind(4, 4), torch.randn(3, 4), device=device, require=require)
    assert not checked
    assert checked.checks["parity"].reason in checked.message


class Lost(nn.Module):
    """The gradient of each weight is the small difference of two large terms."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.rand(64) for _ in range(3))

    def forward(self, x):
        terms = [(weight * x).sum() - (weight * (x * 0.99999)).sum() for weight in self.weights]
        return {"loss": 1e4 + sum(terms)}


def test_a_right_loss_beside_gradients_that_are_all_noise_is_no_match():
    checked = runner.check(Lost(), torch.rand(64), device=Faulty, precision="bf16", optimizer=SGD, layers=False)
    assert checked.evidence == "ran"
    assert "only 1 were judged" in checked.checks["parity"].reason


def test_check_says_what_it_left_out():
    checked = runner.check(nn.Linear(4, 4), torch.randn(3, 4), device=Faulty, layers=False)
    assert repr(checked) == "<passed: matched, without layers>"


@pytest.mark.parametrize("optimizer", [None, SGD])
@pytest.mark.parametrize("surroundings", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_no_check(surroundings, optimizer):
    with surroundings():
        module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(5, 4)
        checked = runner.check(module, x, device="onnxruntime", optimizer=optimizer)
    assert checked
    assert checked.checks["layers"].largest_error < 1e-4


def test_a_step_under_autocast_sees_the_updated_weights():
    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    x = torch.randn(5, 4)
    with runner.compile(Loss(4, 4), x, device="cpu", precision="bf16", optimizer=runner.Optimizer("sgd", 0.1)) as step:
        assert step(x) > step(x) > step(x)


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (nn.LayerNorm(512), torch.randn(8, 512, generator=torch.Generator().manual_seed(0))),
        (nn.Embedding(99, 512), torch.arange(64)),
    ],
)
def test_a_made_up_loss_that_hardly_falls_accuses_nobody(module, x):
    checked = runner.check(module, x, device=Faulty, optimizer=SGD)
    assert checked
    assert checked.checks["loss_decreased"].passed is None


def test_a_made_up_loss_still_shows_a_device_that_stops_learning():
    torch.manual_seed(0)
    climbing = {"fault": "drift", "factor": -1, "optimizer": runner.Optimizer("sgd", lr=0.1)}
    checked = runner.check(nn.Linear(4, 4), torch.randn(5, 4), device=Faulty, **climbing)
    assert "suspect the device" in checked.checks["loss_decreased"].reason
    assert not checked


@pytest.mark.parametrize("tolerance", ["inf", "nan", "1", "-0.1"])
def test_a_tolerance_that_nothing_could_exceed_is_refused(tolerance):
    with pytest.raises(InvalidInput, match="tolerance"):
        runner.check(nn.Linear(4, 4), torch.randn(3, 4), device=Faulty, tolerance=float(tolerance))
    with pytest.raises(InvalidInput, match=r"mode\.tolerance"):
        run_job(*LINEAR, f"mode.tolerance={tolerance}")


def test_a_gradient_that_is_not_a_number_is_called_so():
    wrong = {"fault": "gradient", "tensor": "weight", "factor": float("nan"), "optimizer": SGD}
    checked = runner.check(nn.Linear(4, 4), torch.randn(3, 4), device=Faulty, **wrong)
    assert "is not finite" in repr(checked)
    assert "eager PyTorch itself" not in checked.message


@pytest.mark.parametrize("optimizer", [None, SGD])
def test_a_nan_of_the_model_itself_is_not_blamed_on_the_device(optimizer):
    checked = runner.check(nn.Linear(4, 4), torch.full((3, 4), torch.nan), device=Faulty, optimizer=optimizer)
    assert not checked
    assert "not at the device" in checked.message


def with_a_list():
    return nn.Linear(4, 4), {"input": [torch.ones(4)]}


def test_a_list_in_a_batch_is_named():
    result = run_job("model=custom", f"model.factory={__name__}.with_a_list")
    assert result.exit_code == 2
    assert "its 'input' is of type list" in result.message
    with pytest.raises(InvalidInput, match="its 'input' is of type list"):
        runner.check(*with_a_list(), device=Faulty)


def test_a_minimum_accuracy_is_not_measured_on_the_training_data():
    colour_folders("photos")
    result = run_job(*custom("convnet"), "mode=train", "data=images", "data.path=photos", "mode.min_accuracy=0.1")
    assert result.exit_code == 2
    assert "train/ and val/" in result.message
