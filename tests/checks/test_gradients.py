"""`gradients`: a backward pass by hand against the slope of its forward pass."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import runner
from tests.plugins.replacements import CrossEntropy, RmsNorm, softplus
from tests.support import failure, matches, passes

NET = ("model=custom", "model.factory=tests.plugins.replacements.net", "model.input_shape=[8]", "mode=train")


class Around(nn.Module):
    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        self.first, self.function, self.gain = (
            nn.Linear(8, 24, dtype=dtype),
            function,
            nn.Parameter(torch.ones(24, dtype=dtype)),
        )

    def forward(self, x):
        return self.function(self.first(x.to(self.gain.dtype)), self.gain) * self.gain


def gradients(function, dtype=torch.float32, **keys):
    torch.manual_seed(0)
    optimizer = runner.Optimizer("sgd", lr=0.01)
    result = runner.check(
        Around(function, dtype), torch.randn(16, 8), device="cpu", optimizer=optimizer, steps=1, **keys
    )
    return result.checks["gradients"]


def by_hand(forward, backward):
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x.clone(), gain)
            return forward(x, gain)

        @staticmethod
        def backward(ctx, incoming):
            return backward(incoming, *ctx.saved_tensors)

    return ByHand.apply


def only_in(dtype):
    def forward(x, gain):
        assert x.dtype == dtype
        return x.tanh()

    return forward


def tanh_slope(x):
    return 1 - x.tanh().square()


def masked(g, x, gain):
    return g * masked.keep, None


def dropping(x, gain):
    masked.keep = torch.rand_like(x) < 0.5
    return x * masked.keep


class WithStatistic(torch.autograd.Function):
    """Its second result is only for show, and its weight gets a gradient only together with its input."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain, x.square().mean(-1)

    @staticmethod
    def backward(ctx, incoming, _):
        x, gain = ctx.saved_tensors
        return incoming * gain, (incoming * x).sum(0) * ctx.needs_input_grad[0]


def turning(sign):
    function = by_hand(lambda z, gain: z * 1j, lambda g, z, gain: (g * sign * 1j, None))
    return lambda x, gain: function(torch.complex(x.float(), x.float().flip(1)), gain.detach()).real


LABELS = torch.tensor([-100, 1, 2, 3] * 4)
RIGHT = {
    "a norm": lambda x, gain: RmsNorm.apply(x, gain, 1e-6, False),
    "a loss": lambda x, gain: CrossEntropy.apply(x, LABELS, False),
    "an operator": lambda x, gain: softplus(x, 1.0),
    "a kink": by_hand(lambda x, gain: (x - 0.3).relu(), lambda g, x, gain: (g * (x > 0.3), None)),
    "a maximum": by_hand(lambda x, gain: x.amax(1, True), lambda g, x, gain: (g * (x == x.amax(1, True)), None)),
    "an unused result": lambda x, gain: WithStatistic.apply(x, gain)[0],
    "complex numbers": turning(-1),
    "dropout": by_hand(dropping, masked),
    "a gradient written in place": by_hand(lambda x, gain: 3 * x, lambda g, x, gain: (g.clone().mul_(3), None)),
    "a forward pass in 16 bits": by_hand(
        lambda x, gain: x.bfloat16().tanh().to(x), lambda g, x, gain: (g * tanh_slope(x), None)
    ),
}
WRONG = {
    "a norm": lambda x, gain: RmsNorm.apply(x, gain, 1e-6, True),
    "a loss": lambda x, gain: CrossEntropy.apply(x, LABELS, True),
    "an operator": lambda x, gain: softplus(x, 1.005),
    "an incoming gradient of ones": by_hand(lambda x, gain: 3 * x, lambda g, x, gain: (torch.full_like(g, 3), None)),
    "a weight taken to be one": by_hand(lambda x, gain: x * gain, lambda g, x, gain: (g, (g * x).sum(0))),
    "a weight without a gradient": by_hand(lambda x, gain: x * gain, lambda g, x, gain: (g * gain, None)),
    "a missing conjugate": turning(1),
    "a gradient that is overwritten too early": by_hand(
        lambda x, gain: x * gain, lambda g, x, gain: (g.mul_(gain), (g * x).sum(0))
    ),
    "a lost tail": by_hand(lambda x, gain: 2 * x, lambda g, x, gain: (nn.functional.pad(2 * g[:, :-1], (0, 1)), None)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_pass_passes(name, dtype):
    assert (check := gradients(RIGHT[name], dtype)).passed, check


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_one_fails(name):
    assert gradients(WRONG[name]).passed is False


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1.005), (torch.bfloat16, 1.1)])
def test_a_kernel_that_takes_only_its_own_type_is_judged_in_that(dtype, scale):
    assert gradients(by_hand(only_in(dtype), lambda g, x, gain: (g * tanh_slope(x), None)), dtype).passed
    assert (
        gradients(by_hand(only_in(dtype), lambda g, x, gain: (g * tanh_slope(x) * scale, None)), dtype).passed is False
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["a norm", "an operator"])
def test_it_looks_into_a_checkpoint(name, reentrant):
    def recomputed(function):
        return lambda x, gain: checkpoint(function, x, gain, use_reentrant=reentrant)

    assert gradients(recomputed(RIGHT[name])).passed
    assert gradients(recomputed(WRONG[name])).passed is False


@pytest.mark.parametrize(
    "surrogate",
    [
        by_hand(lambda x, gain: x.round(), lambda g, x, gain: (g, None)),
        by_hand(lambda x, gain: x.clone(), lambda g, x, gain: (-g, None)),
    ],
    ids=["straight through", "reversal"],
)
def test_a_surrogate_passes_in_each_way_that_the_message_names(surrogate, monkeypatch):
    refused = gradients(surrogate)
    assert not refused.passed
    assert "mode.surrogates=[ByHand]" in refused.reason
    assert "is_surrogate = True" in refused.reason
    assert not gradients(surrogate, surrogates=["ByHand"]).due
    assert gradients(lambda x, gain: WRONG["a norm"](surrogate(x, gain), gain), surrogates=["ByHand"]).passed is False
    monkeypatch.setattr(surrogate.__self__, "is_surrogate", True, raising=False)
    assert not gradients(surrogate).due


def test_a_function_that_is_made_anew_in_each_call_is_no_pass():
    check = gradients(lambda x, gain: by_hand(lambda x, gain: 2 * x, lambda g, x, gain: (g, None))(x, gain))
    assert check.status == "not run"
    assert check.due


@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
def test_a_job_fails_though_its_device_agrees_with_the_reference(device):
    check = failure("gradients", *NET, f"device={device}", "model.args.fused=wrong", "mode.steps=2")
    assert "blocks.0.norm (FusedNorm) backward" in check.reason
    assert "blocks.1.norm (FusedNorm) backward" in check.reason


def test_the_keys_that_leave_it_out():
    keys = (*NET, "model.args.fused=wrong", "mode.steps=2")
    assert "RmsNorm" in matches(*keys, "mode.surrogates=[RmsNorm]").checks["gradients"].reason
    assert passes(*keys, "device=cpu", "mode.gradients=false").checks["gradients"].status == "not run"
    assert passes(*NET, "device=cpu").checks["gradients"].status == "not needed"
