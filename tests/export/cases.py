"""Uses of torch's operators, over generated shapes and attributes. Each gives a function and its operands."""

import math

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from runner.quantization.operators import dequantize, fake_quantize

CASES = {}
FX2ONNX_ONLY = set()  # what torch's TorchScript exporter cannot write, or writes with operators that lack a gradient


class Draw:
    def __init__(self, data):
        self.draw = data.draw
        torch.manual_seed(self.int(0, 99))

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def one_of(self, *options):
        return self.draw(st.sampled_from(options))

    def flag(self):
        return self.draw(st.booleans())

    def tensor(self, rank=None, low=2, high=4):
        return torch.randn(self.ints(rank or self.int(1, 4), low, high))

    def broadcastable(self, x):
        return torch.randn([self.one_of(length, 1) for length in x.shape[self.int(0, x.ndim) :]])

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def axes(self, x):
        return sorted(self.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)))


def case(name=None, legacy=True):
    def register(build):
        CASES[name or build.__name__] = build
        if not legacy:
            FX2ONNX_ONLY.add(name or build.__name__)
        return build

    return register


def table(build, legacy=True, **functions):
    for name, function in functions.items():
        case(name, legacy)(lambda d, function=function: build(d, function))


def products_of_integers(row):
    return row.addmm(row, row.T * row, alpha=2, beta=3) + row.addbmm(row[None], (row.T * row)[None], alpha=2.5)


def unary(d, function):
    return function, [d.tensor() * 3]


def binary(d, function):
    x = d.tensor()
    return function, d.draw(st.permutations([x, d.broadcastable(x)]))


def on_matrices(d, function):
    return function, [d.tensor(d.int(2, 4))]


def on_an_axis(d, function):
    x = d.tensor()
    axis = d.axis(x)
    return lambda x: function(x, axis), [x]


def reduction(d, function):
    x = d.tensor()
    axes, keep = d.axes(x), d.flag()
    return lambda x: function(x, dim=axes, keepdim=keep), [x]


def on_images(d, function):
    return function, [torch.randn(d.int(1, 2), 4, *(2 * half for half in d.ints(2, 2, 4)))]


def each(*functions):
    return lambda *operands: [function(*operands) for function in functions]


def assign_slices(x):
    y = x.clone()
    y[..., 1:] = x[..., :-1] * 2
    y[0] += 1
    return y


def without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale + x * x.detach()


table(
    unary,
    relus=each(F.relu, F.relu6, F.hardtanh, lambda x: F.leaky_relu(x, 0.2), lambda x: F.relu(x * 2, inplace=True)),
    exponential_units=each(F.elu, F.selu, lambda x: F.celu(x, 2.0), F.softplus, F.logsigmoid),
    gates=each(torch.sigmoid, torch.tanh, F.silu, F.mish, F.hardsigmoid, F.hardswish),
    gelu=each(F.gelu, lambda x: F.gelu(x, approximate="tanh")),
    signs=each(torch.abs, torch.neg, torch.sign, torch.floor, torch.ceil, torch.round),
    trigonometry=each(torch.sin, torch.cos, torch.atan, torch.erf, lambda x: (x.tanh()).tan()),
    logarithms=lambda x: each(torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)(x * x + 1),
    powers=each(lambda x: (x / 4).exp(), torch.square, lambda x: (x / 4) ** 3, lambda x: 1.5**x, lambda x: 2 - x),
    clamps=each(lambda x: x.clamp(-1, 2), lambda x: x.clamp(min=0.5), lambda x: x.masked_fill(x > 1, -2.0)),
    casts=each(lambda x: (x.double() * 2).float(), lambda x: x.long() + x, lambda x: (x > 0) * x),
    creations=lambda x: x * torch.full_like(x, 2) + torch.zeros_like(x) + x.new_ones(1) + torch.tensor([2.0]),
    whole_reductions=each(torch.sum, torch.mean, torch.max, torch.min, lambda x: x.flatten().argmax()),
    reshapes=each(
        torch.flatten, lambda x: x[None].squeeze(0), lambda x: x.view(-1, 1), lambda x: x.expand(2, *x.shape)
    ),
    repeats=each(lambda x: x.repeat(2, *[3] * x.ndim), lambda x: x.repeat_interleave(2, 0)),
    slices=each(lambda x: x[1:], lambda x: x[..., ::2], lambda x: x[-1], lambda x: x[:-1][:5]),
    slice_assignment=assign_slices,
    without_gradient=without_gradient,
)
table(
    unary,
    legacy=False,
    inverse_trigonometry=lambda x: each(torch.asin, torch.acos, torch.sinh, torch.cosh, torch.expm1)(x.tanh() / 2),
    truncation=each(
        torch.trunc, lambda x: x.fmod(2), lambda x: x % 2, lambda x: x.detach() // 2, lambda x: x.long() // 2
    ),
    filling=each(lambda x: x.clone().fill_(2), lambda x: x.clone().fill_(x.sum()), lambda x: x.new_zeros(2)),
    masked_assignment=lambda x: x.index_put((x > 0,), torch.tensor(2.0)),
    number_tables=lambda x: x.sum() * torch.linspace(0, 1, 3) + torch.eye(3),
)
table(
    binary,
    arithmetic=each(torch.add, torch.sub, torch.mul, lambda a, b: a / (b * b + 1), lambda a, b: a.add(b, alpha=2)),
    tensor_power=lambda a, b: (a * a + 0.5) ** b.tanh(),
    extremes=each(torch.maximum, torch.minimum, lambda a, b: torch.where(a > b, a, 2 * b), lambda a, b: a.clamp(min=b)),
    comparisons=each(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, lambda a, b: (a + b).isnan()),
    logic=lambda a, b: each(
        torch.logical_and, torch.logical_or, torch.logical_xor, lambda p, q: ~(p & q) ^ (p | q.logical_not())
    )(a > 0, b > 0),
)
table(
    reduction,
    sum=torch.sum,
    mean=torch.mean,
    amax=torch.amax,
    amin=torch.amin,
    var=torch.var,
    var_mean=lambda x, **options: torch.var_mean(x, unbiased=False, **options),
    std=torch.std,
    logsumexp=torch.logsumexp,
    l1_norm=lambda x, **options: torch.linalg.vector_norm(x, 1, **options),
    l2_norm=lambda x, **options: torch.linalg.vector_norm(x, 2, **options),
)
table(
    on_an_axis,
    softmax=each(torch.softmax, torch.log_softmax, lambda x, axis: F.normalize(x, dim=axis)),
    cumsum=torch.cumsum,
    max_with_position=lambda x, axis: [*x.max(axis), *x.min(axis), x.argmin(axis), (x > 0).any(axis)],
    top_k=lambda x, axis: [*x.topk(2, axis), *x.sort(axis, descending=True)],
    split_and_join=lambda x, axis: [torch.cat(x.split(1, axis)[::-1], axis), torch.stack(x.unbind(axis))],
    flip_and_roll=each(lambda x, axis: x.flip(axis), lambda x, axis: x.roll(1, axis)),
    index_select=lambda x, axis: x.index_select(axis, torch.tensor([1, 0, 1])),
    index_add=lambda x, axis: [
        x.index_add(axis, torch.tensor([1, 1]), x.narrow(axis, 0, 2), alpha=2),
        x.clone().index_add_(axis, torch.tensor([1, 1]), x.narrow(axis, 0, 2)),
    ],
    tied_extremes=lambda x, axis: [*(x - x.detach()).max(axis), *torch.min(x - x.detach(), dim=axis, keepdim=True)],
)
table(on_an_axis, legacy=False, products=each(torch.prod, torch.cumprod))
table(
    on_matrices,
    transposes=each(lambda x: x.transpose(0, -1), lambda x: x.permute(*range(1, x.ndim), 0), lambda x: x.mT),
    triangles=each(torch.tril, lambda x: x.triu(1)),
    indexing=each(
        lambda x: x[:, torch.tensor([[0, -1], [1, 1]])], lambda x: x[torch.tensor([0, 1]), torch.tensor([1])]
    ),
)
table(on_matrices, legacy=False, diagonal=lambda x: x.diagonal(dim1=-1, dim2=-2))
table(
    on_images,
    pixel_shuffle=each(lambda x: F.pixel_shuffle(x, 2), lambda x: F.pixel_unshuffle(x, 2)),
    global_pools=each(lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: F.adaptive_max_pool2d(x, 2)),
    channels_last_pool=lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),
    channel_shuffle=lambda x: F.channel_shuffle(x, 2),
    negative_indices=each(
        lambda x: x[:, torch.tensor([0, -1]), :, torch.tensor([-1, 2])],
        lambda x: x[..., [-1, 0], [1, -2]],
        lambda x: x[None, 0, [-1, 0], [1, -2]],
    ),
    shape_after_padding=lambda x: F.adaptive_avg_pool2d(F.pad(x, [1] * 4), 2),
    indices_apart=lambda x: x[:, torch.tensor([0, 3, 3]), :, torch.tensor([1, 2, 2])],
)
table(
    on_images,
    legacy=False,
    accumulating_put=lambda x: x.index_put((torch.tensor([0, 0]), torch.tensor([1, 1])), x[0, :2], accumulate=True),
)


@case()
def prelu(d):
    x = d.tensor(d.int(2, 4))
    return F.prelu, [x, torch.randn(d.one_of(1, x.shape[1]))]


@case()
def windows(d):
    x, size, step = d.tensor(d.int(2, 3), low=3, high=6), d.int(1, 3), d.int(1, 3)
    axis = d.axis(x)
    return lambda x: F.pad(x, [1, 1]).unfold(axis, size, step).unfold(0, 1, 2), [x]


@case()
def matmul(d):
    inner, batch = d.int(1, 4), d.ints(2, 1, 3)
    left = [*batch[d.int(0, 2) :], d.int(1, 3), inner] if d.int(0, 3) else [inner]
    right = [*batch[d.int(0, 2) :], inner, d.int(1, 3)] if d.int(0, 3) else [inner]
    return torch.matmul, [torch.randn(left), torch.randn(right)]


@case()
def linear(d):
    x, outputs = d.tensor(d.int(2, 3)), d.int(1, 4)
    return F.linear, [x, torch.randn(outputs, x.shape[-1]), *[torch.randn(outputs)] * d.int(0, 1)]


@case()
def scaled_products(d):
    rows, inner, columns = d.ints(3, 1, 4)
    operands = [torch.randn(columns), torch.randn(rows, inner), torch.randn(inner, columns)]
    return lambda c, a, b: [torch.addmm(c, a, b, beta=0.5, alpha=2), torch.bmm(a[None], b[None])], operands


@case()
def einsum(d):
    equation = d.one_of("bij,bjk->bik", "bij,k->bk", "...ij,kj->...ik", "ij->ji", "bhwc,hkc->bhwk")
    lengths = {letter: d.int(2, 3) for letter in "bijkhwc."}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    return lambda *xs: torch.einsum(equation, *xs), [torch.randn([lengths[c] for c in term]) for term in terms]


@case()
def attention(d):
    queries, keys, causal = d.int(2, 4), d.int(2, 4), d.flag()
    operands = [torch.randn(2, 2, length, 4) for length in (queries, keys, keys)]
    bias = [] if causal else [torch.randn(queries, keys)]
    return lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=causal), operands + bias


@case()
def grouped_attention(d):
    heads, sharing = d.int(1, 2), d.int(2, 3)
    operands = [torch.randn(2, count, 3, 4) for count in (heads * sharing, heads, heads)]
    return lambda *xs: F.scaled_dot_product_attention(*xs, enable_gqa=True), operands


@case()
def gather_and_scatter(d):
    x = d.tensor()
    axis = d.axis(x)
    distinct = torch.rand(x.shape).argsort(axis).narrow(axis, 0, 2)

    def function(x, new, distinct, repeated):
        return [
            x.gather(axis, repeated),
            x.scatter(axis, distinct, new),
            x.scatter(axis, distinct, 2.0),
            x.scatter_add(axis, repeated, new),
        ]

    return function, [x, torch.randn(distinct.shape), distinct, distinct % 2]


@case()
def embedding(d):
    padding = d.one_of(None, 0, -1)
    tokens = torch.randint(3, d.ints(d.int(1, 2), 3, 5))
    return lambda table, tokens: F.embedding(tokens, table, padding), [torch.randn(3, d.int(1, 4)), tokens]


@case()
def classification_losses(d):
    scores = d.tensor(d.int(2, 3), low=3)
    labels = torch.randint(3, scores[:, 0].shape)
    labels[0] = 0
    options = {"reduction": d.one_of("mean", "sum", "none"), "ignore_index": d.one_of(-100, 1)}
    options["weight"] = torch.rand(scores.shape[1]) + 0.5 if d.flag() else None
    losses = each(
        lambda x, y: F.cross_entropy(x, y, **options),
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.2, **options),
        lambda x, y: F.cross_entropy(x, x.sin().softmax(1), **options | {"ignore_index": -100}),
        lambda x, y: F.nll_loss(x, y, **options),
    )
    return losses, [scores, labels]


@case()
def regression_losses(d):
    x = d.tensor()
    losses = each(F.mse_loss, lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()))
    return losses, [x, torch.randn(x.shape)]


@case()
def padding(d):
    mode, x = d.one_of("constant", "reflect", "replicate", "circular"), d.tensor(4, low=3)
    widths = d.ints(4, -1 if mode == "constant" else 0, 2)
    return lambda x: F.pad(x, widths, mode, 1.5 if mode == "constant" else None), [x]


def window(d, rank):
    kernel = d.ints(rank, 1, 3)
    return kernel, d.ints(rank, 1, 3), [d.int(0, size // 2) for size in kernel], d.ints(rank, 1, 2)


def convolution(d, rank):
    kernel, stride, _, dilation = window(d, rank)
    groups, (inputs, outputs) = d.int(1, 3), d.ints(2, 1, 2)
    padding = "same" if max(stride + dilation) == 1 and d.flag() else d.ints(rank, 0, 3)
    x = torch.randn(d.int(1, 3), groups * inputs, *d.ints(rank, 5, 8))
    operands = [x, torch.randn(groups * outputs, inputs, *kernel) / 4, *[torch.randn(groups * outputs)] * d.int(0, 1)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return lambda *xs: getattr(F, f"conv{rank}d")(*xs, **options), operands


@case()
def convolution_by_winograd(d):
    x = torch.randn(d.int(1, 2), d.int(16, 17), *d.ints(2, 16, 19)) / 8
    padding = d.ints(2, 0, 3)
    return lambda *xs: F.conv2d(*xs, padding=padding), [x, torch.randn(d.int(16, 18), x.shape[1], 3, 3) / 8]


def transposed_convolution(d, rank):
    kernel, stride, padding, dilation = window(d, rank)
    groups, (inputs, outputs) = d.int(1, 3), d.ints(2, 1, 2)
    extra = [d.int(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True)]
    x = torch.randn(d.int(1, 2), groups * inputs, *d.ints(rank, 3, 4))
    operands = [x, torch.randn(groups * inputs, outputs, *kernel), *[torch.randn(groups * outputs)] * d.int(0, 1)]
    options = {"stride": stride, "padding": padding, "output_padding": extra, "groups": groups, "dilation": dilation}
    return lambda *xs: getattr(F, f"conv_transpose{rank}d")(*xs, **options), operands


@case()
def convolution_with_more_weights_than_pixels(d):
    x, (size, stride) = torch.randn(d.int(1, 2), 6, *d.ints(2, 1, 4)), d.ints(2, 1, 3)
    padding = d.int(size // 2, 3)
    return lambda *xs: F.conv2d(*xs, stride=stride, padding=padding), [x, torch.randn(4, 6, size, size)]


def volume(d, rank):
    return torch.randn(d.int(1, 2), 2, *d.ints(rank, 5, 8))


def max_pool(d, rank):
    options = (*window(d, rank), d.flag())
    return lambda x: getattr(F, f"max_pool{rank}d")(x, *options), [volume(d, rank)]


def average_pool(d, rank):
    options = (*window(d, rank)[:3], d.flag(), d.flag())
    return lambda x: getattr(F, f"avg_pool{rank}d")(x, *options), [volume(d, rank)]


def adaptive_pools(d, rank):
    size = d.ints(rank, 2, 9)
    pools = (getattr(F, f"adaptive_{kind}_pool{rank}d") for kind in ("avg", "max"))
    return each(*(lambda x, pool=pool: pool(x, size) for pool in pools)), [volume(d, rank)]


def interpolation(d, rank):
    mode = d.one_of("nearest", ["linear", "bilinear", "trilinear"][rank - 1], *["bicubic"] * (rank == 2))
    options = {"size": d.ints(rank, 2, 11)} if d.flag() else {"scale_factor": d.one_of(2.0, 3.0)}
    options["align_corners"] = None if mode == "nearest" else d.flag()
    return lambda x: F.interpolate(x, mode=mode, **options), [volume(d, rank)]


for build in (convolution, transposed_convolution, max_pool, average_pool, adaptive_pools, interpolation):
    table(build, **{f"{build.__name__}_{rank}d": rank for rank in (1, 2, 3)})


@case()
def average_pool_with_a_divisor(d):
    options, divisor = (*window(d, 2)[:3], d.flag()), d.int(2, 5)
    return lambda x: F.avg_pool2d(x, *options, divisor_override=divisor), [volume(d, 2)]


@case()
def interpolation_beyond_onnx(d):
    size = d.ints(2, 2, 9)
    resize = (
        lambda x, mode=mode: F.interpolate(x, size, mode=mode, antialias=mode.startswith("bi"))
        for mode in ("bilinear", "bicubic", "area", "nearest-exact")
    )
    return each(*resize), [volume(d, 2)]


@case()
def unfold_and_fold(d):
    kernel, stride, padding, dilation = window(d, 2)
    x, options = volume(d, 2), (kernel, dilation, padding, stride)
    return lambda x: F.fold(F.unfold(x, *options).tanh(), x.shape[2:], *options), [x]


def layer(module, *operands):
    """With weights that are not the initial ones and zeros, which would hide faults."""
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -0.8, 0.8)
    return module, list(operands)


@case()
def batch_norm(d):
    x = d.tensor(d.int(2, 4), low=4, high=5) * 2 + 1
    kind = nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d
    return layer(
        kind(x.shape[1], momentum=d.one_of(0.1, 0.3), affine=not d.flag(), track_running_stats=not d.flag()), x
    )


@case()
def frozen_batch_norm(d):
    x = d.tensor(4)
    mean, variance = torch.randn(x.shape[1]), torch.rand(x.shape[1]) + 0.5
    return lambda x, *affine: F.batch_norm(x, mean, variance, *affine), [x, *torch.randn(2, x.shape[1])]


@case()
def layer_and_rms_norm(d):
    x = d.tensor(3, low=3, high=5)
    shape, affine = x.shape[d.int(1, 2) :], not d.flag()
    return layer(nn.Sequential(nn.LayerNorm(shape, elementwise_affine=affine), nn.RMSNorm(shape, 1e-3, affine)), x)


@case()
def group_norm(d):
    groups = d.int(1, 3)
    x = torch.randn(2, groups * d.int(1, 2), *d.ints(2, 2, 4))
    return layer(nn.GroupNorm(groups, x.shape[1], affine=not d.flag()), x)


@case()
def instance_norm(d):
    x = torch.randn(2, d.int(1, 4), *d.ints(2, 2, 4))
    return layer(nn.InstanceNorm2d(x.shape[1], affine=not d.flag()), x)


class Recurrent(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def forward(self, x, *initial):
        y, last = self.core(x, initial or None)
        return y, *last


@case()
def lstm(d):
    x, hidden, layers, both = d.tensor(3), d.int(1, 3), d.int(1, 2), not d.flag()
    core = nn.LSTM(x.shape[2], hidden, layers, bias=not d.flag(), batch_first=d.flag(), bidirectional=both)
    initial = torch.randn(2, layers * (1 + both), x.shape[0 if core.batch_first else 1], hidden)
    return layer(Recurrent(core), x, *initial[: d.one_of(2, 0)])


@case(legacy=False)
def gru(d):
    x = d.tensor(3)
    return layer(Recurrent(nn.GRU(x.shape[2], d.int(1, 3))), x)


@case()
def transformer_layer(d):
    heads = d.int(1, 2)
    block = nn.TransformerEncoderLayer(4 * heads, heads, 8, dropout=0, batch_first=True, norm_first=d.flag())
    return block, [torch.randn(2, d.int(2, 4), 4 * heads)]


# What fx2onnx writes in simpler operators.

table(
    unary,
    legacy=False,
    more_logarithms=each(lambda x: (x / 4).exp2(), lambda x: (x * x + 1).log10(), lambda x: x.round(decimals=1)),
    inverse_hyperbolic=each(torch.asinh, lambda x: (x * x + 2).acosh(), lambda x: (x / 40).atanh(), torch.sgn),
    whole_medians=each(torch.median, torch.nanmedian),
    histogram=lambda x: torch.histc(x.detach(), 5, -2, 3) * x.sum(),
    search_sorted=lambda x: [
        torch.searchsorted(torch.arange(-3.0, 3), x.detach().round(), right=r) for r in (False, True)
    ],
    masked_scatter=lambda x: x.masked_scatter(x > 0, x.flatten().flip(0) * 2),
    take_and_put=lambda x: x.put(torch.tensor([0, -1, 0]), x.take(torch.tensor([1, 0, 1])), accumulate=True),
    powers_of_integers=lambda x: x + x.long().clamp(-3, 3) ** (-x).long().clamp(-3, 3).roll(1) + 0 ** x.long(),
    products_of_integers=lambda x: x.sum() + products_of_integers(x.long().view(1, -1)),
    any_of_bytes=lambda x: x * x.abs().byte().any(),
    sign_of_a_number=lambda x: [x.copysign(2), x.copysign(-0.0)],
    single_numbers=lambda x: [*x.sum().max(0), x.sum().cumsum(0), x.sum().index_select(0, torch.tensor([0]))],
    complex_numbers=lambda x: torch.view_as_real(torch.polar(x.abs(), x).conj() * torch.complex(x, -x) * 2j + x) / 9,
)
table(
    binary,
    legacy=False,
    of_two=each(torch.atan2, torch.hypot, torch.fmax, torch.fmin, torch.copysign, lambda x, y: x * y.signbit()),
)
table(
    on_an_axis,
    legacy=False,
    running_extremes=lambda x, axis: [*x.round().cummax(axis), *x.round().cummin(axis), x.logcumsumexp(axis)],
    ranks=lambda x, axis: [*x.kthvalue(2, axis), *x.median(axis), *x.nanmedian(axis, keepdim=True)],
    product_of_an_axis=lambda x, axis: x.prod(axis, keepdim=True),
    fourier=lambda x, axis: [
        torch.view_as_real(torch.fft.ifft(torch.fft.fft(x, dim=axis) * x, dim=axis).resolve_conj()),
        torch.fft.irfft(torch.fft.rfft(x, dim=axis, norm="ortho") * 2j, x.shape[axis], dim=axis),
        torch.view_as_real(torch.fft.ihfft(x, dim=axis).resolve_conj()),
    ],
)
table(
    on_matrices,
    legacy=False,
    distances=lambda x: [torch.cdist(x, x.flip(-1) + 1, 1.5), F.pdist(x.flatten(1))],
    bilinear=lambda x: F.bilinear(x, x.sin(), torch.arange(2.0 * x.shape[-1] ** 2).view(2, x.shape[-1], -1).cos()),
    summed_products=lambda x: torch.addbmm(x.sum(), *[x.reshape(-1, *x.shape[-2:]).mT, x.reshape(-1, *x.shape[-2:])]),
    triangular_systems=lambda x: [
        torch.linalg.solve_triangular(x @ x.mT / 9 + torch.eye(x.shape[-2]), x, upper=upper, unitriangular=upper)
        for upper in (False, True)
    ],
)
table(
    on_images,
    legacy=False,
    replication_padding=lambda x: F.pad(x, [2, 1, 0, 3], "replicate"),
    grid_sampling=lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).sin(), align_corners=False),
)


@case(legacy=False)
def scatter_and_index_reductions(d):
    x, include = d.tensor(2), d.flag()
    rows = torch.randint(len(x), (5,))

    def function(x, new, rows):
        spread = rows[:, None].expand(new.shape)
        kinds = ("sum", "prod", "mean", "amax", "amin")
        scattered = [x.scatter_reduce(0, spread, new, kind, include_self=include) for kind in kinds]
        return [
            *scattered,
            x.index_reduce(0, rows, new, "mean", include_self=include),
            x.index_fill(0, rows, new.sum()),
        ]

    return function, [x, torch.randn(5, x.shape[1]), rows]


@case(legacy=False)
def embedding_bag(d):
    options = {"padding_idx": d.one_of(None, 2), "include_last_offset": d.flag()}

    def function(table, weights, tokens, offsets):
        bags = [F.embedding_bag(tokens, table, offsets, mode=mode, **options) for mode in ("sum", "mean", "max")]
        return [*bags, F.embedding_bag(tokens, table, offsets, mode="sum", per_sample_weights=weights, **options)]

    return function, [torch.randn(6, 3), torch.randn(9), torch.randint(6, (9,)), torch.tensor([0, 2, 2, 7, 9])]


@case(legacy=False)
def grouped_products(d):
    ends = torch.tensor([d.one_of(0, 4), 8, 12], dtype=torch.int32)
    return lambda x, weights, ends: F.grouped_mm(x, weights, offs=ends), [
        torch.randn(12, 4),
        torch.randn(3, 4, 8),
        ends,
    ]


@case(legacy=False)
def weight_norms(d):
    forms = (nn.utils.parametrizations.weight_norm, nn.utils.weight_norm)
    return nn.Sequential(*(form(nn.Conv1d(3, 3, 2), dim=d.one_of(0, 2, None)) for form in forms)), [
        torch.randn(2, 3, 5)
    ]


def _steps(d, *shape):
    """Powers of two, so that no code depends on how a runtime divides."""
    return torch.tensor(d.ints(math.prod(shape), -6, -2)).float().exp2().reshape(shape)


@case(legacy=False)
def fake_quantization(d):
    x, (low, high) = d.tensor(d.int(2, 3)), d.one_of((0, 255), (-128, 127), (-8, 7))
    axis, zero = d.int(0, x.ndim - 1), d.int(low, high)
    scales, zeros = _steps(d, x.shape[axis]), torch.tensor(d.ints(x.shape[axis], low, high), dtype=torch.int32)

    def function(x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.125, zero, low, high),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], low, high),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, axis, low, high),
        )

    return function, [x]


@case(legacy=False)
def quantized_operators(d):
    decomposed, x, zero = torch.ops.quantized_decomposed, torch.randn(3, 8), d.int(-5, 5)
    scale, by_block = _steps(d, 3, 1), _steps(d, *d.one_of((3, 2), (3, 1), (1, 1)))
    zeros = torch.randint(-3, 4, by_block.shape, dtype=torch.int8)

    def function(x, codes):
        grid, fixed = (0.125, zero, -128, 127, torch.int8), x.detach()
        return (
            x + fake_quantize(fixed, scale, torch.full((3, 1), zero, dtype=torch.int8), -128, 127),
            x + fake_quantize(fixed, scale, None, -448, 448),
            x + dequantize(codes, by_block, zeros, 4),
            x + decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(fixed, *grid), *grid),
            x + decomposed.dequantize_per_channel(codes, scale.flatten(), None, 0, *grid[2:]),
        )

    return function, [x, torch.randint(-8, 8, (3, 8), dtype=torch.int8)]
