"""Passwords and tokens under any group of the config reach no file."""

from pathlib import Path

import pytest
import torch

from runner.executables import archive
from runner.storage.secrets import Secrets, is_secret
from tests.locate.test_locate import planted
from tests.support import command, passes, run_job

FACTORY = """
import torch
def make(**keywords):
    print(keywords)
    return torch.nn.Linear(4, 3)
"""
PRIVATE_LAYER = """
import os, torch
API_KEY = "second-secret"
class Layer(torch.nn.Linear):
    pass
def make(token):
    layer = Layer(4, 3)
    layer.tokens = [token, API_KEY, os.environ["HF_TOKEN"]]
    return torch.nn.Sequential(layer, torch.nn.Tanh())
"""
MODEL = ("model=custom", "model.factory=talkative.make", "model.input_shape=[4]", "model.args.pad_token_id=123456")
PRIVATE = (
    "model.args.token=first-secret",
    "model.args.mirrors=['https://me:second-secret@localhost/weights']",
    "model.args.login=${oc.env:HF_TOKEN}",
    "model.args.header=Bearer ${model.args.token}",
    "tags.api_key=it's the fourth-secret",
)


@pytest.fixture
def talkative(monkeypatch):
    Path("talkative.py").write_text(FACTORY)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("HF_TOKEN", "third-secret")


@pytest.mark.parametrize(
    "key",
    [
        "model.args.token",
        "model.args.use_auth_token",
        "model.args.credentials.user",
        "data.args.aws_secret_access_key",
        "optimizer.args.password",
        "tags.api_key",
        "tags.apiKey",
        "tags.slack-token",
        "hydra.job.env_set.HF_TOKEN",
    ],
)
def test_a_secrets_name(key):
    assert is_secret(key)


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer",
        "max_new_tokens",
        "pad_token_id",
        "eos_token",
        "use_cls_token",
        "token_mixer",
        "max_atoms_per_token",
        "checkpoint_key",
        "num_key_value_heads",
        "secret_size",
        "author",
        "compat",
    ],
)
def test_an_innocent_name(name):
    assert not is_secret(f"model.args.{name}")


def test_a_switch_is_no_secret():
    config = {"model": {"args": {"token": True, "use_mix_token": False}}}
    (secrets := Secrets()).learn(config)
    assert secrets.masked(config) == config
    assert secrets.scrub("token=true") == "token=true"


def test_source_code_loses_its_secrets_and_still_runs():
    (secrets := Secrets()).learn({"model": {"args": {"token": "first-secret"}}})
    source = """
API_KEY: str = "second-secret"
def login(token="third-secret", pad_token="<padding>"):
    return dict(token=token, pad_token=pad_token, url="https://me:fourth-secret@host", other='first-secret')
"""
    exec(scrubbed := secrets.scrub_code(source), names := {})
    assert "-secret" not in scrubbed
    assert names["login"]() == {"token": "***", "pad_token": "<padding>", "url": "https://me:***@host", "other": "***"}


@pytest.mark.usefixtures("talkative")
def test_a_manifest_has_the_other_arguments_alone():
    stored = Path(passes(*MODEL, *PRIVATE, "mode=compile").executable)
    assert b"-secret" not in stored.read_bytes()
    assert archive.read_manifest(stored)["model"]["keys"]["args"] == {"pad_token_id": 123456}


@pytest.mark.usefixtures("talkative")
def test_a_reproducer_has_no_secret_in_its_source_or_its_pickle():
    Path("private.py").write_text(PRIVATE_LAYER)
    model = ("model=custom", "model.factory=private.make", "model.input_shape=[4]", "model.args.token=first-secret")
    result = run_job(*model, *planted("'0'", "forward"), "locate=true")
    assert (result.verdict, result.warnings) == ("failed", [])
    repro = result.folder / "repro"
    assert [file for file in repro.rglob("*.*") if b"-secret" in file.read_bytes()] == []
    assert 'API_KEY = "***"' in (repro / "source/private.py").read_text()
    assert torch.load(repro / "module.pt", weights_only=False)["module"].tokens == ["***"] * 3


def test_an_error_outside_the_worker_does_not_print_the_overrides():
    Path("out/result.json").mkdir(parents=True)
    done = command("model.args.token=first-secret", "batch_size=0", "hydra.run.dir=out")
    assert (done.returncode, "-secret" in done.stdout + done.stderr) == (4, False), done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("talkative")
def test_no_file_of_a_sweep_has_a_secret(mlflow):
    done = command("-m", *MODEL, *PRIVATE, "mode.save_executable=true", "hydra.sweep.dir=out")
    assert done.returncode == 0, done.stderr
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert [file for file in files if b"-secret" in file.read_bytes()] == []
    assert {"model.exec", "multirun.yaml", "junit.xml", "report.html", "worker.log"} <= {file.name for file in files}
    [run] = mlflow.search_runs(mlflow.get_experiment_by_name("runner").experiment_id, "tags.api_key = '***'")
    assert "-secret" not in repr(run) + done.stdout + done.stderr
    assert run.data.params["model.args.pad_token_id"] == "123456"
