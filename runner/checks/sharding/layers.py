"""`layers` on ranks: each block, on the inputs and incoming gradients that it had on each share of the rows.

Within a block, tensor parallelism leaves each rank only a part of each tensor. So it does not go on to the modules.
"""

from __future__ import annotations

import dataclasses
import math
from contextlib import closing, nullcontext
from typing import Sequence

import torch
from torch import Tensor

from runner.checks.blame import name_wrong_layers
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Kind, conclude
from runner.checks.layers import cuts
from runner.checks.layers.comparing import taking_part
from runner.checks.layers.counterparts import GROSS, counterparts
from runner.checks.layers.hooks import TapId
from runner.checks.layers.naming import subjects
from runner.checks.layers.program import Tapped
from runner.checks.layers.taps import Key, Nodes, find_taps
from runner.checks.layers.verdicts import Compared, PartJudge
from runner.checks.points import Point
from runner.checks.readings import gradients_behind, with_plain_sgd
from runner.checks.sharding.instruments import GRADIENT, VALUE
from runner.checks.sharding.replays import Replays, stacked
from runner.devices.deterministic import without_randomness
from runner.devices.parallel.executable import ShardedExecutable
from runner.devices.parallel.layout import Layout
from runner.formats import HALF_TYPES
from runner.measuring import dot, ratio
from runner.reference import Reference
from runner.step import State, Step, Tensors, joined, snapshot

AT_THE_FIRST, AT_THE_SECOND = " (sharded)", " (sharded, at the second point)"
LEAST_LIKENESS = 0.3  # a cosine. Half of a weight that is stale gives about 0.7


def check(given: Given) -> Finding:
    """At two points, since a shard that has gone stale is right at the first."""
    own = given.executable
    assert isinstance(own, ShardedExecutable)
    first = Point(given.failed_batch or given.step.sample, taking_part(given))
    step = _one_turn(given.step, first, given)
    shared = None
    if given.replacement:
        replacement = dataclasses.replace(given.replacement, step=step.one_pass())
        shared = counterparts(_references(given, first)[0], replacement, agrees=given.agrees)
    nodes = cuts.around_blocks(step, find_taps(_references(given, first)[0], shared))
    taps = _shapes_on_a_rank(given, first, own.layout, nodes)
    found: list[Comparison] = []
    # No mark passes the graph breaks of DDP or FSDP. So the program starts at the job's own shape, as the real one did.
    own_turn = _one_turn(given.step, Point(own.step.sample), given)
    start = dataclasses.replace(step, sample=own_turn.sample, varied_axes={})
    with closing(ShardedExecutable(own.ranks, own.layout, start, taps=list(taps.items()))) as program:
        for point, when in ((first, AT_THE_FIRST), (given.second, AT_THE_SECOND)):
            if point and all(each.passed for each in found):
                device = _run(program, _one_turn(given.step, point, given), nodes, list(taps))
                compared, kept = _compare(given, step, nodes, _references(given, point), device, when)
                found += [each.comparison for each in compared]
    merged = len(nodes) - len(kept)
    notes = [f"the plan divides {merged} tensors between blocks, so those were judged together"] if merged else []
    finding = name_wrong_layers(step, conclude(found, given.rules)).noting(notes)
    wrong = [source for source, each in compared if each.when == AT_THE_SECOND and not each.passed]
    tap = next((each.key for each in wrong if not each.is_gradient), None)
    if isinstance(tap, TapId) and (stale := _stale_weight(given, first, kept, device, tap)):
        return finding.adding(f"It computes as if {stale} had kept some of its earlier values, so a shard may be stale")
    return finding


def _stale_weight(given: Given, first: Point, nodes: Nodes, device: list[Tapped], tap: TapId) -> str | None:
    """The weight whose values at the first point move the tap most nearly as the device's error does at the second."""
    second, taps = given.second, [key for key in nodes if isinstance(key, TapId)]
    assert second
    earlier = {**given.reference.step.weights(), **first.weights}

    def replayed(*stale: str) -> Tensor:
        weights = {**second.weights, **{name: earlier[name] for name in stale}}
        references = _references(given, Point(second.batch, weights))
        return Replays(references, device, taps).run(nullcontext()).values[tap].cpu()

    def likeness(name: str) -> float:
        shift = replayed(name) - right
        return ratio(dot(shift, error), math.sqrt(dot(shift, shift) * dot(error, error)))

    right = replayed()
    error = stacked(device).values[tap] - right
    found = {name: likeness(name) for name in nodes[tap].parents if isinstance(name, str) and name in second.weights}
    return max((name for name in found if found[name] > LEAST_LIKENESS), key=found.__getitem__, default=None)


def _one_turn(step: Step, point: Point, given: Given) -> Step:
    """One micro-batch for each share, without randomness."""
    parts = given.step.split(point.batch)[: given.step.replicas]
    step = dataclasses.replace(with_plain_sgd(step, given.rules.format), sample=joined(parts), micro_batches=len(parts))
    weights = step.own_part(point.weights)
    return without_randomness(step, weights) if given.reference.is_random else step.shared(weights)


def _references(given: Given, point: Point) -> list[Reference]:
    """One for each share, or one for all if the forward pass joins them."""
    step = _one_turn(given.reference.step, point, given)
    return [Reference(step.one_pass(part), given.reference.for_modes.place) for part in step.split(step.sample)]


def _shapes_on_a_rank(given: Given, point: Point, layout: Layout, nodes: Nodes) -> dict[TapId, list[int]]:
    ids = [key for key in nodes if isinstance(key, TapId)]
    if layout.joins_rows:
        step = (whole := _references(given, point)[0]).step
        nodes = find_taps(Reference(step.one_pass(layout.parts(step, step.sample, 0)[0]), whole.place), ids)
    return {tap: list(nodes[tap].shape) for tap in ids if tap in nodes}


def _run(program: ShardedExecutable, step: Step, nodes: Nodes, taps: Sequence[TapId]) -> list[Tapped]:
    """One for each reference. The first also has the weights' gradients and the buffers."""
    program.write_state(State(step.weights(), step=program.step_number))
    answers = program.ask("taps", step.sample, number=program.step_number, rate=step.schedule.peak)
    program.step_number += 1
    shares = [answers[rank].tensors for rank in program.layout.firsts]
    if program.layout.joins_rows:
        shares = [_concatenated(shares, [nodes[tap].shape for tap in taps])]

    def by_tap(share: Tensors, kind: str) -> dict[Key, Tensor]:
        keys = {tap: f"{kind}{number}" for number, tap in enumerate(taps)}
        return {tap: share[key] for tap, key in keys.items() if all(key in each for each in shares)}

    sides, after = [Tapped(by_tap(each, VALUE), by_tap(each, GRADIENT)) for each in shares], program.live_state()
    sides[0].values.update(snapshot({name: after.weights[name] for name in step.buffers()}).items())
    sides[0].gradients.update(gradients_behind(step, step.weights(), after, step.schedule.peak).items())
    return sides


def _concatenated(shares: Sequence[Tensors], shapes: Sequence[torch.Size]) -> Tensors:
    """Along the dimension in which a share is shorter. The loss is the mean of those of the shares."""
    found = {}
    for number, shape in enumerate(shapes):
        for kind, divisor in ((VALUE, 1), (GRADIENT, len(shares))):
            parts = [share[key] for share in shares if (key := f"{kind}{number}") in share]
            shorter = [
                axis for axis, lengths in enumerate(zip(shape, parts[0].shape if parts else ())) if len({*lengths}) > 1
            ]
            if len(shorter) == 1 and (x := torch.cat(parts, shorter[0])).shape == shape:
                found[key] = x / divisor
    return found


def _compare(
    given: Given, step: Step, nodes: Nodes, references: list[Reference], device: list[Tapped], when: str
) -> tuple[list[Compared], Nodes]:
    """Also returns the nodes that it has judged."""
    rules = given.rules
    of_gradients: Kind = "block" if rules.format.is_narrow else "layer"
    in_float32 = rules.format.is_narrow and not any(node.dtype in HALF_TYPES for node in nodes.values())

    def judge(taps: set[Key]) -> tuple[list[Compared], Nodes]:
        kept = nodes if all(isinstance(key, str) or key in taps for key in nodes) else cuts.only(nodes, taps)
        sides = [
            Tapped(*({k: x for k, x in part.items() if k in kept} for part in vars(each).values())) for each in device
        ]
        replay = Replays(references, sides, [key for key in kept if isinstance(key, TapId)])
        judged = PartJudge(references[0].step, subjects(step, kept, kept, of_gradients), rules)
        return judged.compare(replay, stacked(sides), when, in_float32=in_float32), kept

    whole: set[Key] = {key for key in device[0].values if isinstance(key, TapId)}
    while True:
        compared, kept = judge(whole)
        # A rank may hold one term of a sum that the plan reduces later. A fault of that size would have failed parity.
        gross = {source.node for source, each in compared if not each.passed and each.errors.l2 > GROSS}
        if not (given.agrees and whole & gross):
            return compared, kept
        whole -= gross
