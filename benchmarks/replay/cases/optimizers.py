"""Faults of optimizers, and of a compiler in an optimizer's step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.replay.parts import Fit
from benchmarks.replay.programs import Case, Update


def _mlp() -> Fit:
    return Fit(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def fused_sgd_in_bfloat16() -> Update:
    def sgd(model: nn.Module, fused: bool) -> Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)

    sample = (torch.randn(8, 16).bfloat16(),)
    return Update(_mlp().bfloat16(), sample, partial(sgd, fused=True), partial(sgd, fused=False))


class OwnAdam(Optimizer):
    """Adam as people write it, with the bias corrections as Python numbers."""

    def __init__(self, model: nn.Module, in_one_call: bool) -> None:
        super().__init__(model.parameters(), {"lr": 0.01, "in_one_call": in_one_call})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(count=torch.zeros(()), mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                _adam(weight, weight.grad, group["lr"], group["in_one_call"], **state)


def _adam(
    weight: Tensor, gradient: Tensor, rate: float, in_one_call: bool, count: Tensor, mean: Tensor, square: Tensor
) -> None:
    count += 1
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient * gradient, 0.01)
    steps = count.item()
    size = (square / (1 - 0.99**steps)).sqrt() + 1e-8
    factor = -rate / (1 - 0.9**steps)
    if in_one_call:
        weight.addcdiv_(mean, size, value=factor)
    else:
        weight += mean / size * factor


def stale_step_size(in_one_call: bool = True) -> Update:
    adam = partial(OwnAdam, in_one_call=in_one_call)
    return Update(Fit(nn.Linear(16, 4, bias=False)), (torch.randn(8, 16),), adam, adam, compiled=True)


class WideScale(nn.Module):
    """A learned scale that is kept in float64."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale.to(x.dtype)


def decay_for_each_type() -> Update:
    from timm.optim.sgdw import SGDW

    def sgdw(model: nn.Module, foreach: bool) -> Optimizer:
        return SGDW(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01, foreach=foreach)

    model = Fit(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4), WideScale())
    return Update(model, (torch.randn(8, 16),), partial(sgdw, foreach=True), partial(sgdw, foreach=False))


def rate_of_the_first_group(second_rate: float = 0.1) -> Update:
    from torch_optimizer import RAdam

    def groups(model: nn.Module) -> list[dict[str, Any]]:
        matrices = [x for x in model.parameters() if x.ndim == 2]
        vectors = [x for x in model.parameters() if x.ndim == 1]
        return [{"params": matrices, "lr": 0.01}, {"params": vectors, "lr": second_rate}]

    return Update(_mlp(), (torch.randn(8, 16),), lambda x: RAdam(groups(x)), lambda x: torch.optim.RAdam(groups(x)))


CASES = [
    Case(
        "pytorch/pytorch/issues/191763",
        "torch's fused SGD leaves most bfloat16 weights as they were",
        fused_sgd_in_bfloat16,
        library="torch-2.10.0",
    ),
    Case(
        "pytorch/pytorch/issues/185382",
        "After `item`, inductor's `addcdiv_` keeps an earlier step's factor",
        stale_step_size,
        twin=partial(stale_step_size, in_one_call=False),
    ),
    Case(
        "huggingface/pytorch-image-models/pull/2750",
        "timm's SGDW with `foreach` decays all weights once for each of their types",
        decay_for_each_type,
        library="timm-1.0.28",
    ),
    Case(
        "jettify/pytorch-optimizer/issues/96",
        "torch-optimizer's RAdam gives all groups the first group's rate",
        rate_of_the_first_group,
        library="torch_optimizer-0.0.1a9",
        twin=partial(rate_of_the_first_group, second_rate=0.01),
    ),
]
