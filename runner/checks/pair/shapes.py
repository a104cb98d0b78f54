"""`shapes` for a pair: further samples in turn, and then again in another order, with other values."""

from __future__ import annotations

import copy
import dataclasses
from contextlib import closing
from pathlib import Path
from typing import Iterator, NamedTuple

from runner.checks.judging import Finding
from runner.checks.pair.compiled import CompiledCandidate
from runner.checks.pair.hard_inputs import with_other_values
from runner.checks.pair.judging import PairJudge
from runner.checks.pair.original import Original
from runner.checks.pair.probing import Pair, Probed
from runner.checks.pair.sides import Arguments, Caller, Case
from runner.checks.shapes import OWN, Visit, compiled_note, concluded, in_two_orders, naming
from runner.errors import CompileError, InvalidInput, listing, raising
from runner.step import Tensors


class _Sample(NamedTuple):
    title: str
    arguments: Arguments
    judge: PairJudge


class PairShapes:
    """`own` has judged the pair's own sample. `compiled` is its candidate, if a device has compiled that.

    No call of the candidate goes uncompared, since a kernel may be wrong only while it tunes itself for a new shape.
    """

    def __init__(self, pair: Pair, probed: Probed, own: PairJudge, compiled: CompiledCandidate | None) -> None:
        self._pair, self._probed, self._own, self._compiled = pair, probed, own, compiled
        self._compiled_at: list[str] = []
        self.fallbacks: list[str] = []

    def check(self, folder: Path) -> Finding:
        compiled, rules = self._compiled, self._own.rules
        if compiled and not compiled.takes_any_shape:
            return concluded(self._in_a_program_each(folder), rules).noting([compiled_note(None)])
        finding = concluded(self._in_turn(), rules)
        if not compiled:
            return finding
        self.fallbacks += compiled.fallbacks
        return finding.noting([compiled_note(self._compiled_at)])

    def _in_turn(self) -> Iterator[Visit]:
        compiled, further = self._compiled, []
        for title, arguments in self._pair.others.items():
            original, outputs = self._original(title, arguments)
            run = (
                compiled.runner(arguments, outputs) if compiled else _taking(self._probed.candidate, arguments).results
            )
            further.append(_Sample(title, arguments, dataclasses.replace(self._own, original=original, candidate=run)))
        for sample, is_repeated in in_two_orders(_Sample(OWN, self._pair.arguments, self._own), further):
            before = compiled.recompiles if compiled else 0
            visit = _visit(sample, is_repeated=is_repeated)
            if compiled and compiled.recompiles > before:
                self._compiled_at.append(sample.title)
            yield visit

    def _in_a_program_each(self, folder: Path) -> Iterator[Visit]:
        own = self._own
        for number, (title, arguments) in enumerate(self._pair.others.items()):
            original, outputs = self._original(title, arguments)
            pair = dataclasses.replace(self._pair, arguments=arguments, others={})
            with closing(CompiledCandidate(self._probed.candidate, pair, own.drawn)) as compiled:
                with naming(title), raising(CompileError, "the candidate does not compile"):
                    compiled.compile(outputs, own.rules, folder / "shapes" / str(number))
                self.fallbacks += compiled.fallbacks
                judge = dataclasses.replace(own, original=original, candidate=compiled.runner(arguments, outputs))
                for is_repeated in (False, True):
                    yield _visit(_Sample(title, arguments, judge), is_repeated=is_repeated)

    def _original(self, title: str, arguments: Arguments) -> tuple[Original, Tensors]:
        """Also returns those of its outputs that the candidate has too."""
        with naming(title):
            original = Original(_taking(self._probed.original, arguments), Case("", arguments.tensors))
            outputs = original.first.outputs
            if differing := outputs.keys() ^ self._own.original.first.outputs.keys():
                raise InvalidInput(f"the reference returns {listing(differing)} for only one of the samples")
        return original, {key: outputs[key] for key in self._probed.returned}


def _taking(caller: Caller, arguments: Arguments) -> Caller:
    """With these arguments in place of those of the sample that are no tensors."""
    side = copy.copy(caller.side)
    side.rebuilt = arguments.rebuilt
    return dataclasses.replace(caller, side=side)


def _visit(sample: _Sample, *, is_repeated: bool) -> Visit:
    title, arguments, judge = sample
    other = with_other_values(arguments, judge.drawn.seed) if is_repeated else None
    with naming(title):
        finding = judge.on_hard_inputs([other]) if other else None
        if finding is None or finding.check.passed is None:  # the reference may take no other values
            finding = judge.on_sample(Case("", arguments.tensors))
    return Visit(title, arguments.tensors, finding, is_repeated)
