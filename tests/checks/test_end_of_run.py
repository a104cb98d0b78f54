"""What a device does after the first checks is compared too."""

import pytest
import torch
from torch import nn

import runner
from tests.plugins.lapsing import Lapsing, LapsingExecutable
from tests.support import colour_folders, custom, matches, run_job

JOB = (*custom("convnet"), "device=lapsing", "mode.layers=false")
TRAIN = (*JOB, "mode=train", "mode.steps=8")


def only_failure(*job):
    result = run_job(*job)
    assert (result.exit_code, result.evidence) == (1, "ran")
    assert result.checks["parity"].passed
    [name] = [name for name, check in result.checks.items() if check.passed is False]
    return name, result.checks[name].reason


@pytest.mark.parametrize(("fault", "late"), [("late_nan", 5), ("late_scale", 5), ("one_call", 9)])
def test_the_outputs_of_the_timed_steps_are_compared(fault, late):
    name, reason = only_failure(*JOB, f"device.fault={fault}", f"device.late={late}")
    assert name == "end_of_run"
    assert "in timed step" in reason


def test_timed_steps_that_change_a_buffer_are_followed_by_a_compared_one():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return {"logits": super().forward(x) * self.calls}

    module = Counting(4, 4)
    module.register_buffer("calls", torch.zeros(()))
    assert runner.check(module, torch.randn(3, 4), device=Lapsing).checks["end_of_run"].passed
    checked = runner.check(module, torch.randn(3, 4), device=Lapsing, fault="late_scale", late=9)
    assert (checked.checks["parity"].passed, checked.checks["end_of_run"].passed) == (True, False)


def test_a_late_step_is_compared():
    name, reason = only_failure(*TRAIN, "device.fault=late_input", "device.tensor=input")
    assert name == "end_of_run"
    assert "in step 9" in reason


def test_a_program_with_dropout_must_repeat_its_first_step_after_the_run():
    job = (*TRAIN, *custom("with_dropout"), "mode.steps=30")
    assert "second program" in matches(*job).checks["end_of_run"].notes[-1]
    name, reason = only_failure(*job, "device.fault=late_scale", "device.late=30")
    assert name == "end_of_run"
    assert "repeated after the run" in reason


def test_a_late_step_is_compared_after_resuming():
    first = matches(*JOB, "mode=train", "mode.steps=4", "mode.repeat_batch=true")
    job = (*TRAIN, "mode.repeat_batch=true", f"mode.resume={first.folder}")
    assert "in step 9" in only_failure(*job, "device.fault=late_input", "device.tensor=input")[1]


@pytest.mark.parametrize(("error", "passed"), [(1e-7, True), (1e-3, False)])
def test_a_running_mean_that_is_next_to_zero_has_the_precision_of_its_terms(monkeypatch, error, passed):
    def call(executable, *arguments, right=LapsingExecutable.call):
        outputs = right(executable, *arguments)
        executable.step.weights()["2.running_mean"].add_(error)
        return outputs

    monkeypatch.setattr(LapsingExecutable, "call", call)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.BatchNorm2d(8))
    nn.init.normal_(module[1].bias, std=1e-4)
    keys = {"device": Lapsing, "optimizer": runner.Optimizer("sgd", 0.1), "steps": 1, "layers": False}
    assert runner.check(module, torch.randn(2, 3, 96, 96), **keys).checks["parity"].passed is passed


def test_a_large_model_takes_its_late_step_from_the_checkpoint(monkeypatch):
    small = matches(*TRAIN)
    monkeypatch.setattr("runner.host.memory.LARGE_BYTES", 0)
    large = matches(*TRAIN)
    assert (large.checks["end_of_run"], large.metrics["loss_after"]) == (
        small.checks["end_of_run"],
        small.metrics["loss_after"],
    )
    assert only_failure(*TRAIN, "device.fault=late_input", "device.tensor=input")[0] == "end_of_run"


def test_the_late_step_leaves_the_trained_state_as_it_is(monkeypatch):
    checked = matches(*TRAIN).metrics["loss_after"]
    monkeypatch.setattr("runner.modes.checking.Checker.check_end_of_run", lambda *_: None)
    unchecked = run_job(*TRAIN)
    assert unchecked.metrics["loss_after"] == checked
    assert unchecked.evidence == "ran"


@pytest.fixture
def evaluated():
    colour_folders("photos/train")
    colour_folders("photos/val", seed=1)
    return *JOB, "mode=train", "mode.epochs=2", "data=images", "data.path=photos", "batch_size=4"


@pytest.mark.parametrize("fault", ["evaluation", "stale_evaluation"])
def test_the_program_that_evaluates_is_compared(evaluated, fault):
    name, reason = only_failure(*evaluated, f"device.fault={fault}", "device.tensor=input")
    assert name == "evaluation"
    assert "of the evaluation after step 6" in reason


def test_a_right_evaluation_passes_each_time(evaluated):
    assert matches(*evaluated, "mode.eval_every=2").checks["evaluation"].passed
