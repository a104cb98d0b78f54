"""`runner.check(candidate, sample, reference=original)` without an optimizer."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.checks.pair.original import Original
from runner.devices.pytorch import float32
from runner.errors import InvalidInput
from runner.reference.arithmetic import _without_fused_kernels
from tests.plugins.replacements import CrossEntropy, FusedNorm, RmsNorm, net, plain_rms_norm

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def drawn(*shape, dtype=torch.float32, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad)


def rms_norm(x, weight, eps=1e-6, wrong=False):
    return RmsNorm.apply(x, weight, eps, wrong)


def with_backward(forward, backward):
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *others):
            ctx.saved = x.clone(), *others
            return forward(x, *others)

        @staticmethod
        def backward(ctx, incoming):
            return backward(incoming, *ctx.saved), *[None] * (len(ctx.saved) - 1)

    return ByHand.apply


@pytest.mark.parametrize("dtype", TYPES)
def test_right_kernels_pass(dtype):
    result = runner.check(rms_norm, (drawn(3, 9, 48, dtype=dtype), drawn(48, dtype=dtype)), reference=plain_rms_norm)
    assert result.evidence == "matched", result
    assert {"the output", "the gradient of x", "the gradient of weight"} <= {row["tensor"] for row in result.tensors}
    labels = torch.tensor([-100, 3, 50, 7] * 6)
    sample = {"x": drawn(24, 90, dtype=dtype), "y": labels}
    assert runner.check(
        lambda x, y: CrossEntropy.apply(x, y, False),
        sample,
        reference=lambda x, y: functional.cross_entropy(x.float(), y),
    )


def test_a_wrong_gradient_is_named():
    result = runner.check(functools.partial(rms_norm, wrong=True), (drawn(9, 48), drawn(48)), reference=plain_rms_norm)
    assert not result
    assert repr(result).startswith("<failed: parity: the gradient of x is off by")


@pytest.mark.parametrize("reduce", [torch.sum, lambda x: x.sum(1)])
def test_the_incoming_gradient_is_never_one(reduce):
    kernel = with_backward(reduce, lambda incoming, x: torch.ones_like(x))
    assert "the gradient of x" in runner.check(kernel, drawn(5, 7), reference=lambda x: reduce(x)).message


def one_pass_layer_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + 1e-5).rsqrt()


def layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def softmax(x):
    return x.softmax(-1)


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)).tanh()


def remembering(function):
    return functools.partial(
        lambda kept, x: kept[x.shape] if x.shape in kept else kept.setdefault(x.shape, function(x)), {}
    )


@pytest.mark.parametrize(
    ("kernel", "original", "title"),
    [
        (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), softmax, "large magnitudes of x"),
        (lambda x: functional.layer_norm(x, x.shape[-1:], eps=1e-6), layer_norm, "small magnitudes of x"),
        (one_pass_layer_norm, layer_norm, "a large mean of x"),
        (as_if_contiguous, lambda x: x.tanh(), "non-contiguous tensors"),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_hard_input_shows_what_the_sample_does_not(kernel, original, title, grad):
    sample = drawn(16, 96, grad=grad)
    assert runner.check(kernel, sample, reference=original, hard_inputs=False)
    result = runner.check(kernel, sample, reference=original)
    assert f" on {title}" in result.message, result


def test_a_kernel_that_remembers_its_result_fails():
    assert "on other values" in runner.check(remembering(softmax), drawn(4, 9, grad=False), reference=softmax).message


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("with_head", [False, True])
def test_confident_logits_show_probabilities_in_16_bits(wrong, with_head):
    def backward(incoming, logits, labels):
        probabilities = logits.float().softmax(-1).to(logits.dtype if wrong else torch.float32)
        return ((probabilities - functional.one_hot(labels, 200)) * incoming / len(labels)).to(logits.dtype)

    def plain(logits, labels):
        return functional.cross_entropy(logits.float(), labels)

    def of_hidden(loss):
        return lambda x, head, labels: loss(x @ head.T, labels)

    sides, labels = [with_backward(plain, backward), plain], torch.arange(32) * 6
    sample = [drawn(32, 200, dtype=torch.bfloat16), labels]
    if with_head:
        sides, sample = (
            map(of_hidden, sides),
            [drawn(32, 128, dtype=torch.bfloat16), drawn(200, 128, grad=False).bfloat16() / 11, labels],
        )
    kernel, original = sides
    result = runner.check(kernel, sample, reference=original)
    assert "on confident logits" in result.message if wrong else result, result


def test_weights_of_ones_hide_nothing():
    class Forgetful(FusedNorm):
        def forward(self, x):
            return super().forward(x) / self.weight.detach()

    assert (
        "on other values"
        in runner.check(Forgetful(nn.Parameter(torch.ones(8))), drawn(4, 8), reference=nn.RMSNorm(8, 1e-6)).message
    )


def rotated(x, positions, sign=1, angles_in=torch.float32):
    angles = (positions[:, None] * 100.0 ** -torch.linspace(0, 1, 16)).to(angles_in)
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.float().cos(), sign * angles.float().sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@pytest.mark.parametrize(
    ("kernel", "is_right"),
    [
        (lambda x, positions: rotated(x + 0, positions), True),
        (lambda x, positions: rotated(x, positions, sign=-1), False),
        (lambda x, positions: rotated(x, positions, angles_in=torch.bfloat16), False),
        (lambda x, positions: rotated(x, torch.arange(500, 564)), False),
    ],
)
def test_angles_are_not_taken_to_be_rounded_and_positions_change(kernel, is_right):
    sample = drawn(64, 32, dtype=torch.bfloat16), torch.arange(500, 564)
    assert bool(runner.check(kernel, sample, reference=rotated)) == is_right


class TestBelowTheRoundingOf16Bits:
    def checked(self, kernel):
        return runner.check(kernel, drawn(64, 200, dtype=torch.bfloat16), reference=layer_norm)

    def normed(self, x, correction=0):
        variance, mean = torch.var_mean(x.float(), -1, correction=correction, keepdim=True)
        return ((x - mean) * (variance + 1e-5).rsqrt()).to(x.dtype)

    def test_a_wrong_formula_shows_in_float32(self):
        assert "in float32, and as much in 16 bits" in self.checked(lambda x: self.normed(x, correction=1)).message

    def test_rounding_within_the_kernel_is_no_such_fault(self):
        assert self.checked(lambda x: self.normed(x.bfloat16()).to(x.dtype))

    def test_nor_is_a_fault_of_float32_alone(self):
        assert self.checked(lambda x: self.normed(x, correction=x.dtype == torch.float32))


def test_equal_rows_show_a_running_sum_in_16_bits():
    def kernel(x):
        return functools.reduce(torch.add, x.abs())

    sample = drawn(128, 64, dtype=torch.bfloat16, grad=False)
    assert "on equal rows" in str(runner.check(kernel, sample, reference=lambda x: x.abs().sum(0), tolerance=0.04))


def test_a_probability_of_zero_is_tried():
    result = runner.check(lambda p: p * p.log(), drawn(4, 9, grad=False).softmax(-1), reference=lambda p: p.xlogy(p))
    assert "probabilities of zero" in str(result)


def test_an_input_that_shows_nothing_is_skipped_and_listed():
    result = runner.check(lambda x: (2 * x).exp(), drawn(8, 8), reference=lambda x: x.exp().square())
    assert result
    assert "skipped a large mean of x: the reference is not finite there" in result.skipped
    result = runner.check(lambda x: (x * 3 * 3).sin(), drawn(8, 8).bfloat16(), reference=lambda x: (x * 9).sin())
    assert "skipped large magnitudes of x: the reference is ill-conditioned there" in result.skipped


def test_refusing_strides_is_listed_and_any_other_error_fails():
    def strict(x):
        assert x.is_contiguous()
        return x + x

    def bounded(x):
        assert x.abs().max() < 10
        return x + x

    result = runner.check(strict, drawn(4, 5), reference=lambda x: 2 * x)
    assert result
    assert len(result.skipped) == 2
    assert "raises on large magnitudes" in runner.check(bounded, drawn(4, 5), reference=lambda x: 2 * x).message


def test_probabilities_and_tables_stay_valid():
    def kernel(log_p, table):
        half = table[:, :3]  # it knows that the table repeats, and that the probabilities add up to one
        return log_p.exp() * half.repeat(1, 2) + (log_p.exp().sum() - len(log_p)).detach()

    sample = drawn(4, 6).log_softmax(-1), drawn(4, 3, grad=False).repeat(1, 2)
    assert runner.check(kernel, sample, reference=lambda log_p, table: log_p.exp() * table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_indices_that_sort_an_argument_still_sort_it(dtype):
    def kernel(x, order):
        return x.gather(-1, order)

    x = drawn(4, 6, dtype=dtype, grad=False)
    assert runner.check(kernel, (x, x.argsort()), reference=lambda x, order: x.sort().values)
    kept = runner.check(lambda y, _: kernel(y, x.argsort()), (x, x.argsort()), reference=kernel)
    assert "on other values" in kept.message


@pytest.mark.parametrize("rounded", [torch.round, torch.floor])
def test_bytes_may_be_resized_more_exactly_than_torch_does(rounded):
    def resize(x):
        return functional.interpolate(x, (9, 9), mode="bilinear")

    image = torch.randint(256, (1, 3, 14, 14), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    result = runner.check(lambda x: rounded(resize(x.double())).byte(), image, reference=resize)
    assert bool(result) == (rounded is torch.round)


class TestResultsThatAreLeftOpen:
    def test_a_cast_may_saturate_where_the_reference_wraps(self):
        def codes(x):
            return x.clamp(-128, 127).to(torch.int8)

        result = runner.check(codes, 9 * drawn(4, 6, grad=False), reference=lambda x: x.to(torch.int8))
        assert result
        assert any("large magnitudes" in note and "does not fit" in note for note in result.skipped)

    def test_a_kernel_must_clamp_if_the_reference_does(self):
        def codes(x):
            return x.clamp(-128, 127).to(torch.int8)

        result = runner.check(lambda x: x.to(torch.int8), 9 * drawn(4, 6, grad=False), reference=codes)
        assert "on large magnitudes" in result.message

    @pytest.mark.parametrize("stable", [False, True])
    def test_another_order_of_ties_never_passes_and_is_named(self, stable):
        def last_first(x):
            return x.shape[-1] - 1 - x.flip(-1).argsort(stable=True)

        result = runner.check(last_first, torch.arange(12) % 3, reference=lambda x: x.argsort(stable=stable))
        assert not result
        assert ("equal values" in result.message) != stable

    def test_ties_excuse_nothing_that_does_not_depend_on_them(self):
        def by_expert(function):
            return lambda x, experts: function(x[(order := experts.argsort())])[order.argsort()]

        sample = drawn(12, 6), torch.arange(12) % 3
        overflowing = by_expert(lambda x: x.exp() / x.exp().sum(-1, keepdim=True))
        assert "on large magnitudes" in runner.check(overflowing, sample, reference=by_expert(softmax)).message


class TestArguments:
    def test_numbers_none_lists_and_nests(self):
        def plain(terms, scale, bias, extra):
            return {"sum": scale * sum(terms) + extra["inner"][0], "none": bias}

        def kernel(terms, scale, bias, extra, lost=1.0):
            return {"sum": (terms[0] + terms[1] * lost + terms[1].detach() * (1 - lost)) * scale + extra["inner"][0]}

        sample = [drawn(3, 4), drawn(3, 4)], 0.5, None, {"inner": (drawn(4), "text")}
        assert runner.check(kernel, sample, reference=plain)
        assert (
            "the gradient of terms[1]"
            in runner.check(functools.partial(kernel, lost=0.9), sample, reference=plain).message
        )

    @pytest.mark.parametrize("scale", [1.0, 1.01])
    def test_a_jagged_tensor(self, scale):
        rows = torch.nested.nested_tensor(
            [torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged, requires_grad=True
        )
        result = runner.check(lambda x: x * x.sigmoid() * scale, rows, reference=functional.silu)
        assert bool(result) == (scale == 1), result

    def test_the_candidate_may_overwrite_them_and_the_callers_stay(self):
        kernel = with_backward(lambda x: x.mul_(2).clone(), lambda incoming, x: incoming.mul_(2))
        before = (sample := drawn(4, 5)).detach().clone()
        assert runner.check(kernel, sample, reference=lambda x: 2 * x)
        assert runner.check(lambda x: x.mul_(2), sample, reference=lambda x: 2 * x)
        assert sample.equal(before)
        assert sample.grad is None

    def test_one_that_the_reference_changes_is_compared(self):
        def plain(cache, x):
            cache[1:3] = x

        sample = drawn(5, 4, grad=False), drawn(2, 4, grad=False)
        assert runner.check(lambda cache, x: cache.narrow(0, 1, 2).copy_(x), sample, reference=plain)
        result = runner.check(lambda cache, x: cache.narrow(0, 2, 2).copy_(x), sample, reference=plain)
        assert "cache after the call" in result.message

    def test_the_candidate_need_take_only_the_samples_type(self):
        def kernel(x):
            assert x.dtype == torch.bfloat16
            return x + x

        assert runner.check(kernel, drawn(4, 5, dtype=torch.bfloat16), reference=lambda x: 2 * x)


class TestWeights:
    def test_the_reference_gets_the_candidates_and_neither_module_changes(self):
        original = net()
        before = original.head.weight.clone()
        assert runner.check(net(fused="right"), drawn(6, 8), reference=original)
        assert original.head.weight.equal(before)
        assert (
            "the gradient of" in runner.check(net(fused="wrong"), drawn(6, 8, grad=False), reference=original).message
        )

    def test_one_that_is_missing_fails_by_name(self):
        assert (
            "the original's bias"
            in runner.check(nn.Linear(4, 4, False), drawn(2, 4), reference=nn.Linear(4, 4)).message
        )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("as_module", [False, True])
    def test_those_that_a_function_captures_count(self, as_module, dtype):
        layer, x = nn.Linear(4, 3, dtype=dtype), drawn(5, 4, dtype=dtype)
        original = layer if as_module else lambda x: functional.linear(x, layer.weight, layer.bias)
        assert (result := runner.check(lambda x: x @ layer.weight.T + layer.bias, x, reference=original)), result
        result = runner.check(lambda x: x @ layer.weight.T + layer.bias.detach(), x, reference=original)
        assert ("the gradient of bias" if as_module else "captured tensor") in result.message
        assert layer.bias.grad is None

    def test_a_buffer_that_changes_is_compared(self):
        result = runner.check(nn.BatchNorm1d(4, momentum=0.2), drawn(8, 4), reference=nn.BatchNorm1d(4))
        assert "buffer running_mean" in result.message


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (softmax, "it changes nothing"),
        (lambda x: softmax(x) if x.is_cpu else x, "it changes nothing"),
        (lambda x: torch.zeros_like(x) + 0 * x, "the output is off by 1"),
        (lambda x: x.log_softmax(-1).exp().detach(), "the gradient of x is off by 1"),
        (lambda x: x.log_softmax(-1).exp()[1:], "has the wrong shape"),
        (lambda x: None, "the output is missing"),
        (lambda x: x.absent, "the candidate fails on the sample"),
        (lambda x: functional.dropout(x.log_softmax(-1).exp(), 0.1), "only the candidate draws random numbers"),
    ],
)
def test_a_candidate_that_shows_nothing_fails(kernel, message):
    assert message in runner.check(kernel, drawn(4, 3000), reference=softmax).message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_integers_may_differ_only_where_rounding_changes_them(dtype):
    def codes(x):
        return (x * 30).round().int()

    def experts(x):
        return x.softmax(-1).topk(2).indices

    def with_wrong_tail(x):
        return experts(torch.cat([x[:-8], x[:8]]))

    x = drawn(256, 16, dtype=dtype, grad=False)
    assert (result := runner.check(lambda x: (x.float() * 30).round().int(), x, reference=codes)), result
    assert not runner.check(lambda x: (x * 30).int(), x, reference=codes)
    assert (result := runner.check(lambda x: x.float().softmax(-1).topk(2).indices, x, reference=experts)), result
    assert not runner.check(with_wrong_tail, x, reference=experts)


def test_a_complex_gradient_and_a_python_number_count():
    conjugating = with_backward(lambda z: 2 * z, lambda incoming, z: 2 * incoming.conj())
    assert not runner.check(conjugating, drawn(4, 5, dtype=torch.complex64), reference=lambda z: z + z)
    assert not runner.check(lambda x: (x + x, 3), drawn(4, 5), reference=lambda x: (2 * x, 4))


def test_a_weight_of_ones_is_varied_even_if_it_needs_no_gradient():
    sample = drawn(6, 8, grad=False), torch.ones(8)
    assert "on other values" in runner.check(lambda x, weight: x + 0, sample, reference=torch.mul).message


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: functional.dropout(x + x, 0.1), None),
        (lambda x: functional.dropout(x + x, 0.5), "keep rate"),
        (lambda x: 2 * x * (torch.rand_like(x) > 0.1), "with a dropout of zero"),
        (with_backward(lambda x: functional.dropout(x + x, 0.1), lambda g, x: 2 * g), "with a dropout of zero"),
    ],
)
def test_dropout_passes_only_as_far_as_it_can_be_compared(kernel, message):
    result = runner.check(kernel, drawn(4, 5), reference=lambda x: functional.dropout(2 * x, 0.1))
    assert message in result.message if message else result


def test_a_modules_forward_is_copied_with_it():
    norm = nn.BatchNorm1d(4)
    runner.check(lambda x: x - x.mean(0), drawn(8, 4), reference=norm.forward)
    assert norm.num_batches_tracked == 0


def test_a_fused_loss_may_return_no_logits():
    def plain(x):
        return x.square().mean(), 2 * x

    assert runner.check(lambda x: ((x * x).mean(), None), drawn(4, 5), reference=plain)


@pytest.mark.parametrize("device", ["onnxruntime", "cpu", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_device_runs_the_candidate(device):
    sample = drawn(9, 48), drawn(48)
    assert (result := runner.check(rms_norm, sample, reference=plain_rms_norm, device=device)), result
    wrong = runner.check(functools.partial(rms_norm, wrong=True), sample, reference=plain_rms_norm, device=device)
    assert "the gradient of x" in wrong.message
    assert (result := runner.check(net(fused="right"), drawn(6, 8), reference=net(), device=device)), result


def test_the_precision_sets_the_limits():
    def kernel(x):
        return x.bfloat16().tanh().float()

    assert not runner.check(kernel, drawn(8, 32), reference=torch.tanh)
    assert runner.check(kernel, drawn(8, 32), reference=torch.tanh, precision="bf16")
    assert runner.check(kernel, drawn(8, 32), reference=torch.tanh, tolerance=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "nothing to compare"),
        ({"reference": 3}, "must each be a function or a module"),
        ({"reference": softmax, "transform": softmax}, "either reference or transform"),
        ({"reference": lambda x: x.absent}, "the reference fails on the sample"),
        ({"reference": lambda x: None}, "returns no tensor"),
        ({"reference": softmax, "optimizer": runner.Optimizer("sgd", lr=0.1)}, "expected an nn.Module"),
    ],
)
def test_bad_input_is_refused(keys, message):
    with pytest.raises(InvalidInput, match=message):
        runner.check(torch.tanh, drawn(2, 3), **keys)


def test_it_runs_beside_torchs_own_test_helpers(monkeypatch):
    """Importing those freezes the flags of torch.backends."""
    monkeypatch.setattr(torch.backends, "__allow_nonbracketed_mutation_flag", False)
    assert runner.check(lambda x: x * x.sigmoid(), drawn(8, 64, dtype=torch.bfloat16), reference=functional.silu)
    with _without_fused_kernels(nn.LSTM(8, 8)), float32.declared("cuda"):
        assert not torch.backends.mkldnn.enabled
        assert not torch.backends.cudnn.allow_tf32


def test_an_error_in_a_rerun_is_not_blamed_on_the_candidate(monkeypatch):
    def fails(*arguments):
        raise RuntimeError("ours")

    monkeypatch.setattr(Original, "reruns", lambda *arguments: map(fails, [0]))
    checked = runner.check(lambda x: x.clamp(max=20), drawn(8, 64), reference=torch.clone)
    assert checked.checks["parity"].passed
    assert not checked
    assert checked.message == "RuntimeError: ours"


def test_a_function_of_the_strides_does_not_accuse_a_device_that_copies():
    def windows(x):
        return x.as_strided((3, 4), (2, 1)) * 2

    checked = runner.check(windows, drawn(4, 6), reference=windows, device="onnxruntime")
    assert checked
    assert any(note.endswith("depend on the strides") for note in checked.skipped)


def test_a_mask_that_the_model_brings_keeps_its_scale():
    def masked(x, mask):
        return torch.ops.aten.native_dropout_backward(x, mask, 2.0)

    assert runner.check(masked, (drawn(4, 6), drawn(4, 6) > 0), reference=masked, device="onnxruntime")
