"""`reference.device`. `lazy` is a second place that computes, and fake CUDA tensors follow a GPU's rules."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

import runner
from runner import measuring
from runner.formats import FORMATS
from runner.reference import Reference, rounding
from runner.reference.arithmetic import computing
from runner.reference.rounding import Float64, Rounding
from runner.step import Step
from tests.checks.support import TRAIN, awkward, blamed, planted, simulated
from tests.plugins.faulty import Faulty
from tests.support import custom, matches, passes, run_job

LAZY, CUDA = "reference.device=lazy", torch.device("cuda", 0)
CONVNET = (*custom("convnet"), "batch_size=4")


@pytest.mark.parametrize("mode", [(), (*TRAIN, "optimizer=adamw", "mode.compare_steps=2")], ids=["infer", "train"])
@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
def test_a_correct_device_matches_and_whole_steps_are_measured_there(mode, arithmetic, monkeypatch):
    places, comparable = [], measuring._comparable
    monkeypatch.setattr(measuring, "_comparable", lambda *x: places.append(x[1].device.type) or comparable(*x))
    assert matches(*CONVNET, *mode, *simulated(arithmetic), LAZY).checks["layers"].passed
    places.clear()
    result = matches(*CONVNET, *mode, *simulated(arithmetic), LAZY, "mode.layers=false")
    assert result.provenance["reference_device"] == "lazy"
    assert places.count("cpu") <= 5  # a few outputs and curves lie on the host anyway
    assert places.count("cpu") < places.count("lazy")


@pytest.mark.parametrize(
    ("fault", "check", "phase"),
    [
        (("scale of a gradient", "head", "mm"), "layers", "backward"),
        (("optimizer: epsilon", "head", "add_"), "update", "update"),
    ],
)
def test_a_fault_is_blamed_on_its_layer(fault, check, phase):
    result = run_job(*awkward("model"), *TRAIN, "optimizer=adamw", *planted(*fault), LAZY)
    assert ("head", phase) in blamed(result, check)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        (*custom("every_dropout"), *TRAIN, "batch_size=4"),
        (*awkward("counting"),),
        (*CONVNET, *TRAIN, "mode.global_batch_size=8", "optimizer.max_grad_norm=0.1"),
        ("model=hf", "model.name=llama", "model.shrink=true", "mode=generate", "mode.steps=3", "batch_size=2"),
        ("model=hf", "model.name=llama", "model.shrink=true", "batch_size=2"),
    ],
    ids=["dropout", "buffers", "micro-batches", "generation", "language"],
)
def test_other_features_work_with_it(job):
    assert matches(*job, LAZY).checks["layers"].passed


def test_a_device_is_never_compared_with_itself():
    linear = ("model=linear", "model.input_shape=[4]")
    itself = passes(*linear, "device=torch", "device.type=lazy", LAZY)
    assert itself.evidence == "ran"
    assert "a comparison with itself" in itself.checks["parity"].reason
    assert matches(*linear, "device=cpu", LAZY).checks["layers"].passed
    assert not runner.check(nn.Linear(4, 4), torch.randn(2, 4), device="torch", type="lazy", reference_device="lazy")


@pytest.mark.parametrize(("name", "code"), [("gpu", 2), ("cuda:99", 3), ("meta", 3)])
def test_a_place_that_is_not_there_is_refused(name, code):
    result = run_job("model=linear", f"reference.device={name}")
    assert result.exit_code == code, result.message
    assert "reference.device" in result.message


def test_a_model_that_runs_only_on_the_host_is_refused_and_blames_no_device():
    class OnTheHost(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(4)

    with pytest.raises(runner.errors.InvalidInput, match="fails in eager PyTorch on lazy:0"):
        runner.check(OnTheHost(4, 4), torch.randn(2, 4), device=Faulty, reference_device="lazy")


def test_a_draw_from_the_places_own_generator_is_seen(monkeypatch):
    draws = []

    class Drawing(nn.Module):
        def forward(self, x):
            draws.append(None)
            return {"y": x + 1}

    module = SimpleNamespace(get_rng_state=lambda index: torch.tensor([len(draws)]))
    monkeypatch.setattr(torch, "lazy", module, raising=False)
    step = Step(Drawing(), {"x": torch.ones(2)})
    assert Reference(step, runner.reference.find_place("lazy")).is_random
    assert not Reference(step).is_random


def test_on_a_gpu_it_has_no_tf32_and_no_fused_attention(request):
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cuda.matmul, "allow_tf32", False))
    cuda.matmul.allow_tf32 = True

    def flags():
        kernels = [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cudnn.enabled]
        return {"tf32": [cuda.matmul.allow_tf32, cudnn.allow_tf32], "fused": kernels}

    before, step = flags(), Step(nn.Identity(), {})
    assert before == {"tf32": [True] * 2, "fused": [True] * 4}
    with computing(step, CUDA):
        assert flags()["tf32"] == [False] * 2
    with computing(step, CUDA, Float64()):
        assert flags() == {"tf32": [False] * 2, "fused": [False] * 4}
    assert flags() == before


class Waits(TorchFunctionMode):
    """Counts the calls that wait for a device. A fake tensor has no values, so they get ones."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "__float__", "__int__", "__bool__") and isinstance(args[0], FakeTensor):
            self.count += 1
            ones = 1
            for length in reversed(args[0].shape if func.__name__ == "tolist" else ()):
                ones = [ones] * length
            return {"__float__": 1.0, "__bool__": True}.get(func.__name__, ones)
        return func(*args, **(kwargs or {}))


def test_measuring_waits_for_a_gpu_equally_often_at_any_size(monkeypatch):
    monkeypatch.delattr(FakeTensor, "tolist")  # which asks for each element by itself
    counts = []
    for chunks in (1, 40):
        with FakeTensorMode(), Waits() as waits:
            size = chunks * measuring.ACCELERATOR_CHUNK
            measuring.measure(torch.empty(size), torch.empty(size, device=CUDA))
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1] <= 6


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.router = nn.Conv1d(4, 8, 1), nn.Linear(8, 6)

    def forward(self, x):
        y = self.convolution(x).mT
        y = nn.functional.scaled_dot_product_attention(y[:, None], y[:, None], y[:, None])
        return {"scores": self.router(y).topk(2).values}


@pytest.mark.parametrize("arithmetic", ["exact", "float64", "bf16", "mncore_half"])
def test_no_tensor_of_the_host_gets_into_a_pass_on_a_gpu(arithmetic, monkeypatch):
    monkeypatch.setattr(rounding, "_holds_whole_numbers", lambda x: False)
    monkeypatch.setattr(rounding, "math", SimpleNamespace(isfinite=lambda x: False))
    with FakeTensorMode():
        with torch.device(CUDA):
            step = Step(Routed(), {})
        mode = Rounding(FORMATS[arithmetic], 1) if arithmetic in FORMATS else {"float64": Float64()}.get(arithmetic)
        with computing(step, CUDA, mode):
            outputs = Reference(step, CUDA).call(step, {"x": torch.empty(2, 4, 5)})
    assert outputs["scores"].device == CUDA
