"""`cuda` and `inductor` on a GPU. The jobs are made by hand, since such a machine may lack Hydra and MLflow.

TEST_BACKEND=cpu tries these tests themselves without a GPU.
"""

import os

import pytest
import torch

import runner
from runner.protocol import events
from runner.protocol.job import DeviceSettings, Job, Mode, Plugin, WeightsSource
from runner.protocol.optimizer import Optimizer
from runner.protocol.result import Placement, Result
from runner.worker.main import run_to_verdict
from tests.plugins.tiny import classifier

BACKEND = os.environ.get("TEST_BACKEND", "cuda")
PRECISIONS = ["fp32", "tf32", "bf16", "fp16"] if BACKEND == "cuda" else ["bf16", "fp16"]
DEVICES = {"cuda": "runner.devices.eager.Eager", "inductor": "runner.devices.inductor.Inductor"}
MODELS = {
    "every_dropout": Plugin(
        "custom",
        "runner.models.custom.Custom",
        {"factory": "tests.plugins.networks.every_dropout", "input_shape": [3, 8, 8]},
    ),
    **{name: Plugin("timm", "runner.models.timm_zoo.Timm", {"name": name}) for name in ("test_resnet", "test_vit")},
}
# Rotary positions, with weights of two types; a recurrent state; padding on the right.
LANGUAGE_MODELS = [("llama", "float32"), ("llama", "bfloat16"), ("mamba", "float32"), ("bart", "float32")]


@pytest.fixture(params=[(name, each) for name in DEVICES for each in PRECISIONS], ids="-".join)
def run(request, tmp_path):
    name, precision = request.param

    def run_job(mode, model=None):
        job = Job(
            device=Plugin(name, DEVICES[name], {"backend": BACKEND}),
            settings=DeviceSettings(precision=precision),
            stand_in=None,
            allow_fallback=True,
            model=model,
            weights=WeightsSource(),
            fp8=None,
            data=Plugin("synthetic", "runner.datasets.synthetic.Synthetic"),
            data_workers=0,
            mode=mode,
            optimizer=Optimizer("sgd", lr=0.01, momentum=0.9, weight_decay=1e-4),
            batch_size=4,
            seed=0,
            folder=str(tmp_path),
            import_paths=[],
            main_versions={},
        )
        result = Result(Placement(name), "", mode.name)
        run_to_verdict(job, events.Reporter(lambda event: event.apply(result)))
        assert (result.verdict, result.message, result.evidence) == ("passed", None, "matched")
        assert ("accelerator" in result.provenance) == (BACKEND == "cuda")
        return {name for name, check in result.checks.items() if check.passed}

    return run_job


def test_conformance(run):
    assert run(Mode("conformance")) >= {"inference", "sgd", "adamw", "warmup", "resume"}


@pytest.mark.parametrize("model", MODELS)
def test_inference(run, model):
    assert run(Mode("infer", steps=1), MODELS[model]) >= {"parity", "top5", "layers", "repeatable"}


@pytest.mark.parametrize("model", MODELS)
def test_training(run, model):
    passed = run(Mode("train", steps=6), MODELS[model])
    assert passed >= {"parity", "layers", "update", "repeatable", "loss_decreased"}
    assert ("randomness" in passed) == (model == "every_dropout")


@pytest.mark.parametrize(("name", "dtype"), LANGUAGE_MODELS)
def test_generation(run, name, dtype):
    pytest.importorskip("transformers")
    keys = {"name": name, "task": "causal_lm", "shrink": True, "args": {"dtype": dtype}}
    passed = run(Mode("generate", steps=4), Plugin("hf", "runner.models.hf.Transformers", keys))
    assert passed >= {"parity", "layers", "repeatable", "no_nan"}


@pytest.mark.parametrize("device", ["cpu", BACKEND])
def test_the_api_takes_a_module_on_the_gpu_and_leaves_it_there(device):
    model, sample = classifier()
    expected, allows_tf32 = model(**sample), torch.backends.cudnn.allow_tf32
    model, sample = model.to(BACKEND), {key: x.to(BACKEND) for key, x in sample.items()}
    with runner.compile(model, sample, device=device) as step:
        torch.testing.assert_close(step(sample), expected)
    assert (model.linear.weight.device.type, torch.backends.cudnn.allow_tf32) == (BACKEND, allows_tf32)
