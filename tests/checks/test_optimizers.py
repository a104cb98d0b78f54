"""Custom optimizers, schedules, and the update on the host."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.devices.host_update import HostUpdated
from runner.devices.pytorch import Torch
from runner.errors import InvalidInput
from runner.protocol.optimizer import Optimizer
from runner.reference.rounding import Widened
from runner.storage.checkpoint import read_checkpoint
from tests.plugins import optimizers, replacements
from tests.plugins.faulty import Faulty
from tests.plugins.simulated import Simulated
from tests.plugins.tiny import Classifier, classifier
from tests.support import failure, matches, passes, plan, run_job

MODEL = ("model=custom", "model.factory=tests.plugins.optimizers.perceptron", "model.input_shape=[3,2,2]")
TRAIN = (*MODEL, "mode=train", "mode.steps=4", "mode.layers=false")


def own(name):
    return "optimizer=custom", f"optimizer.factory=tests.plugins.optimizers.{name}"


def check(optimizer, device=Simulated, model=None, **keys):
    torch.manual_seed(0)
    keys = {"steps": 4, "layers": False, **keys}
    return runner.check(
        model or optimizers.perceptron(), torch.randn(8, 12), device=device, optimizer=optimizer, **keys
    )


@pytest.mark.parametrize("name", ["muon", "adafactor", "two_groups"])
def test_onnxruntime_computes_the_gradients_and_the_host_updates(name):
    job = (*TRAIN, *own(name), "optimizer.schedule=cosine", "optimizer.max_grad_norm=0.5", "mode.global_batch_size=16")
    result = matches(*job)
    assert (result.provenance["update"], result.provenance["fallbacks"]) == ("host", ["the update on the host"])
    assert result.checks["update"].passed
    assert result.losses == pytest.approx(passes(*job, "device=cpu").losses, rel=1e-3)


@pytest.mark.slow
def test_an_update_on_the_host_is_a_fallback_and_its_program_is_cached():
    assert not matches(*TRAIN, *own("two_groups")).cache_hit
    result = run_job(*TRAIN, *own("muon"), "device.allow_fallback=false")
    assert (result.cache_hit, result.checks["no_fallback"].passed) == (True, False)


def test_groups_keep_their_own_rates_as_under_torchs_cosine_schedule():
    job = (*TRAIN, *own("two_groups"), "optimizer.args.lr=0.05", "optimizer.schedule=cosine", "device=cpu")
    job += ("model.factory=tests.plugins.tiny.classifier",)
    trained = read_checkpoint(passes(*job).folder).state.weights
    model, batch = classifier()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer := optimizers.two_groups(model, 0.05), 4)
    for _ in range(4):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(dict(trained), dict(model.state_dict()))


def test_the_schedule_falls_after_the_warmup():
    def rates(**keys):
        return [Optimizer("sgd", 1.0, **keys).rates(6).rate(step) for step in range(7)]

    assert rates() == [1] * 7
    assert rates(warmup=0.5, schedule="cosine") == pytest.approx([0, 1 / 3, 2 / 3, 1, 0.75, 0.25, 0], abs=1e-6)
    assert rates(warmup=0.5, schedule="linear") == rates(warmup=0.5)
    assert rates(schedule="linear") == rates(warmup=0.0)


@pytest.mark.parametrize(
    ("name", "device"), [("Odd", "cpu"), ("muon", "cpu"), pytest.param("Odd", "onnxruntime", marks=pytest.mark.slow)]
)
def test_a_run_resumes_exactly(name, device):
    job = (*TRAIN, *own(name), f"device={device}")
    unbroken = passes(*job, "mode.steps=7")
    resumed = passes(*job, "mode.steps=7", f"mode.resume={passes(*job).folder}")
    assert resumed.losses == unbroken.losses
    ones, others = (read_checkpoint(each.folder).state for each in (unbroken, resumed))
    torch.testing.assert_close({**ones.weights, **ones.slots}, {**others.weights, **others.slots}, rtol=0, atol=0)


def test_a_resumed_run_follows_new_arguments_and_refuses_another_optimizer():
    job = (*TRAIN, "device=cpu", "mode.steps=7")
    resume = f"mode.resume={passes(*job, *own('two_groups'), 'mode.steps=4').folder}"
    halted = run_job(*job, *own("two_groups"), "optimizer.args.lr=1e-20", resume)
    assert halted.losses[4] == halted.losses[6]
    assert "is of Adam, and this job's optimizer is Adafactor" in run_job(*job, *own("adafactor"), resume).message
    assert "another model or optimizer" in run_job(*job, "optimizer=adamw", resume).message


@pytest.mark.parametrize("factory", [optimizers.muon, optimizers.two_groups])
def test_a_gradients_scale_is_judged_though_the_optimizer_hides_it(factory):
    result = check(factory, Faulty, fault="gradient", tensor="1.weight", factor=1.002)
    assert "parity: the gradient of 1.weight in step 1" in result.message
    assert result.checks["update"].passed


def test_noisy_gradients_are_no_fault_of_an_optimizer_that_amplifies_them():
    result = check(optimizers.muon, arithmetic="bf16")
    assert result, result
    assert result.checks["parity"].judged == 8  # two outputs and the gradients; a right update adds nothing


def test_a_device_may_orthogonalize_more_exactly_than_eager_pytorch(monkeypatch):
    def widely(member):
        with Widened(torch.float32):
            member.step()

    def compile_widely(device, step, folder, right=Torch.compile):
        executable = right(device, step, folder)
        executable.optimizer.step_member = widely
        return executable

    monkeypatch.setattr(Torch, "compile", compile_widely)
    torch.manual_seed(0)
    keys = {"device": "cpu", "precision": "bf16", "optimizer": optimizers.muon, "steps": 2, "layers": False}
    result = runner.check(nn.Linear(64, 512), torch.randn(48, 64), **keys)  # whose gradient has a low rank
    assert result, result


def test_weights_that_do_not_reach_the_device_are_found(monkeypatch):
    def send(self, weights, number, right=HostUpdated._send):
        is_update = weights is self._parameters
        right(self, {name: x for name, x in weights.items() if not (is_update and name == "4.bias")}, number)

    monkeypatch.setattr(HostUpdated, "_send", send)
    assert "the change of 4.bias" in failure("parity", *TRAIN, *own("two_groups")).reason


class WithIdleParameters(Classifier):
    def __init__(self):
        super().__init__()
        self.unused, self.muted = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(10))

    def forward(self, x, label):
        return super().forward(x + 0 * self.muted, label)


@pytest.mark.parametrize("device", ["onnxruntime", Faulty])
def test_the_host_decays_a_parameter_whose_gradient_is_zero_and_skips_one_without_any(device):
    model, batch = WithIdleParameters(), {"x": torch.randn(4, 10), "label": torch.arange(4)}
    eager = copy.deepcopy(model)
    eager(**batch)["loss"].backward()
    torch.optim.AdamW(eager.parameters()).step()
    with runner.compile(model, batch, device=device, optimizer=torch.optim.AdamW) as step:
        step(batch)
        assert step.update == "host"
        torch.testing.assert_close(step.state_dict(), dict(eager.state_dict()), rtol=1e-6, atol=1e-7)


def test_the_reference_gets_the_groups_of_a_transformed_model():
    def only_fused_norms(model):
        norms = [each.weight for each in model.modules() if isinstance(each, replacements.FusedNorm)]
        return torch.optim.Adam(norms, lr=0.05)

    keys = {"transform": replacements.norms, "optimizer": only_fused_norms, "steps": 4, "compare_steps": 4}
    result = runner.check(replacements.net(), torch.randn(6, 8), layers=False, gradients=False, **keys)
    assert result, result


FOREIGN = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda model: torch.optim.Adam(FOREIGN.parameters()), "parameters of another model"),
        (lambda model: None, "not NoneType"),
        (lambda model: torch.optim.Adam(model[1].requires_grad_(False).parameters()), "changes requires_grad"),
        (torch.optim.Muon, "cannot be made: ValueError: Muon only supports 2D"),
        (torch.optim.LBFGS, "It gets no closure"),
        (optimizers.CountsElsewhere, "state that cannot be restored"),
        ({"name": "sgd", "lr": 0.1, "schedule": "step"}, "no schedule 'step'"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(optimizer, message):
    with pytest.raises(InvalidInput, match=message):
        check(optimizer)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mode.save_executable=true", "an executable cannot hold the step"),
        ("device.compile_update=true", "does not support device.compile_update"),
        ("optimizer.args.rate=1", "unexpected keyword argument 'rate'"),
    ],
)
def test_what_does_not_go_with_it_is_refused_before_compiling(override, message):
    result = run_job(*TRAIN, *own("muon"), override)
    assert (result.verdict, result.evidence) == ("invalid", None)
    assert message in result.message


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_a_key_that_would_be_ignored_is_refused(key):
    with pytest.raises(InvalidInput, match=rf"optimizer\.args\.{key}"):
        plan(*TRAIN, *own("muon"), f"optimizer.{key}=0.1")


def test_a_foreach_path_is_compared_with_the_optimizers_plain_loop():
    result = check(lambda model: optimizers.DecaysTwiceAsAList(model.parameters(), lr=0.1, foreach=True))
    assert result.checks["parity"].passed is False
    assert "the optimizer is at fault, not the device" in result.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_correct_fused_optimizer_passes(dtype):
    """Its attributes differ from the loop's, and in float16 the loop underflows."""
    torch.manual_seed(0)
    model, x = nn.Linear(12, 4).to(dtype), torch.randn(8, 12).to(dtype)
    keys = {"device": "torch", "compiler": "eager", "steps": 4, "layers": False}
    result = runner.check(model, x, optimizer=torch.optim.Adagrad, args={"lr": 0.05, "fused": True}, **keys)
    assert result, result
