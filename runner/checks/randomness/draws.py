"""Each random operator of a model, in a program that applies it to ones and so returns its masks."""

from __future__ import annotations

import dataclasses
import inspect
import math
from dataclasses import dataclass
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.checks.given import Compile
from runner.checks.judging import Comparison, Rules, Subject, compare
from runner.checks.readings import Reading, read_steps, with_plain_sgd
from runner.devices.deterministic import DROPOUT_ARGUMENT
from runner.errors import Phase
from runner.measuring import measure
from runner.origins import OriginTracker
from runner.reference import Reference
from runner.step import Step, Tensors

SHAPE = (2, 4, 256, 64)  # of each operator's draws: enough to know a keep rate to half a percent
STANDARD_ERRORS = 6  # chance goes beyond that once in 500 million times
LOWER_QUARTILES = {"uniform": 0.25, "normal": -0.6744898}

KINDS = {
    **{getattr(functional, name): name for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")},
    torch.dropout: "dropout",
    **dict.fromkeys([functional.scaled_dot_product_attention, functional.multi_head_attention_forward], "attention"),
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_], "bernoulli"),
    **dict.fromkeys([torch.rand, torch.rand_like, Tensor.uniform_], "uniform"),
    **dict.fromkeys([torch.randn, torch.randn_like, Tensor.normal_], "normal"),
}


@dataclass(frozen=True)
class Draw:
    module: str
    kind: str
    rate: float  # at which it keeps an element or, for a continuous draw, falls below its lower quartile

    def hits(self, y: Tensor) -> Tensor:
        return (y < LOWER_QUARTILES[self.kind] if self.kind in LOWER_QUARTILES else y != 0).flatten()

    @property
    def kept_value(self) -> float:
        """What a one becomes if it is kept. Attention spreads it over the keys."""
        return {"bernoulli": 1.0, "attention": 1 / self.rate / SHAPE[-1]}.get(self.kind, 1 / self.rate)


def find_draws(reference: Reference) -> list[Draw]:
    step = reference.copy().one_pass()
    finder = _Finder(OriginTracker(step.model))
    with torch.random.fork_rng(devices=[]), finder.origins.following():
        reference.call(dataclasses.replace(step, optimizer=None), mode=finder)  # without gradients
    return list(dict.fromkeys(finder.draws))


def compare_draws(job_step: Step, draws: list[Draw], compile_step: Compile, rules: Rules) -> list[Comparison]:
    step = job_step.one_pass().shared()
    signs = torch.randint(2, SHAPE, generator=torch.Generator().manual_seed(step.seed)) * 2.0 - 1
    module, root = _Draws(step, draws), f"module.{step.root}".rstrip(".")
    step = dataclasses.replace(with_plain_sgd(step, rules.format), module=module, root=root, sample={"incoming": signs})
    with compile_step(step, "randomness", repr(draws)) as executable:
        steps = read_steps(executable, step, randomness=True)
        first, second = next(steps), next(steps)
    comparisons: list[Comparison] = []
    for number, draw in enumerate(draws):
        before = draws[number - 1].hits(first.outputs[_name(number - 1)]) if number else None
        comparisons += _compare_masks(draw, first.outputs[_name(number)], second.outputs[_name(number)], before, rules)
        comparisons += _compare_values(draw, _name(number), first, signs, rules)
    return comparisons


def _compare_masks(draw: Draw, y: Tensor, next_y: Tensor, before: Tensor | None, rules: Rules) -> Iterator[Comparison]:
    def share(what: str, hits: Tensor, expected: float, slack: float = 0.0) -> Comparison:
        allowed = STANDARD_ERRORS * math.sqrt((expected * (1 - expected) + 1 / len(hits)) / len(hits)) + slack
        return Comparison(_subject(draw, what), measure(hits.float().mean(), torch.tensor(expected)), allowed)

    def agreement(what: str, one: Tensor, other: Tensor) -> Comparison:
        p, q = float(one.float().mean()), float(other.float().mean())
        return share(f"the share of draws that are equal {what}", one == other, p * q + (1 - p) * (1 - q))

    hits, next_hits = draw.hits(y), draw.hits(next_y)
    what = "the share below the lower quartile" if draw.kind in LOWER_QUARTILES else "the keep rate"
    # A device may draw in its own format, whose numbers are too few for an exact rate.
    yield share(what, torch.cat([hits, next_hits]), draw.rate, 2.0 ** -(rules.format.bits + 1))
    yield agreement("in two steps", hits, next_hits)
    yield agreement("in two samples", *hits.chunk(2))
    if before is not None:
        yield agreement("to those of the operator before it", hits, before)


def _compare_values(draw: Draw, name: str, reading: Reading, incoming: Tensor, rules: Rules) -> list[Comparison]:
    y = reading.outputs[name].float()
    actual, expected = {}, {}
    if draw.kind not in LOWER_QUARTILES:
        subject = _subject(draw, "the value of a kept one")
        actual[subject], expected[subject] = y.detach, ((y != 0) * draw.kept_value).detach
    if name in reading.gradients:
        subject = _subject(draw, "the gradient through the forward pass's mask", "backward")
        gradient = (y * incoming).sum_to_size(reading.gradients[name].shape)
        actual[subject], expected[subject] = reading.gradients[name].detach, gradient.detach
    return compare(actual, expected, (), rules)


def _subject(draw: Draw, what: str, phase: Phase = "forward") -> Subject:
    return Subject("layer", f"{what} ({draw.kind})", draw.module, phase)


def _name(number: int) -> str:
    return f"runner_draw_{number}"


class _Draws(nn.Module):
    """Holds the model, frozen, so that its own Dropout modules are the ones that run."""

    def __init__(self, step: Step, draws: list[Draw]) -> None:
        super().__init__()
        self.module, self._root, self._draws = step.module.requires_grad_(False), step.root, draws
        for number, draw in enumerate(draws):
            shape = (*SHAPE[:2], 1, SHAPE[3]) if draw.kind == "attention" else SHAPE
            step.model.register_parameter(_name(number), nn.Parameter(torch.ones(shape)))

    def forward(self, incoming: Tensor) -> Tensors:
        model, outputs = self.module.get_submodule(self._root), {}
        for number, draw in enumerate(self._draws):
            outputs[_name(number)] = _apply_draw(draw, model.get_submodule(draw.module), getattr(model, _name(number)))
        terms = [(y * incoming).sum() for y in outputs.values()]
        return {"loss": sum(terms[1:], terms[0]), **outputs}


def _apply_draw(draw: Draw, owner: nn.Module, ones: Tensor) -> Tensor:
    if draw.kind == "attention":  # with equal scores and one-hot values, the result is the mask itself
        keys = ones.expand(*SHAPE[:2], SHAPE[3], SHAPE[3])
        values = keys * torch.eye(SHAPE[3], device=ones.device)
        queries = ones.detach().expand(SHAPE) * 0
        return functional.scaled_dot_product_attention(queries, keys.detach() * 0, values, dropout_p=1 - draw.rate)
    if draw.kind == "bernoulli":
        return ones * torch.empty_like(ones).bernoulli_(draw.rate)
    if draw.kind in LOWER_QUARTILES:
        return ones * (torch.rand_like(ones) if draw.kind == "uniform" else torch.randn_like(ones))
    # Dropout of whole channels gets channels of one element.
    x = ones.clone().reshape(-1, SHAPE[3], *[1] * {"dropout1d": 1, "dropout2d": 2, "dropout3d": 3}.get(draw.kind, 0))
    is_dropout = type(owner).__name__.lower() == draw.kind and isinstance(owner, nn.modules.dropout._DropoutNd)
    return (owner(x) if is_dropout else getattr(functional, draw.kind)(x, 1 - draw.rate)).reshape(SHAPE)


class _Finder(TorchFunctionMode):
    def __init__(self, origins: OriginTracker) -> None:
        super().__init__()
        self.origins = origins
        self.draws: list[Draw] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in KINDS and 0 < (rate := rate_of(func, args, kwargs)) < 1:
            self.draws.append(Draw(self.origins.module, KINDS[func], rate))
        return func(*args, **kwargs)


def rate_of(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    def argument(position: int, keyword: str, default: Any) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    if KINDS[func] in LOWER_QUARTILES:
        return 0.25
    if KINDS[func] == "bernoulli":
        return float(torch.as_tensor(argument(1, "p", 0.5 if func is Tensor.bernoulli_ else args[0])).double().mean())
    if inspect.isfunction(func) and not inspect.signature(func).bind(*args, **kwargs).arguments.get("training", True):
        return 1.0
    if func in DROPOUT_ARGUMENT:
        return 1 - float(argument(*DROPOUT_ARGUMENT[func], 0.0))
    return 1 - float(argument(1, "p", 0.5)) * bool(argument(2, "train", True))
