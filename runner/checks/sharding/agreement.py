"""`sharding`: every copy of a weight is the same, on all ranks. Parity sees only the first rank's."""

from __future__ import annotations

import dataclasses
from typing import Iterator, NamedTuple

from runner.checks.changes import StepView
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Judge, Observed, Subject, compare, conclude, worst_first
from runner.checks.repeatable import take_step
from runner.devices.parallel.executable import ShardedExecutable
from runner.devices.pytorch.optimizer_state import comparable
from runner.devices.pytorch.places import HOST
from runner.errors import listing
from runner.protocol.result import Check
from runner.step import GRADIENT_NORM, State
from runner.storage.weights import fingerprint

SAME = "all copies of the weights and of the optimizer's state are the same, bit for bit"
NOT_ONE_MODEL = "The ranks no longer train one model, so a gradient may lack its reduction"


class Copy(NamedTuple):
    rank: int
    key: str  # on that rank
    of: str  # the key of the state


def check_start(given: Given, program: ShardedExecutable) -> Finding:
    """Before any other check: those write the first rank's state to all, and start the reference from it."""
    step = given.step
    expected = {f"weights/{name}": fingerprint({"": x.detach()}) for name, x in step.weights().items()}
    if changed := {each.key for each, found in _fingerprints(program) if found != expected.get(each.of, found)}:
        names = listing(key.partition("/")[2] for key in changed)
        return Finding(Check(False, reason=f"before any step, the plan has changed the values of {names}"))
    with program.restoring_state(like=step) as before:
        take_step(program, step, before, randomness=True)  # ranks with the same rows must draw the same masks
        comparisons = _compare_copies(given, program, before, "after one step")
        return _conclude(given, program, [*comparisons, *_compare_outputs(given, program)])


def check_end(given: Given, program: ShardedExecutable) -> Finding:
    return _conclude(given, program, _compare_copies(given, program, given.step.initial_state(), "after the run"))


def _conclude(given: Given, program: ShardedExecutable, comparisons: list[Comparison]) -> Finding:
    """A GPU's kernel may sum in another order on each rank, so copies need only agree within parity's floors."""
    notes = [program.layout.description()]
    finding = conclude(comparisons, given.rules)
    failures = worst_first([each for each in comparisons if not each.passed])
    if weights := [each for each in failures if each.subject.kind == "change"]:  # which say most
        finding = dataclasses.replace(conclude(weights, given.rules), comparisons=comparisons).adding(NOT_ONE_MODEL)
    elif finding.check.passed is None:
        reason = "the copies differ only in tensors that are next to zero" if comparisons else SAME
        finding = Finding(Check(True, 0.0, reason=reason), comparisons)
    return finding.noting(notes)


def _fingerprints(program: ShardedExecutable) -> Iterator[tuple[Copy, str]]:
    keys = [(copy, key) for key, copies in program.copies().items() for copy in copies]
    for rank, answer in enumerate(program.ask("fingerprints")):
        yield from ((Copy(rank, copy, key), answer.fields.get(copy, "")) for copy, key in keys)


def _compare_copies(given: Given, program: ShardedExecutable, before: State, when: str) -> list[Comparison]:
    firsts: dict[str, str] = {}
    differing = [each for each, found in _fingerprints(program) if firsts.setdefault(each.of, found) != found]
    # Each share of the rows has its own statistics, such as BatchNorm's. Parity shows whether they reach the loss.
    of_a_share = {f"weights/{name}" for name in given.step.buffers() if given.reference.traits.changes_buffers}
    differing = [each for each in differing if each.of not in of_a_share or program.layout.shares[each.rank] == 0]
    if not differing:
        return []
    own = {key: copies[0] for key, copies in program.copies().items()}
    first, comparisons = program.state_of(0, own), []
    is_custom = given.step.optimizer and given.step.optimizer.is_custom  # for which a view has only gradients
    view = StepView(dataclasses.replace(given.step, optimizer=None) if is_custom else given.step, before, first, HOST)

    def observe(state: State) -> Observed:
        slots = comparable(state.slots, first.slots) if is_custom else {}
        return {**view.observe({}, state), **{Subject("slot", key): x.detach for key, x in slots.items()}}

    for (rank, label), copies in _by_holder(differing, own).items():
        other = program.state_of(rank, {**own, **copies})
        judge = Judge(
            observe(other),
            observe(first),
            dataclasses.replace(given.rules, has_kinks=False),  # no copy has seen other inputs
            slack=view.resolution,
            knows_noise=False,
            when=f"{label} {when}",
        )
        names = {key.partition("/")[2] for key in copies}
        comparisons += [each for each in judge.settle(()) if each.subject.name in names]
    return comparisons


def _by_holder(copies: list[Copy], firsts: dict[str, str]) -> dict[tuple[int, str], dict[str, str]]:
    """Groups them by their rank and by the words that say where they lie."""
    groups: dict[tuple[int, str], dict[str, str]] = {}
    for rank, key, of in copies:
        name = key.partition("/")[2].partition(":")[0]
        where = f" on rank {rank} against rank 0" if key == firsts[of] else f" in its tied copy {name}"
        groups.setdefault((rank, where), {})[of] = key
    return groups


def _compare_outputs(given: Given, program: ShardedExecutable) -> list[Comparison]:
    """Ranks with the same rows must give the same outputs, and all must clip by the same norm."""

    def observe(rank: int) -> Observed:
        outputs = program.last_outputs[rank]
        return {Subject("output", key): x.detach for key, x in outputs.items() if key != GRADIENT_NORM}

    def norm(rank: int) -> Observed:
        found = program.last_outputs[rank].get(GRADIENT_NORM)
        return {} if found is None else {Subject("output", GRADIENT_NORM): found.detach}

    comparisons = []
    for rank, share in enumerate(program.layout.shares):
        first = program.layout.firsts[share]
        when = f" on rank {rank} against rank "
        comparisons += compare(observe(rank), observe(first), (), given.rules, when=f"{when}{first}")
        comparisons += compare(norm(rank), norm(0), (), given.rules, when=f"{when}0")
    return [each for each in comparisons if each.measured.distance]
