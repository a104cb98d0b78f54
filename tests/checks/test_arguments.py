"""`arguments`, and samples that are views."""

import dataclasses

import pytest
import torch
from torch import nn

import runner
from runner.checks import arguments
from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable
from runner.errors import InvalidInput
from tests.plugins.simulated import Simulated
from tests.support import failure, matches, passes

SGD = runner.Optimizer("sgd", lr=0.05)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Tracker(nn.Linear):
    """Keeps a running mean in its caller's tensor."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, mean):
        y = super().forward(x).tanh()
        mean.lerp_(y.detach().float(), 0.25)
        return {"y": y, "loss": y.float().square().mean(), "mean": mean, "rows": x[1:]}


def tracker():
    return Tracker(), {"x": torch.randn(4, 4), "mean": torch.randn(4, 4)}


class Shifted(nn.Module):
    def forward(self, head, tail):
        head.add_(10.0)
        return {"product": head * tail}


def shifted():
    series = torch.linspace(1, 2, 12)
    return Shifted(), {"head": series[:9], "tail": series[3:]}


class Refresh(nn.Module):
    def forward(self, table, first):
        fresh = torch.slice_scatter(table, first, 0, 0, 1)
        table.copy_(fresh)
        return {"fresh": fresh}


def refresh():
    return Refresh(), {"table": torch.randn(5, 2), "first": torch.randn(1, 2)}


def custom(factory):
    return "model=custom", f"model.factory={__name__}.{factory.__name__}"


def mlp(*first):
    return nn.Sequential(*first, nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class Tampering(Device):
    """`tamper(call, arguments)` takes the place of the forward pass."""

    features = Simulated.features

    def __init__(self, settings, tamper):
        super().__init__(settings)
        self.tamper, self.arithmetic = tamper, self.choose_precision("fp32", "bf16")

    def compile(self, step, folder):
        executable = EagerExecutable(step, arithmetic=self.arithmetic)
        executable.forward = lambda **batch: self.tamper(step.module, batch)
        return executable


def after(change):
    """`change(outputs, arguments)` returns the outputs to replace, or None."""

    def tamper(module, batch):
        outputs = module(**batch)
        replaced = change(outputs, batch)
        return {**outputs, **replaced} if isinstance(replaced, dict) else outputs

    return tamper


def loses_the_write(module, batch):
    return module(**{**batch, "mean": batch["mean"].clone()})


def writes_too_much(module, batch):
    outputs = loses_the_write(module, batch)
    batch["mean"].copy_(outputs["mean"] * 1.05)
    return {**outputs, "mean": batch["mean"]}


FAULTS = {
    "the device changes argument x, which": after(lambda outputs, batch: batch["x"].data[0, 0].add_(1e-3)),
    "the device leaves argument mean as it is": loses_the_write,
    "argument mean after the step is": writes_too_much,
    "output mean shares memory with argument mean in eager": after(lambda outputs, _: {"mean": outputs["mean"] + 0}),
    "output y is of type float64, and should be float32": after(lambda outputs, _: {"y": outputs["y"].double()}),
    "output y is of type float16": after(lambda outputs, _: {"y": outputs["y"].half()}),
}


@pytest.mark.parametrize(
    "keys", [{}, {"precision": "bf16", "optimizer": SGD, "steps": 2}], ids=["infer", "train in bf16"]
)
@pytest.mark.parametrize("reason", FAULTS)
def test_a_fault_fails_the_job(reason, keys):
    checked = runner.check(*tracker(), device=Tampering, tamper=FAULTS[reason], layers=False, **keys)
    assert checked.checks["arguments"].reason.startswith(reason)
    assert not checked
    assert checked.evidence == "ran"


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("the device changes argument input_0", lambda outputs, batch: batch["input_0"].zero_()),
        ("output output is of type bfloat16", lambda outputs, _: {"output": outputs["output"].bfloat16()}),
    ],
)
def test_a_fault_shows_on_a_model_that_touches_no_argument(reason, change):
    checked = runner.check(mlp(), torch.randn(5, 4), device=Tampering, tamper=after(change), layers=False)
    assert checked.checks["arguments"].reason.startswith(reason)


def test_a_device_that_borrows_the_hosts_batch_must_not_write_to_it():
    class Clipping(EagerExecutable):
        def call(self, batch, rate, randomness):
            batch["input_0"].clamp_(min=0)
            return super().call(batch, rate, randomness)

    class Borrowing(Device):
        def compile(self, step, folder):
            executable = Clipping(step)
            executable.takes_views = False
            return executable

    checked = runner.check(mlp(), torch.randn(5, 4), device=Borrowing, layers=False)
    assert checked.checks["arguments"].reason.startswith("the device changes argument input_0")


def test_a_device_may_run_in_inference_mode():
    class Inferring(EagerExecutable):
        call = torch.inference_mode()(EagerExecutable.call)

    class Frugal(Device):
        def compile(self, step, folder):
            return Inferring(step)

    assert runner.check(*tracker(), device=Frugal, layers=False).checks["arguments"].passed


def test_a_device_cannot_return_an_argument_in_place_of_a_new_tensor():
    returns_table = after(lambda outputs, batch: {"fresh": batch["table"]})
    checked = runner.check(*refresh(), device=Tampering, tamper=returns_table)
    assert checked.checks["parity"].passed
    assert checked.message.startswith("arguments: output fresh shares memory with argument table on the device")


def test_a_copy_in_place_of_a_view_of_an_unchanged_argument_is_noted():
    checked = runner.check(*tracker(), device=Tampering, tamper=after(lambda outputs, _: {"rows": outputs["rows"] + 0}))
    assert checked
    assert checked.checks["arguments"].notes == ["output rows is a copy of argument x, where eager PyTorch has a view"]


def test_types_are_read_from_what_run_yields():
    class Widening(EagerExecutable):
        def run(self, *given, **keys):
            for outcome in super().run(*given, **keys):
                yield dataclasses.replace(outcome, outputs={key: x.double() for key, x in outcome.outputs.items()})

    class Wide(Device):
        def compile(self, step, folder):
            return Widening(step)

    assert "is of type float64" in runner.check(mlp(), torch.randn(5, 4), device=Wide, layers=False).message


@pytest.mark.parametrize(
    "keys",
    [
        "device=torch device.compiler=aot_eager",
        "device=cpu device.precision=bf16 mode=train mode.steps=3",
        "device=simulated device.arithmetic=mncore_half",
        "device=simulated mode=train mode.steps=3 batch_size=2 mode.global_batch_size=4",
    ],
)
def test_a_correct_device_changes_its_arguments_as_eager_pytorch_does(keys):
    check = matches(*custom(tracker), *keys.split()).checks["arguments"]
    assert check.judged == 1
    assert check.notes == []


@pytest.mark.parametrize("device", ["device=onnxruntime", "device=torch device.type=lazy"])
def test_a_device_that_works_on_copies_matches_and_says_what_was_not_compared(device):
    check = matches(*custom(tracker), *device.split()).checks["arguments"]
    assert check.reason == arguments.TYPES_AGREE
    assert check.notes == ["not compared, since one side works on copies: the model changes or returns mean, x"]


@pytest.mark.parametrize(
    ("first", "device"), [(nn.ReLU(inplace=True), "onnxruntime"), (nn.Dropout(0.3, inplace=True), Simulated)]
)
def test_a_first_layer_that_works_in_place_matches(first, device):
    sample = torch.randn(5, 4)
    original = sample.clone()
    assert runner.check(mlp(first), sample, device=device, optimizer=SGD, steps=4).evidence == "matched"
    assert torch.equal(sample, original)


def test_a_model_may_add_to_a_residual_in_place_while_it_trains():
    class Residual(nn.Linear):
        def forward(self, x, stream):
            stream += super().forward(x)
            return stream.tanh()

    sample = torch.randn(5, 4), torch.randn(4, 5).T
    checked = runner.check(Residual(4, 4), sample, device="cpu", precision="bf16", optimizer=SGD, steps=3)
    assert checked.evidence == "matched"
    assert checked.checks["arguments"].reason == arguments.EFFECTS_AGREE


def test_autocast_may_turn_a_view_into_a_copy():
    class Cast(nn.Linear):
        def forward(self, x, scale):
            y = super().forward(x)
            return y * scale.to(y.dtype).mul_(2)

    assert runner.check(Cast(4, 4), (torch.randn(3, 4), torch.randn(3, 4)), device="cpu", precision="bf16")


@pytest.mark.parametrize("device", ["onnxruntime", Simulated])
def test_an_ordinary_model_takes_no_further_step(monkeypatch, device):
    monkeypatch.delattr(arguments, "_take_step")
    assert runner.check(mlp(), torch.randn(5, 4), device=device, optimizer=SGD).checks["arguments"].passed


def test_an_executables_types_are_checked():
    file = passes(*custom(tracker), "mode=compile").executable
    assert matches(*custom(tracker), f"executable={file}").checks["arguments"].passed


def reads_as_contiguous(module, batch):
    return module(**{key: x.as_strided(x.shape, x.contiguous().stride()) for key, x in batch.items()})


def ignores_the_offset(module, batch):
    return module(**{key: x.as_strided(x.shape, x.stride(), 0) for key, x in batch.items()})


@pytest.mark.parametrize("tamper", [reads_as_contiguous, ignores_the_offset])
def test_the_device_gets_the_samples_strides_and_offset(tamper):
    view = torch.randn(6, 9)[1:, 1::2]
    assert runner.check(mlp(), view.contiguous(), device=Tampering, tamper=tamper)
    assert runner.check(mlp(), view, device=Tampering, tamper=tamper).checks["parity"].passed is False


@pytest.mark.parametrize(
    "device", [{"device": "onnxruntime"}, {"device": "torch", "type": "lazy"}, {"device": Simulated}]
)
def test_views_that_nothing_writes_to_match_with_layers(device):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = mlp(), mlp()

        def forward(self, a, b):
            return self.left(a) * self.right(b)

    table = torch.randn(6, 9)
    checked = runner.check(Two(), (table[1:, 1::2], table[2, :4].expand(5, 4)), optimizer=SGD, steps=3, **device)
    assert checked.evidence == "matched"
    assert checked.checks["layers"].passed


def test_overlap_reaches_the_compiled_step():
    module, sample = shifted()
    with runner.compile(module, sample, device="cpu") as compiled:
        product = compiled(sample)["product"]
    assert torch.equal(product, module(**sample)["product"])


def test_overlapping_arguments_match_on_a_correct_device():
    assert matches(*custom(shifted), "device=simulated").checks["layers"].passed


@pytest.mark.parametrize("call", [runner.check, runner.compile])
def test_overlap_that_matters_is_refused_where_the_device_would_lose_it(call):
    with pytest.raises(InvalidInput, match="the arguments head, tail share memory"):
        call(*shifted(), device="onnxruntime")


class AssumesSeparate(Device):
    """A program that was compiled for separate arguments is wrong for others."""

    def compile(self, step, folder):
        executable = EagerExecutable(step)
        if not arguments.layouts.sharing_memory(step.sample):
            executable.forward = lambda head, tail: step.module(head=head, tail=tail.clone())
        return executable


def test_a_program_for_separate_arguments_is_tried_on_those_that_overlap():
    checked = runner.check(*shifted(), device=AssumesSeparate)
    assert checked.message.startswith(f"arguments: output product{arguments.OVERLAPPING}")


@pytest.mark.slow
def test_inductor_fails_if_it_reuses_a_program_for_arguments_that_overlap():
    """pytorch/pytorch#139789."""
    module, sample = shifted()
    compiled = torch.compile(module)
    compiled(**{key: x.clone() for key, x in sample.items()})
    has_fault = not torch.allclose(compiled(**sample)["product"], module(**shifted()[1])["product"])
    checked = runner.check(*shifted(), device="inductor", backend="cpu", layers=False)
    assert checked.checks["parity"].passed
    assert checked.checks["arguments"].passed is not has_fault


@pytest.mark.slow
def test_inductor_fails_if_it_returns_an_argument():
    """pytorch/pytorch#195451."""
    module, sample = refresh()
    has_fault = torch.compile(module)(**sample)["fresh"].data_ptr() == sample["table"].data_ptr()
    job = (*custom(refresh), "device=inductor", "device.backend=cpu", "mode.layers=false")
    if has_fault:
        assert "output fresh shares memory with argument table" in failure("arguments", *job).reason
    else:
        assert matches(*job).checks["arguments"].passed
