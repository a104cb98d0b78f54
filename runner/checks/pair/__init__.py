"""A function or a module against its original, without a step around them.

`sides` calls each, `original` makes a reference of the one, and `compiled` puts the other on a device. `hard_inputs`
makes further inputs, and `judging` compares the two on each.
"""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Collection, Iterator

import torch
from torch import nn

from runner.checks.judging import Finding, Rules
from runner.checks.pair.compiled import CompiledCandidate
from runner.checks.pair.hard_inputs import hard_cases
from runner.checks.pair.judging import PairJudge
from runner.checks.pair.original import Original
from runner.checks.pair.sides import Arguments, Caller, Case, Forward, Side, as_results, main_place
from runner.checks.replacement import RUNS, UNCHANGED, may_be_fused
from runner.devices.base import Device
from runner.devices.deterministic import generator_states
from runner.devices.pytorch import float32, places
from runner.errors import InvalidInput, WrongReplacement, listing, raising
from runner.formats import FORMATS, HALF_TYPES, Format
from runner.host.copying import copy_module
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
    is_eager: bool  # that device runs the candidate as it is
    place: torch.device | None  # of an eager candidate. None leaves each tensor where it lies
    reference_place: torch.device | None
    tolerance: float | None
    seed: int
    folder: Path
    hard_inputs: bool = True


def check(pair: Pair, note_fallbacks: Callable[[list[str]], None]) -> Iterator[tuple[str, Finding]]:
    sample, differentiated = Case("", pair.arguments.tensors), pair.arguments.differentiated
    ours, theirs = _sides(pair)
    plain = Caller(theirs, differentiated, {}, pair.reference_place)
    autocast = places.AUTOCAST.get(pair.device.arithmetic) if pair.is_eager else None
    eager = Caller(ours, differentiated, {}, pair.place or (None if pair.is_eager else places.HOST), autocast=autocast)
    is_tf32 = pair.device.arithmetic == "tf32"
    eager = dataclasses.replace(eager, arithmetic=lambda: float32.declared(pair.device.eager_place.type, tf32=is_tf32))
    with raising(InvalidInput, "the reference fails on the sample"):
        first, _, is_random = _probe(plain, sample)
        again = plain.forward(sample)
    ours.written = theirs.written = [
        name for name, x in sample.tensors.items() if _is_changed(first.arguments[name], x)
    ]
    with raising(WrongReplacement, "the candidate raises"):
        _, _, draws = _probe(eager, sample)
    if draws != is_random:
        yield (
            "replacement",
            Finding(Check(False, reason=f"only the {'candidate' if draws else 'reference'} draws random numbers")),
        )
        return
    ours.is_random = theirs.is_random = is_random
    found, finding = _compare_footprints(eager, plain, sample, compiles=not pair.is_eager)
    left_out = [
        key for key in first.outputs if key not in found.outputs and "loss" in found.outputs and may_be_fused(key)
    ]
    notes = [f"it returns the loss without {listing(left_out)}"] if left_out else []
    yield "replacement", finding.noting([*notes, *(["both sides ran with their randomness off"] if is_random else [])])
    if not finding.check.passed:
        return

    captured = _captured(pair, first, again)
    plain, eager = (dataclasses.replace(each, captured=_not_own(each, captured)) for each in (plain, eager))
    original = Original(plain, sample)
    keys = [key for key in original.first.outputs if key not in left_out]
    if not keys:
        raise InvalidInput("the reference returns no tensor, and changes none of its arguments")
    rules = Rules(_format_of(pair, ours), pair.tolerance, has_kinks=False)
    with ExitStack() as stack:
        run = eager.results
        if not pair.is_eager:
            if eager.captured:
                raise InvalidInput(
                    f"a device cannot find the gradient of {listing(eager.captured)}; pass it as an argument"
                )
            compiled = CompiledCandidate(ours, pair.arguments, pair.device, stack, pair.folder)
            compiled.compile(
                original.first.outputs, [key for key in keys if key in found.outputs], rules.format, pair.seed
            )
            note_fallbacks(compiled.fallbacks)
            run = compiled.results
        judge = PairJudge(original, run, keys, _unjudged_buffers(theirs, first, found), rules, pair.seed)
        parity = judge.on_sample(sample)
        precision = str(original.dtype).rpartition(".")[2] if original.dtype else "its own types"
        yield (
            "parity",
            parity.noting([] if original.dtype == torch.float64 else [f"the reference runs only in {precision}"]),
        )
        if not pair.hard_inputs:
            yield "hard_inputs", Finding.not_due("hard_inputs=False")
        elif parity.check.passed is False:
            yield "hard_inputs", Finding.not_due("the sample itself fails")
        else:
            shared = {} if captured else {name: p for name, p in ours.module.named_parameters() if p.requires_grad}
            yield "hard_inputs", judge.on_hard_inputs(hard_cases(pair.arguments, shared, rules.format, pair.seed))


def _sides(pair: Pair) -> tuple[Side, Side]:
    """Of two modules, the original gets the candidate's weights."""
    candidate, original = pair.candidate, pair.original
    if isinstance(candidate, nn.Module) and isinstance(original, nn.Module):
        original = copy_module(original, lambda p: p.detach().clone())
        weights = WeightMap(original, candidate, training=candidate.training)
        assign(weights_of(original), weights.original_weights(weights_of(candidate)))
        weights.install(original, candidate)
    return Side(candidate, pair.arguments), Side(original, pair.arguments)


def _probe(caller: Caller, sample: Case) -> tuple[Forward, str, bool]:
    """A forward pass, its footprint, and whether it draws random numbers."""
    place, footprint = caller.place or main_place(sample.tensors), Footprint()
    before = generator_states(place)
    forward = caller.forward(sample, footprint)
    return forward, footprint.of(forward.outputs), generator_states(place) != before


def _compare_footprints(eager: Caller, plain: Caller, sample: Case, *, compiles: bool) -> tuple[Forward, Finding]:
    """Also returns the candidate's pass."""
    found, ours, still_draws = _probe(eager, sample)
    _, theirs, original_still_draws = _probe(plain, sample)
    if still_draws or original_still_draws:
        return found, Finding.not_run("it draws random numbers that cannot be switched off")
    if ours == theirs and not compiles:
        return found, Finding.not_run(UNCHANGED)
    return found, Finding(Check(True, reason=RUNS))


def _captured(pair: Pair, first: Forward, again: Forward) -> Tensors:
    """The tensors with a gradient that a function reads without being given them, such as a layer's weight."""
    modules = [each for each in (pair.candidate, pair.original) if isinstance(each, nn.Module)]
    names = {id(p): name for module in modules for name, p in module.named_parameters() if p.requires_grad}
    if len(modules) == 1 and pair.original is modules[0]:
        return {name: p for name, p in modules[0].named_parameters() if p.requires_grad}
    found = [x for key, x in first.other_leaves().items() if key in again.other_leaves()]
    found.sort(key=lambda x: (x.shape, id(x)))
    return {
        names.get(id(x)) or f"captured tensor {number} ({signature({'': x})['']})": x
        for number, x in enumerate(found, start=1)
    }


def _not_own(caller: Caller, captured: Tensors) -> Tensors:
    """A module is copied, and has its own."""
    own = dict(caller.side.module.named_parameters())
    return {name: x for name, x in captured.items() if name not in own}


def _is_changed(after: torch.Tensor, before: torch.Tensor) -> bool:
    return after.layout == torch.strided and not same_bits(after.detach().to(before.device), before)


def _unjudged_buffers(original: Side, theirs: Forward, ours: Forward) -> Collection[Any]:
    initial = dict(original.module.named_buffers())
    moving = {
        name
        for name, x in initial.items()
        if name in ours.buffers and any(_is_changed(side.buffers[name], x) for side in (theirs, ours))
    }
    return as_results({}, {name: x for name, x in initial.items() if name not in moving}, {}).keys()


def _format_of(pair: Pair, candidate: Side) -> Format:
    """The coarsest of the device's, the arguments' and the weights'."""
    types = {x.dtype for x in (*pair.arguments.tensors.values(), *candidate.parameters())}
    formats = [FORMATS[pair.device.arithmetic], *(HALF_TYPES[each] for each in types if each in HALF_TYPES)]
    return min(formats, key=lambda each: each.bits)
