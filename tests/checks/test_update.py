"""`update` sees faults of the optimizer that are a tiny part of a whole step."""

import dataclasses

import pytest

from runner.protocol.optimizer import Schedule
from tests.checks.support import FORMATS, TRAIN, blamed, planted, simulated
from tests.plugins.simulated import Simulated, SimulatedExecutable
from tests.support import custom, failure, matches, run_job

JOB = (*TRAIN, *custom("convnet"), "optimizer.weight_decay=1e-4")
EVERYTHING = ("optimizer.max_grad_norm=0.5", "optimizer.warmup=0.2", "mode.steps=10")


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("optimizer", "kind", "operator"),
    [
        ("sgd", "momentum", "mul_"),
        ("sgd", "no weight decay", "add"),
        ("adamw", "no weight decay", "mul_"),
        ("adamw", "step counter", "add_"),
        ("adamw", "epsilon", "add_"),
        ("adamw", "last element", "addcdiv_"),
    ],
)
def test_a_fault_is_found_at_its_parameter(optimizer, kind, operator, arithmetic):
    result = run_job(*JOB, f"optimizer={optimizer}", *planted(f"optimizer: {kind}", "head", operator, arithmetic))
    assert (result.exit_code, blamed(result, "update")) == (1, {("head", "update")})


@pytest.mark.parametrize("rows", [7, 14])
def test_a_last_element_that_is_not_updated_is_found_whatever_the_height(rows):
    fault = ("optimizer.weight_decay=0", *planted("optimizer: last element", "head", "add_", "fp32"))
    assert blamed(run_job(*JOB, f"model.num_classes={rows}", *fault), "update") == {("head", "update")}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("device", [*map(simulated, FORMATS), ("device=onnxruntime",)], ids=lambda each: each[-1])
def test_a_correct_optimizer_passes_with_every_setting(optimizer, device):
    assert matches(*JOB, f"optimizer={optimizer}", *EVERYTHING, *device).checks["update"].passed


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_wrong_limit_for_clipping_is_found(optimizer, monkeypatch):
    def clip_later(device, step, folder, right=Simulated.compile):
        limit = step.optimizer.max_grad_norm and step.optimizer.max_grad_norm * 1.01
        spec = dataclasses.replace(step.optimizer, max_grad_norm=limit)
        return right(device, dataclasses.replace(step, optimizer=spec), folder)

    monkeypatch.setattr(Simulated, "compile", clip_later)
    failure("update", *JOB, f"optimizer={optimizer}", *EVERYTHING, *simulated("fp32"))


def test_a_schedule_that_goes_wrong_late_is_found(monkeypatch):
    def without_the_fall(executable, source, steps, *, schedule=None, right=SimulatedExecutable.run, **options):
        schedule = schedule or executable.step.schedule
        late = executable.step_number > schedule.rising
        return right(executable, source, steps, schedule=Schedule(schedule.peak) if late else schedule, **options)

    monkeypatch.setattr(SimulatedExecutable, "run", without_the_fall)
    assert "in step 10" in failure("update", *JOB, *EVERYTHING, *simulated("fp32")).reason


def test_a_wrong_gradient_is_not_blamed_on_the_optimizer():
    faulty = ("device=faulty", "device.fault=gradient", "device.tensor=head.weight")
    checks = run_job(*JOB, *faulty).checks
    assert (checks["layers"].passed, checks["update"].passed) == (False, True)
