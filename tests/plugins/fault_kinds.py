"""The kinds of fault that the benchmark plants. Each replaces one ATen operator in one module."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.errors import Phase

SCALES = {"fp32": 1.001, "bf16": 1.02, "mncore_half": 1.02}
COARSER_BITS = {"fp32": 10, "bf16": 3, "mncore_half": 4}  # of the mantissa: TF32, FP8, and half of the block's digits

PRODUCTS = ("convolution", "addmm", "mm", "bmm")
PRODUCTS_BACKWARD = ("convolution_backward", "mm", "bmm")
NORMS = ("native_batch_norm", "native_layer_norm")
NORMS_BACKWARD = ("native_batch_norm_backward", "native_layer_norm_backward")
ACTIVATIONS_BACKWARD = ("threshold_backward", "hardtanh_backward", "gelu_backward", "tanh_backward")
BETWEEN_LAYERS = ("add", "add_", "_softmax", "_safe_softmax", "_log_softmax", "mean")
BETWEEN_LAYERS_BACKWARD = ("_softmax_backward_data", "_log_softmax_backward_data", "max_pool2d_with_indices_backward")


@dataclass(frozen=True)
class Call:
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arithmetic: str
    generator: torch.Generator  # seeded alike for each call

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    def run(self, replaced: dict[int, Any] | None = None) -> Any:
        return self.operator(*({**dict(enumerate(self.args)), **(replaced or {})}.values()), **self.kwargs)

    def altered(self, change: Callable[[Tensor], object], result: int = 0) -> Any:
        """`change` works in place on one of the results."""
        results = self.run()
        if (x := results[result] if isinstance(results, tuple) else results) is not None:
            change(x)
        return results

    @property
    def left(self) -> int:
        """The position of a product's first operand."""
        return int(self.name == "addmm")


@dataclass(frozen=True)
class Kind:
    name: str
    phase: Phase
    operators: tuple[str, ...]
    fault: Callable[[Call], Any]
    times: int = 1  # in each model
    optimizer: str | None = None  # None leaves the model's own


def scale(call: Call) -> Any:
    return call.altered(lambda x: x.mul_(SCALES[call.arithmetic]))


def scale_of_weight_gradient(call: Call) -> Any:
    return call.altered(lambda x: x.mul_(SCALES[call.arithmetic]), result=1)


def last_channel_zero(call: Call) -> Any:
    return call.altered(lambda x: x.select(1 if x.ndim == 4 else -1, -1).zero_())


def channels_swapped(call: Call) -> Any:
    def swap(x: Tensor) -> None:
        pair = x.narrow(axis := 1 if x.ndim == 4 else -1, 0, 2)
        pair.copy_(pair.flip(axis))

    return call.altered(swap)


def few_elements_zero(call: Call) -> Any:
    def zero(x: Tensor) -> None:
        x[torch.unravel_index(torch.randint(x.numel(), (8,), generator=call.generator), x.shape)] = 0

    return call.altered(zero)


def short_sum(call: Call) -> Any:
    x = call.args[call.left].clone()
    x.select(1 if call.name == "convolution" else -1, -1).zero_()
    return call.run({call.left: x})


def replicated_border(call: Call) -> Any:
    x, (rows, columns) = call.args[0], call.args[4]
    padded = functional.pad(functional.pad(x, (0, 0, 0, rows), mode="replicate"), (columns, columns, rows, 0))
    return call.run({0: padded, 4: [0, 0]})


def corner_zero(call: Call) -> Any:
    return call.altered(lambda x: x[..., -1, -1].zero_())


def last_sample_dropped(call: Call) -> Any:
    """From the weight's gradient alone. Where rows are tokens, a quarter of them is one sample."""
    incoming = call.args[0].clone()
    incoming[-max(len(incoming) // 4, 1) :] = 0
    right, wrong = call.run(), call.run({0: incoming})
    return right[0], wrong[1], right[2]


def coarser_operands(call: Call) -> Any:
    def rounded(x: Tensor) -> Tensor:
        fraction, exponent = torch.frexp(x)
        digits = COARSER_BITS[call.arithmetic] + 1
        return torch.empty_like(x).copy_(torch.ldexp((fraction * 2**digits).round(), exponent - digits))

    return call.run({position: rounded(call.args[position]) for position in (call.left, call.left + 1)})


def approximation(call: Call) -> Any:
    x = call.args[0]
    if call.name == "gelu":  # the tanh form differs by less than 16 bits can hold
        return functional.gelu(x, approximate="tanh") if call.arithmetic == "fp32" else x * (1.702 * x).sigmoid()
    if call.name == "tanh":
        return x.clamp(-1, 1)
    if call.name in ("relu_", "hardtanh_"):
        return x.copy_(functional.leaky_relu(x, 0.02))
    powers = (x - x.amax(call.args[1], keepdim=True)) / math.log(2)
    exponentials = torch.exp2(powers.floor()) * (1 + powers - powers.floor())  # linear between powers of two
    shares = exponentials / exponentials.sum(call.args[1], keepdim=True)
    return shares.log() if call.name == "_log_softmax" else shares


def bias_dropped(call: Call) -> Any:
    position = {"addmm": 0, "native_batch_norm": 2, "native_layer_norm": 3}[call.name]
    return call.run({position: torch.zeros_like(call.args[position])})


def statistics_momentum(call: Call) -> Any:
    return call.run({6: call.args[6] * 0.9})


def momentum_factor(call: Call) -> Any:
    return call.run({1: call.args[1] * 0.99})


def decay_dropped(call: Call) -> Any:
    is_decay = call.name == "add" or isinstance(call.args[0], torch.nn.Parameter)
    return call.args[0] if is_decay else call.run()


def counter_stuck(call: Call) -> Any:
    return call.args[0].fill_(1) if call.args[0].ndim == 0 else call.run()


def epsilon_too_large(call: Call) -> Any:
    return call.run({1: 1e-6}) if call.args[0].ndim else call.run()


def last_element_not_updated(call: Call) -> Any:
    if not isinstance(weight := call.args[0], torch.nn.Parameter):
        return call.run()
    last = weight.flatten()[-1].clone()
    call.run().view(-1)[-1] = last
    return weight


def keep_rate(call: Call) -> Any:
    rate = call.args[1] if call.args[1:] else 0.5  # the dispatcher leaves a default out
    return call.args[0].bernoulli_(rate - 0.02)


def same_mask(call: Call) -> Any:
    return call.operator(*call.args, generator=call.generator)


def unscaled(call: Call) -> Any:
    return call.args[0]


def mask_redrawn(call: Call) -> Any:
    if not isinstance(mask := call.args[1], Tensor):  # another product in the same module
        return call.run()
    return call.run({1: mask.flatten()[torch.randperm(mask.numel(), generator=call.generator)].view_as(mask)})


DROPOUT = (
    Kind("dropout: keep rate 2 points low", "forward", ("bernoulli_",), keep_rate),
    Kind("dropout: the same mask in each step", "forward", ("bernoulli_",), same_mask),
    Kind("dropout: kept values not scaled", "forward", ("div_",), unscaled),
    Kind("dropout: another mask in the backward pass", "backward", ("mul",), mask_redrawn),
)
KINDS = (
    Kind("scale of an output", "forward", (*PRODUCTS, *NORMS), scale, times=2),
    Kind("scale of a gradient", "backward", (*PRODUCTS_BACKWARD, *NORMS_BACKWARD, *ACTIVATIONS_BACKWARD), scale, 2),
    Kind(
        "scale of a weight's gradient", "backward", (PRODUCTS_BACKWARD[0], *NORMS_BACKWARD), scale_of_weight_gradient, 2
    ),
    Kind("scale of a sum, softmax or pooling", "forward", BETWEEN_LAYERS, scale),
    Kind("scale of their gradients", "backward", BETWEEN_LAYERS_BACKWARD, scale),
    Kind("tail: last channel of an output is zero", "forward", PRODUCTS, last_channel_zero),
    Kind("tail: last channel of a gradient is zero", "backward", PRODUCTS_BACKWARD, last_channel_zero),
    Kind("tail: last term of a sum is left out", "forward", PRODUCTS, short_sum),
    Kind("border: last row padded by replication", "forward", ("convolution",), replicated_border),
    Kind("border: a corner of a gradient is zero", "backward", ("convolution_backward",), corner_zero),
    Kind("two channels swapped", "forward", (*PRODUCTS, *NORMS), channels_swapped),
    Kind("eight elements zero", "backward", PRODUCTS_BACKWARD, few_elements_zero),
    Kind("a sample dropped from a gradient", "backward", (PRODUCTS_BACKWARD[0], *NORMS_BACKWARD), last_sample_dropped),
    Kind("coarser format, forward", "forward", PRODUCTS, coarser_operands),
    Kind("coarser format, backward", "backward", PRODUCTS_BACKWARD, coarser_operands),
    Kind(
        "wrong approximation",
        "forward",
        ("gelu", "tanh", "relu_", "hardtanh_", "_softmax", "_safe_softmax", "_log_softmax"),
        approximation,
        times=2,
    ),
    Kind("bias dropped", "forward", ("addmm", *NORMS), bias_dropped),
    Kind("momentum of BatchNorm's statistics 10% low", "forward", NORMS[:1], statistics_momentum),
    Kind("optimizer: momentum 1% low", "update", ("mul_",), momentum_factor, optimizer="sgd"),
    Kind("optimizer: no weight decay", "update", ("add", "mul_"), decay_dropped),
    Kind("optimizer: step counter stuck", "update", ("add_",), counter_stuck, optimizer="adamw"),
    Kind("optimizer: epsilon 100 times too large", "update", ("add_",), epsilon_too_large, optimizer="adamw"),
    Kind("optimizer: last element not updated", "update", ("add_", "addcdiv_"), last_element_not_updated),
    *DROPOUT,
)
