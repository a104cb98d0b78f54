"""`runner.compile` and `runner.load`. A file is loaded in a fresh process, which cannot import the model."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.errors import InvalidInput
from tests.plugins.tiny import classifier
from tests.support import ROOT

SGD = runner.Optimizer("sgd", lr=0.01, momentum=0.9)
PREAMBLE = """
import sys, torch, runner
sys.modules["tests"] = None
given = torch.load("given.pt")
sample = given["sample"]
def train(executable, steps=500):
    return [executable(sample)["loss"].item() for _ in range(steps)]
"""


def elsewhere(code, **given):
    """The value that `code` gives to `found`."""
    torch.save({"sample": classifier()[1], **given}, "given.pt")
    script = f"{PREAMBLE}\n{code}\ntorch.save(found, 'found.pt')"
    subprocess.run([sys.executable, "-c", script], check=True, env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"})
    return torch.load("found.pt")


def compiled(optimizer=None, seed=0, **keys):
    return runner.compile(*classifier(seed), device="onnxruntime", optimizer=optimizer, **keys)


def train(executable, steps=500):
    return [executable(**classifier()[1])["loss"].item() for _ in range(steps)]


def is_right(outputs):
    return outputs["logits"].argmax(1) == classifier()[1]["label"]


@pytest.mark.slow
def test_run_save_close_load_run_with_a_changed_run_time_option():
    model, sample = classifier()
    with compiled() as executable:
        outputs = executable(sample)
        executable.save("model.exec")
    torch.testing.assert_close(outputs, model(**sample))
    with pytest.raises(InvalidInput, match="closed"):
        executable(sample)
    code = "loaded = runner.load('model.exec', threads=2)\n"
    code += "found = loaded(sample), loaded._executable._session._session.get_session_options().intra_op_num_threads"
    again, threads = elsewhere(code)
    torch.testing.assert_close(again, outputs, rtol=0, atol=0)
    assert threads == 2


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.slow
def test_separate_files_for_training_and_evaluation(weights):
    for name, optimizer in (("train", SGD), ("evaluate", None)):
        compiled(optimizer).save(f"{name}.exec", weights=weights)
    code = "executable = runner.load('train.exec')\n"
    code += "" if weights else "executable.load_state_dict(given['new_model'])\n"
    code += "found = train(executable), executable.state_dict()"
    new_model, sample = classifier(seed=0 if weights else 1)
    losses, trained = elsewhere(code, new_model=new_model.state_dict())
    assert losses[0] == pytest.approx(new_model(**sample)["loss"].item())
    assert losses[-1] < 0.05 < 1 < losses[0]

    code = "executable = runner.load('evaluate.exec')\nexecutable.load_state_dict(given['trained'])\n"
    assert is_right(elsewhere(code + "found = executable(sample)", trained=trained))
    assert not is_right(classifier()[0](**sample))


@pytest.mark.slow
def test_trained_weights_go_into_an_export_and_into_the_original_files():
    (model, sample), training = classifier(), compiled(SGD)
    training.save("original_train.exec")
    compiled().save("original_evaluate.exec")
    train(training)
    trained = training.state_dict()
    training.close()
    model.load_state_dict(trained)
    runner.compile(model, sample, device="onnxruntime").save("exported.exec")
    code = """
found = {"exported": runner.load("exported.exec")(sample)}
for name in ("original_train", "original_evaluate"):
    executable = runner.load(name + ".exec")
    found["untrained " + name] = executable(sample)
    executable.load_state_dict(given["trained"])
    found[name] = executable(sample)
"""
    for name, outputs in elsewhere(code, trained=trained).items():
        assert bool(is_right(outputs)) == (outputs["loss"] < 0.05) == (not name.startswith("untrained"))


@pytest.mark.slow
def test_a_saved_live_executable_continues_exactly_momentum_included():
    lives = {"sgd": compiled(SGD), "adamw": compiled({"name": "adamw", "lr": 0.01})}
    for name, live in lives.items():
        train(live, 5)
        live.save(f"{name}.exec")
    found = elsewhere("found = {name: train(runner.load(name + '.exec'), 5) for name in ('sgd', 'adamw')}")
    without_momentum = compiled(SGD)
    without_momentum.load_state_dict(lives["sgd"].state_dict())
    assert found == {name: train(live, 5) for name, live in lives.items()}
    assert train(without_momentum, 5)[1:] != pytest.approx(found["sgd"][1:], rel=1e-3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad = False
        self.register_buffer("offsets", torch.arange(4.0), persistent=False)

    def forward(self, x):
        return {"loss": self.second(self.norm(self.first(x + self.offsets))).square().mean()}


def test_a_state_dict_is_the_modules_own_and_a_constant_travels_with_the_program():
    model, x = Tied(), torch.randn(3, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    live = runner.compile(model, {"x": x}, device="onnxruntime", optimizer=SGD)
    live.save("program.exec", weights=False)
    loaded = runner.load("program.exec")
    with pytest.raises(InvalidInput, match="without weights"):
        loaded(x=x)
    loaded.load_state_dict(before)
    assert [loaded(x=x)["loss"] for _ in range(2)] == [live(x=x)["loss"] for _ in range(2)]
    torch.testing.assert_close(model.state_dict(), before)
    model.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(model.state_dict(), live.state_dict())


def test_closing_leaves_no_file_behind(monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "temporary")
    with compiled() as executable:
        executable.save("model.exec")
    runner.load("model.exec").close()
    with pytest.raises(InvalidInput, match="compiled for exporter=fx2onnx, not legacy"):
        runner.load("model.exec", exporter="legacy")
    assert sorted(map(str, Path().rglob("*"))) == ["model.exec", "temporary"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: runner.compile(*classifier(), device="onnx"), "onnxruntime"),
        (lambda: compiled(thread=1), "Did you mean threads"),
        (lambda: compiled(torch.optim.SGD(classifier()[0].parameters())), "give it as data"),
        (lambda: compiled({"name": "lamb", "lr": 1}), "no optimizer 'lamb'"),
        (lambda: compiled()(x=torch.zeros(2, 10), label=torch.zeros(2).long()), r"float32\[1, 10\].*float32\[2, 10\]"),
        (lambda: compiled().load_state_dict({}), "missing: linear.bias"),
        (lambda: runner.compile(*classifier(), device="cpu").save("x"), "does not support executables"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InvalidInput, match=message):
        mistake()


def test_the_callers_generator_and_settings_are_untouched(monkeypatch):
    def settings():
        return torch.get_num_threads(), torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    def open_as_on_a_gpu(device):
        torch.set_num_threads(3)
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = False, True

    monkeypatch.setattr("runner.devices.eager.Eager.open", open_as_on_a_gpu)
    model, sample = classifier()
    seen = []
    model.register_forward_hook(lambda *_: seen.append(settings()))
    callers, generator = settings(), torch.get_rng_state()
    with runner.compile(model, sample, device="cpu", optimizer=SGD) as step:
        step(sample)
        assert (seen[-1], settings()) == ((3, False, False), callers)
    assert torch.get_rng_state().equal(generator)
