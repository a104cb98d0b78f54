"""Calling a function or a module on copies of its arguments, and then its backward pass."""

from __future__ import annotations

import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, ContextManager, Dict, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from runner.checks.judging import Subject
from runner.devices.deterministic import switched_off
from runner.devices.pytorch import places
from runner.devices.pytorch.executable import backward_nodes
from runner.host.copying import copy_module
from runner.host.layouts import copy_together
from runner.host.marks import marked_like
from runner.reference.rounding import WIDENED
from runner.reference.weight_map import weights_of
from runner.step import Tensors, assign
from runner.tasks.outputs import named_outputs

Results = Dict[Subject, Tensor]
Layout = Callable[[Tensor], Tensor]
AFTER_THE_CALL = " after the call"


@dataclass(frozen=True)
class Arguments:
    """Those of the sample."""

    tensors: Tensors  # by their names for people
    differentiated: Collection[str]
    rebuilt: Callable[[Tensors], tuple[Sequence[Any], Mapping[str, Any]]]  # as arguments and keywords, with these


@dataclass(frozen=True)
class Case:
    """One input."""

    title: str  # empty for the sample
    tensors: Tensors
    weights: Tensors = field(default_factory=dict)  # those that are not the module's own
    layout: Layout | None = None  # of every argument and incoming gradient, in place of the sample's
    of_incoming: Layout | None = None  # changes the values of each incoming gradient

    @property
    def when(self) -> str:
        return f" on {self.title}" if self.title else ""

    def as_incoming(self, drawn: Tensor) -> Tensor:
        values = self.of_incoming(drawn) if self.of_incoming else drawn
        return self.layout(values) if self.layout else values


class Incoming:
    """The gradients that enter the backward pass: random, the same on both sides, and exact in every format."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._drawn: Tensors = {}  # the last for each output, since drawing takes longer than many a kernel

    def of(self, key: str, like: Tensor) -> Tensor:
        if key not in self._drawn or self._drawn[key].shape != like.shape:
            generator = torch.Generator().manual_seed(self.seed + zlib.crc32(key.encode()))
            drawn = torch.randn(like.shape, generator=generator)
            drawn = 1.5 + drawn.tanh() / 4 if like.numel() == 1 else drawn  # never near zero or one
            self._drawn[key] = drawn.bfloat16().half()
        exact = self._drawn[key]
        if like.is_complex():
            return torch.complex(exact.float(), exact.float().flatten().roll(1).view_as(exact)).to(like)
        return exact.to(like, copy=True)  # a kernel may overwrite it


Run = Callable[[Case, Collection[str], Incoming], Results]  # as `Caller.results`


class Side(nn.Module):
    """A function or a module, from named tensors to named tensors."""

    def __init__(self, callee: Callable[..., Any], arguments: Arguments) -> None:
        super().__init__()
        self.module = callee if isinstance(callee, nn.Module) else nn.Identity()
        # In closures, since a copy of a method or of a partial would hold copies of the caller's tensors.
        self._function = None if isinstance(callee, nn.Module) else lambda *xs, **named: callee(*xs, **named)
        self.rebuilt = lambda tensors: arguments.rebuilt(tensors)
        self.written: Sequence[str] = ()  # the arguments that count as outputs too
        self.changing_buffers: Sequence[str] = ()
        self.is_random = False

    def forward(self, tensors: Tensors) -> Tensors:
        arguments, keywords = self.rebuilt(tensors)
        with switched_off(self.module) if self.is_random else nullcontext():
            returned = (self._function or self.module)(*arguments, **keywords)
        returned = tree_map(_number_as_tensor, returned)
        # So that a tensor has the same name alone as in the first place of a tuple.
        outputs = named_outputs((returned,) if isinstance(returned, Tensor) else returned)
        outputs = {key: x.values() if x.is_nested else x for key, x in outputs.items()}
        return {**outputs, **{name + AFTER_THE_CALL: tensors[name] for name in self.written}}

    def copy(self, weights: Tensors) -> Side:
        copied: Any = copy_module(self, lambda p: p.detach().clone())
        own = weights_of(copied.module)
        assign(own, {name: x for name, x in weights.items() if name in own})
        return copied


@dataclass(frozen=True)
class Caller:
    """A side in eager PyTorch."""

    side: Side
    differentiated: Collection[str]
    place: torch.device | None = None  # None leaves each tensor where it lies
    dtype: torch.dtype | None = None  # to which its tensors are widened
    autocast: torch.dtype | None = None
    # Of each pass. It is given the tensors that enter that pass in the sample's coarsest type.
    arithmetic: Callable[[list[Tensor]], ContextManager[Any]] = nullcontext
    captured: Tensors = field(default_factory=dict)  # what it reads without being given it, and has a gradient for

    def forward(self, case: Case, mode: ContextManager[Any] | None = None) -> Forward:
        side = self.side.copy(case.weights)
        if self.place:
            places.move(side, self.place)
        if self.dtype:
            side._apply(self._widened)
        leaves: Tensors = {name: p for name, p in side.module.named_parameters() if p.requires_grad}
        arguments = self._copies(case)
        for name in self.differentiated:
            leaves[name] = arguments[name].new_zeros(()).expand(arguments[name].shape).requires_grad_()
            arguments[name] = marked_like(_Given.apply(leaves[name], [arguments[name]]), arguments[name])
        place = self.place or main_place(case.tensors)
        given = {**dict(self.side.module.named_parameters()), **case.tensors}
        copies = {**dict(side.module.named_parameters()), **arguments}
        arithmetic = self.arithmetic([copies[name] for name in _coarsest(given)])
        with arithmetic, torch.enable_grad(), places.autocast(place, self.autocast), mode or nullcontext():
            return Forward(side(arguments), arguments, {**leaves, **self.captured}, dict(side.module.named_buffers()))

    def results(self, case: Case, keys: Collection[str], drawn: Incoming) -> Results:
        """`keys` are the outputs that both sides have."""
        forward = self.forward(case)
        outputs = {key: x for key, x in forward.outputs.items() if key in keys}
        values = {key: x.detach().clone() for key, x in outputs.items()}  # the backward pass may overwrite them
        incoming = {key: case.as_incoming(drawn.of(key, y)) for key, y in outputs.items() if y.requires_grad}
        with self.arithmetic(list(incoming.values())):
            gradients = _gradients([outputs[key] for key in incoming], list(incoming.values()), forward.leaves)
        return as_results(values, {name: forward.buffers[name] for name in self.side.changing_buffers}, gradients)

    def _copies(self, case: Case) -> Tensors:
        tensors = {name: self._widened(x) for name, x in case.tensors.items()}
        if case.layout:
            return {name: case.layout(x.to(self.place or x.device)) for name, x in tensors.items()}
        copies: Tensors = {}
        for device in {x.device for x in tensors.values()}:
            copies.update(
                copy_together({name: x for name, x in tensors.items() if x.device == device}, self.place or device)
            )
        return copies

    def _widened(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if self.dtype and x.dtype in WIDENED else x


@dataclass(frozen=True)
class Forward:
    outputs: Tensors
    arguments: Tensors  # as the call has left them
    leaves: Tensors  # whose gradients count
    buffers: Tensors

    def has_own_backward(self) -> bool:
        kinds = {getattr(node, "_forward_cls", _Given) for y in self.outputs.values() for node in backward_nodes(y)}
        return bool(kinds - {_Given})

    def other_leaves(self) -> dict[int, Tensor]:
        """By id: the tensors that the outputs have gradients for, beside its own."""
        nodes = {node for y in self.outputs.values() for node in backward_nodes(y)}
        found = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        return {key: x for key, x in found.items() if key not in map(id, self.leaves.values())}


class _Given(torch.autograd.Function):
    """A tensor that has a gradient, keeps its strides, and may be overwritten, which a leaf may not."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].clone(), None  # a kernel may reuse its memory


def as_results(outputs: Tensors, buffers: Tensors, gradients: Mapping[str, Tensor]) -> Results:
    results = {output_subject(key): x for key, x in outputs.items()}
    results.update({Subject("pair", f"buffer {name}", phase="forward"): x for name, x in buffers.items()})
    results.update({Subject("pair", f"the gradient of {name}", phase="backward"): x for name, x in gradients.items()})
    return results


def output_subject(key: str) -> Subject:
    if key.endswith(AFTER_THE_CALL):
        return Subject("pair", key, phase="forward")
    name = {"loss": "the loss", "output.0": "the output"}.get(key, f"output {key.replace('output.', '', 1)}")
    return Subject("pair", name, phase="forward")


def main_place(tensors: Tensors) -> torch.device:
    """Small tensors, such as lengths, may stay on the host beside a GPU's."""
    return next((x.device for x in tensors.values() if not x.is_cpu), places.HOST)


def _number_as_tensor(x: Any) -> Any:
    return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None) if isinstance(x, (int, float)) else x


def _coarsest(tensors: Mapping[str, Tensor]) -> list[str]:
    sizes = {name: x.element_size() for name, x in tensors.items() if x.dtype in WIDENED}
    return [name for name, size in sizes.items() if size == min(sizes.values())]


def _gradients(outputs: list[Tensor], incoming: list[Tensor], leaves: Tensors) -> Tensors:
    """It leaves the `grad` of a caller's tensor alone."""
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if any("CheckpointFunction" in node.name() for y in outputs for node in backward_nodes(y)):
        before = [x.grad for x in leaves.values()]  # a reentrant checkpoint refuses `autograd.grad`
        for x in leaves.values():
            x.grad = None
        torch.autograd.backward(outputs, incoming)
        found = [x.grad for x in leaves.values()]
        for x, gradient in zip(leaves.values(), before):
            x.grad = gradient
    elif outputs and leaves:
        found = torch.autograd.grad(outputs, list(leaves.values()), incoming, allow_unused=True)
    return {name: torch.zeros_like(x) if g is None else g.to_dense() for (name, x), g in zip(leaves.items(), found)}
