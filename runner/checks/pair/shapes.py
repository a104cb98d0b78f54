"""`shapes` for a pair: further samples in turn, and then again in another order, with other values."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Iterator, NamedTuple

from runner.checks.judging import Finding, Rules
from runner.checks.pair.compiled import CompiledCandidate
from runner.checks.pair.hard_inputs import with_other_values
from runner.checks.pair.judging import PairJudge
from runner.checks.pair.original import Original
from runner.checks.pair.probing import Pair, probe
from runner.checks.pair.sides import Run
from runner.checks.shapes import OWN, Visit, compiled_note, concluded, in_two_orders
from runner.errors import InvalidInput, JobError, describe, listing


class _Sample(NamedTuple):
    title: str
    pair: Pair
    judge: PairJudge


class PairShapes:
    """`own` has judged the pair's own sample. `compiled` is its candidate, if a device has compiled that."""

    def __init__(self, pair: Pair, own: PairJudge, compiled: CompiledCandidate | None, folder: Path) -> None:
        self._pair, self._own, self._folder = pair, own, folder
        self._compiled = compiled
        self._is_static = compiled is not None and not compiled.takes_any_shape
        self.fallbacks: list[str] = []

    def check(self, rules: Rules) -> Finding:
        if not self._compiled:
            return concluded(self._in_turn(), rules)
        if self._is_static:
            return concluded(self._in_a_program_each(), rules).noting([compiled_note(None)])
        compiled_at: list[str] = []
        finding = concluded(self._in_turn(compiled_at), rules)
        self.fallbacks += self._compiled.fallbacks
        return finding.noting([compiled_note(compiled_at)])

    def _in_turn(self, compiled_at: list[str] | None = None) -> Iterator[Visit]:
        further = [self._sample(title) for title in self._pair.others]
        for sample, is_repeated in in_two_orders(_Sample(OWN, self._pair, self._own), further):
            before = self._recompiles()
            visit = _visit(sample, is_repeated=is_repeated)
            if compiled_at is not None:
                compiled_at += [sample.title] * (self._recompiles() - before)
            yield visit

    def _in_a_program_each(self) -> Iterator[Visit]:
        for title in self._pair.others:
            with ExitStack() as stack:
                sample = self._sample(title, stack)
                yield from (_visit(sample, is_repeated=is_repeated) for is_repeated in (False, True))

    def _recompiles(self) -> int:
        return self._compiled.recompiles if self._compiled else 0

    def _sample(self, title: str, stack: ExitStack | None = None) -> _Sample:
        """Given a `stack`, it gets a program of its own, which that closes."""
        pair, own = dataclasses.replace(self._pair, arguments=self._pair.others[title], others={}), self._own
        try:
            probed = probe(pair)
            original = Original(probed.original, pair.sample)
            if probed.keys != list(own.keys):
                raise InvalidInput(f"its outputs are {listing(probed.keys)}, and the sample's are {listing(own.keys)}")
            outputs = {key: original.first.outputs[key] for key in probed.returned}
            run: Run = probed.candidate.results
            if stack:
                compiled = stack.enter_context(closing(CompiledCandidate(probed.candidate, pair, own.seed)))
                compiled.compile(outputs, own.rules, self._folder / title.replace(" ", "_"))
                self.fallbacks += compiled.fallbacks
                run = compiled.runner(pair.arguments, outputs)
            elif self._compiled:
                run = self._compiled.runner(pair.arguments, outputs)
        except JobError as error:
            raise type(error)(f"at {title}: {describe(error)}") from error
        return _Sample(title, pair, PairJudge(original, run, probed.keys, own.rules, own.seed))


def _visit(sample: _Sample, *, is_repeated: bool) -> Visit:
    title, pair, judge = sample
    if not is_repeated:
        return Visit(title, pair.sample.tensors, judge.on_sample(pair.sample))
    case = with_other_values(pair.arguments, judge.seed)
    finding = judge.on_hard_inputs([case]) if case else None
    if finding is None or finding.check.passed is None:  # the reference takes no other values
        finding = judge.on_sample(pair.sample)
    return Visit(title, pair.sample.tensors, finding, is_repeated)
