"""`cuda` and `inductor` on a GPU. The jobs are made by hand, since such a machine may lack Hydra and MLflow.

TEST_BACKEND=cpu tries these tests themselves without a GPU.
"""

import os

import pytest
import torch

import runner
from runner.protocol import events
from runner.protocol.job import DeviceSettings, Job, Mode, Plugin
from runner.protocol.optimizer import Optimizer
from runner.protocol.result import Placement, Result
from runner.protocol.shapes import Shapes
from runner.worker.main import run_to_verdict
from tests.plugins import optimizers, replacements
from tests.plugins.tiny import classifier

BACKEND = os.environ.get("TEST_BACKEND", "cuda")
PLACE = "cuda" if BACKEND == "cuda" else "lazy"  # of a reference that is not on the host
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
# The device, its precision and the reference's place. In float32, `cuda` would be compared with itself.
SETUPS = [(name, each, "cpu") for name in DEVICES for each in PRECISIONS]
SETUPS += [("inductor", "fp32", PLACE), ("inductor", "bf16", PLACE), ("cuda", PRECISIONS[1], PLACE)]


@pytest.fixture(params=SETUPS, ids="-".join)
def run(request, tmp_path):
    name, precision, place = request.param

    def run_job(mode, model=None):
        job = Job(
            Plugin(name, DEVICES[name], {"backend": BACKEND}),
            DeviceSettings(precision=precision),
            mode,
            str(tmp_path),
            reference_device=place,
            model=model,
            data=Plugin("synthetic", "runner.datasets.synthetic.Synthetic"),
            optimizer=Optimizer("sgd", lr=0.01, momentum=0.9, weight_decay=1e-4),
            batch_size=4,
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
def test_inference(run, model, request):
    if model == "test_vit" and "lazy" in request.node.name:
        pytest.skip("without gradients, torch's lazy device returns attention on the host")
    assert run(Mode("infer", steps=1), MODELS[model]) >= {"parity", "top5", "layers", "repeatable"}


@pytest.mark.parametrize("model", MODELS)
def test_training(run, model):
    passed = run(Mode("train", steps=6), MODELS[model])
    assert passed >= {"parity", "layers", "arguments", "repeatable", "loss_decreased"}
    assert ("randomness" in passed) == (model == "every_dropout")


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_further_shapes(run, mode):
    assert "shapes" in run(Mode(mode, steps=6, shapes=Shapes(batch=[3, 7], size=96)), MODELS["test_resnet"])


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_each_shape_gets_its_own_cuda_graph(mode):
    keys = {"device": "inductor", "backend": BACKEND, "mode": mode, "optimizer": Optimizer("sgd", lr=0.01)}
    assert runner.check(replacements.net(), torch.randn(6, 8), shapes={"batch": [3, 9]}, **keys)


@pytest.mark.parametrize(("name", "dtype"), LANGUAGE_MODELS)
def test_generation(run, name, dtype):
    pytest.importorskip("transformers")
    keys = {"name": name, "task": "causal_lm", "shrink": True, "args": {"dtype": dtype}}
    passed = run(Mode("generate", steps=4), Plugin("hf", "runner.models.hf.Transformers", keys))
    assert passed >= {"parity", "layers", "repeatable", "no_nan"}


@pytest.mark.parametrize("reference_device", ["cpu", PLACE])
@pytest.mark.parametrize("factory", [optimizers.muon, optimizers.adafactor, optimizers.two_groups])
def test_a_compiled_update(factory, reference_device):
    if factory is optimizers.muon and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    keys = {"device": "inductor", "backend": BACKEND, "compile_update": True, "reference_device": reference_device}
    result = runner.check(optimizers.perceptron(), torch.randn(8, 12), optimizer=factory, schedule="cosine", **keys)
    assert result, result
    assert (result.provenance.update, result.checks["update"].passed) == ("compiled", True)


def slightly_wrong(graph, inputs):
    return lambda *arguments: [1.0005 * x for x in graph(*arguments)]


def test_a_reference_there_sees_a_fault_below_tf32_and_is_never_compared_with_itself():
    model, sample = torch.nn.Linear(256, 256), torch.randn(64, 256)
    keys = {"device": "torch", "type": BACKEND, "reference_device": PLACE}
    assert runner.check(model, sample, compiler=f"{__name__}.slightly_wrong", **keys).checks["parity"].passed is False
    assert runner.check(model, sample, compiler="aot_eager", **keys)
    assert "itself" in runner.check(model, sample, **{**keys, "type": PLACE}).message


@pytest.mark.parametrize("device", ["cpu", BACKEND])
def test_the_api_takes_a_module_on_the_gpu_and_leaves_it_there(device):
    model, sample = classifier()
    expected, allows_tf32 = model(**sample), torch.backends.cudnn.allow_tf32
    model, sample = model.to(BACKEND), {key: x.to(BACKEND) for key, x in sample.items()}
    with runner.compile(model, sample, device=device) as step:
        torch.testing.assert_close(step(sample), expected)
    assert (model.linear.weight.device.type, torch.backends.cudnn.allow_tf32) == (BACKEND, allows_tf32)


def only_on_the_backend(x, weight, wrong):
    assert x.device.type == BACKEND
    return replacements.RmsNorm.apply(x, weight, 1e-6, wrong)


@pytest.mark.parametrize("reference_device", [None, "cpu"])
@pytest.mark.parametrize(("dtype", "wrong"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
def test_a_kernel_runs_where_its_sample_lies(dtype, wrong, reference_device):
    x, weight = (torch.randn(shape, dtype=dtype, device=BACKEND, requires_grad=True) for shape in ((64, 96), 96))
    keys = {
        "reference": lambda x, weight, _: replacements.plain_rms_norm(x, weight),
        "reference_device": reference_device,
    }
    result = runner.check(only_on_the_backend, (x, weight, wrong), **keys)
    assert "the gradient of x" in result.message if wrong else result, result


@pytest.mark.parametrize("wrong", [False, True])
def test_a_transform_runs_only_on_the_device(wrong):
    def patch(model):
        for block in model.blocks:
            block.norm.forward = lambda x, norm=block.norm: only_on_the_backend(x, norm.weight, wrong)

    sample, optimizer = torch.randn(6, 8, device=BACKEND), Optimizer("sgd", lr=0.01)
    result = runner.check(replacements.net(), sample, transform=patch, optimizer=optimizer)
    assert "blocks.0.norm backward" in repr(result) if wrong else result, result


@pytest.mark.skipif(BACKEND == "cuda" and torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tp"])
@pytest.mark.parametrize("run", [("cuda", "bf16", "cpu"), ("inductor", "bf16", "cpu")], ids="-".join, indirect=True)
def test_two_ranks(run, plan):
    assert run(Mode("train", steps=6, replicas=2, parallel=plan), MODELS["test_vit"]) >= {
        "sharding",
        "layers",
        "update",
    }
