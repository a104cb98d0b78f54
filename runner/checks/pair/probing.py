"""The first forward passes of a pair, which show what there is to compare."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from runner.checks.judging import Finding
from runner.checks.pair.sides import Arguments, Caller, Case, Forward, Side, main_place, output_subject
from runner.checks.randomness.tally import Tally
from runner.checks.replacement import RUNS, UNCHANGED, may_be_fused
from runner.devices.base import Device
from runner.devices.deterministic import generator_states
from runner.devices.pytorch import Torch, float32, places
from runner.errors import InvalidInput, WrongReplacement, listing, raising
from runner.host.copying import copy_module, with_compiling_in_place
from runner.measuring import same_bits
from runner.protocol.result import Check
from runner.reference.footprint import Footprint
from runner.reference.weight_map import WeightMap, weights_of
from runner.step import Tensors, assign, signature


@dataclass(frozen=True)
class Pair:
    candidate: Callable[..., Any]
    original: Callable[..., Any]
    arguments: Arguments
    device: Device  # which is open
    place: torch.device | None = None  # of the candidate in eager PyTorch. None leaves each tensor where it lies
    reference_place: torch.device | None = None  # likewise
    others: Mapping[str, Arguments] = field(default_factory=dict)  # further samples, by their titles

    @property
    def sample(self) -> Case:
        return Case("", self.arguments.tensors)

    @property
    def is_eager(self) -> bool:
        return isinstance(self.device, Torch) and self.device.is_eager


@dataclass(frozen=True)
class Probed:
    finding: Finding  # of the check `replacement`
    candidate: Caller
    original: Caller
    keys: list[str]  # of the outputs to compare
    returned: list[str]  # those of them that the candidate has


class _Pass(NamedTuple):
    forward: Forward
    footprint: str
    draws: bool  # random numbers
    tally: Tally


def probe(pair: Pair) -> Probed:
    candidate, original = _callers(pair)

    def passes() -> tuple[_Pass, _Pass]:
        with raising(InvalidInput, "the reference fails on the sample"):
            theirs = _take_pass(original, pair.sample)
        with raising(WrongReplacement, "the candidate fails on the sample"):
            return _take_pass(candidate, pair.sample), theirs

    ours, theirs = passes()
    if ours.draws != theirs.draws:
        raise WrongReplacement(f"only the {'candidate' if ours.draws else 'reference'} draws random numbers")
    hidden = _hidden_randomness(ours, theirs)
    written = [name for name, x in pair.sample.tensors.items() if _is_changed(theirs.forward.arguments[name], x)]
    buffers = _changed_buffers(original.side, ours.forward, theirs.forward)
    for side in (candidate.side, original.side):
        side.written, side.changing_buffers, side.is_random = written, buffers, theirs.draws
    earlier, (ours, theirs) = theirs, passes()
    if not theirs.forward.outputs:
        raise InvalidInput("the reference returns no tensor, and changes none of its arguments")

    captured = _captured(pair, earlier.forward, theirs.forward)
    others = ours.forward.other_leaves()
    if captured and others and others.keys().isdisjoint(map(id, captured.values())):
        raise InvalidInput("the two sides read different weights. Pass the two modules, or the weights as arguments")
    returned = ours.forward.outputs
    left_out = [key for key in theirs.forward.outputs if "loss" in returned and may_be_fused(key)]
    left_out = [key for key in left_out if key not in returned]
    keys = [key for key in theirs.forward.outputs if key not in left_out]
    finding = Finding.not_run(hidden) if hidden else _finding(ours, theirs, compiles=not pair.is_eager)
    finding = finding.noting(_other_types(returned, theirs.forward.outputs))
    if left_out:
        finding = finding.noting([f"it returns the loss without {listing(left_out)}"])
    if earlier.draws:
        finding = finding.noting(["both sides ran with their randomness off"])
    sides = _capturing(candidate, captured), _capturing(original, captured)
    return Probed(finding, *sides, keys, [key for key in keys if key in returned])


def _callers(pair: Pair) -> tuple[Caller, Caller]:
    """Of two modules, the original gets the candidate's weights."""
    candidate, original, arithmetic = _own(pair.candidate), _own(pair.original), pair.device.arithmetic
    if isinstance(candidate, nn.Module) and isinstance(original, nn.Module):
        ours = weights_of(candidate := with_compiling_in_place(candidate))
        for name, p in original.named_parameters():
            p.data = p.data.to(ours.get(name, p).dtype)  # for the sample, which is of the candidate's types
        weights = WeightMap(original, candidate, training=candidate.training)
        assign(weights_of(original), weights.original_weights(ours))
        weights.install(original, candidate)
    differentiated = pair.arguments.differentiated
    caller = Caller(
        Side(candidate, pair.arguments),
        differentiated,
        pair.place,
        autocast=places.AUTOCAST.get(arithmetic) if isinstance(pair.device, Torch) else None,
        arithmetic=lambda tensors: float32.declared(pair.device.eager_place.type, tf32=arithmetic == "tf32"),
    )
    return caller, Caller(Side(original, pair.arguments), differentiated, pair.reference_place)


def _own(callee: Callable[..., Any]) -> Callable[..., Any]:
    return copy_module(callee, lambda p: p.detach().clone()) if isinstance(callee, nn.Module) else callee


def _take_pass(caller: Caller, sample: Case) -> _Pass:
    place, footprint = caller.place or main_place(sample.tensors), Footprint()
    before = generator_states(place)
    with Tally() as tally:
        forward = caller.forward(sample, footprint)
    return _Pass(forward, footprint.of(forward.outputs), generator_states(place) != before, tally)


def _hidden_randomness(ours: _Pass, theirs: _Pass) -> str | None:
    """Why a comparison with the randomness off would not do. It raises an error if the draws are wrong."""
    if not ours.draws:
        return None
    if not ours.tally.is_comparable(theirs.tally) or ours.forward.has_own_backward():
        return "it makes its own masks, which cannot be compared. Check it with a dropout of zero"
    if ours.tally.masks and (difference := ours.tally.difference(theirs.tally)):
        raise WrongReplacement(difference)
    return None


def _other_types(ours: Tensors, theirs: Tensors) -> list[str]:
    shared = {key: (ours[key].dtype, x.dtype) for key, x in theirs.items() if key in ours}
    return [
        f"{output_subject(key)} is {one}, and the reference's {other}"
        for key, (one, other) in shared.items()
        if one != other
    ]


def _finding(ours: _Pass, theirs: _Pass, *, compiles: bool) -> Finding:
    if ours.draws or theirs.draws:
        return Finding.not_run("it draws random numbers that cannot be switched off")
    if ours.footprint == theirs.footprint and not compiles:
        return Finding.not_run(UNCHANGED)
    return Finding(Check(True, reason=RUNS))


def _is_changed(after: Tensor, before: Tensor) -> bool:
    return after.layout == torch.strided and not same_bits(after.detach().to(before.device), before)


def _changed_buffers(original: Side, ours: Forward, theirs: Forward) -> list[str]:
    """Those that both sides have."""
    shared = {name: x for name, x in original.module.named_buffers() if name in ours.buffers}
    return [name for name, x in shared.items() if any(_is_changed(side.buffers[name], x) for side in (ours, theirs))]


def _captured(pair: Pair, one: Forward, other: Forward) -> Tensors:
    """The tensors with a gradient that a function reads without being given them, such as a layer's weight.

    `one` and `other` are two passes of the original. What it makes anew in each does not count.
    """
    modules = [each for each in (pair.candidate, pair.original) if isinstance(each, nn.Module)]
    weights: Tensors = {name: p for module in modules for name, p in module.named_parameters() if p.requires_grad}
    if modules == [pair.original]:
        return weights
    names, again = {id(x): name for name, x in weights.items()}, other.other_leaves()
    found = sorted((x for key, x in one.other_leaves().items() if key in again), key=lambda x: x.shape)
    return {names.get(id(x), _described(number, x)): x for number, x in enumerate(found, start=1)}


def _described(number: int, x: Tensor) -> str:
    [kind] = signature({"": x}).values()
    return f"captured tensor {number} ({kind})"


def _capturing(caller: Caller, captured: Tensors) -> Caller:
    """A module is copied, and has its own."""
    own = dict(caller.side.module.named_parameters())
    return dataclasses.replace(caller, captured={name: x for name, x in captured.items() if name not in own})
