"""`parity` and `top5` for inference, gathered one batch at a time."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from runner.checks.judging import Comparison, Finding, Observed, Rules, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import Rounding, roundings
from runner.checks.step_parity import compare_steps, with_missing
from runner.devices.base import Executable
from runner.protocol.result import Check
from runner.step import State, Tensors, snapshot

TOP = 5
LOGITS, CONTRAST = Subject("output", "logits"), Subject("contrast", "logits")


class InferenceParity:
    def __init__(self, reference: Reference, rules: Rules, *, classifier: bool) -> None:
        self._reference, self._rules, self._classifier = reference, rules, classifier
        self._comparisons: list[Comparison] = []
        self._batches = 0
        self._misranked: list[str] = []
        self.failed_batch: Tensors | None = None  # the first

    def add(self, batch: Tensors, outputs: Tensors, names: dict[int, str]) -> Tensors:
        """Compare one batch, and return the reference's outputs. `names` has each row that is not padding."""
        self._batches += 1
        reference, before = self._reference, self._buffers()
        expected, after = reference.run(batch), self._buffers()
        # Logits that hardly depend on the input would match with two samples swapped.
        contrasted = self._classifier and any((x != x[0]).any() for x in batch.values())

        def observe(tensors: Tensors) -> Observed:
            observed: Observed = {Subject("output", key): tensor.detach for key, tensor in tensors.items()}
            if contrasted and "logits" in tensors:
                logits = tensors["logits"].double().nan_to_num(neginf=0.0)
                observed[CONTRAST] = lambda: logits - logits.mean(0)
            return observed

        def rerun(rounding: Rounding) -> Observed:
            reference.write_state(before)
            return observe(reference.run(batch, rounding=rounding))

        comparisons = compare(
            observe(with_missing(outputs, expected)),
            observe(expected),
            map(rerun, roundings(self._rules.format)),
            self._rules,
            always_rerun=self._rules.format.is_narrow and self._batches == 1,
            when=f" in batch {self._batches}",
        )
        reference.write_state(after)
        self._comparisons += comparisons
        if self.failed_batch is None and not all(each.passed for each in comparisons):
            self.failed_batch = batch
        if self._classifier:
            limit = next(each.limits.l2 for each in comparisons if each.subject == LOGITS)
            agreed = _ranked_alike(outputs["logits"], expected["logits"], limit)
            self._misranked += [name for row, name in names.items() if not agreed[row]]
        return expected

    def add_buffers(self, executable: Executable) -> None:
        """Call after the last batch. If either side has changed a buffer, both restart and two steps are compared."""
        step = self._reference.step
        initial = snapshot(dict(step.model.named_buffers()))
        if not initial:
            return
        state = executable.read_state()
        sides = (state.weights, self._buffers().weights)
        if all(torch.equal(side[name], x) for side in sides for name, x in initial.items() if name in side):
            return
        executable.write_state(State({name: x for name, x in initial.items() if name in state.weights}))
        self._reference.write_state(State(initial))
        found = compare_steps(executable, self._reference, self._rules)
        self._comparisons += [each for each in found if each.subject.kind == "buffer"]
        executable.write_state(state)

    def parity(self) -> Finding:
        finding = conclude(self._comparisons, self._rules)
        contrasts = [each.measured.size for each in self._comparisons if each.subject == CONTRAST]
        if finding.check.passed and contrasts and not any(contrasts):
            reason = "the reference's logits do not depend on the input, so a match would show nothing"
            return dataclasses.replace(finding, check=Check.not_run(reason))
        return finding

    def top5(self) -> Check:
        if self._misranked:
            reason = f"the top-5 differs from the reference's for {len(self._misranked)}, first {self._misranked[0]}"
            return Check(False, len(self._misranked), 0, reason)
        if (parity := self.parity().check).passed is None:
            return parity
        return Check(True, 0, 0, "inputs whose top-5 differs from the reference's")

    def _buffers(self) -> State:
        live = self._reference.live_state().weights
        return State(snapshot({name: live[name] for name, _ in self._reference.step.model.named_buffers()}))


def _ranked_alike(actual: Tensor, expected: Tensor, limit: float) -> list[bool]:
    """For each row, whether every rank holds the reference's class, or one that the reference puts as high."""
    count = min(TOP, expected.shape[1])
    near_tie = (limit if math.isfinite(limit) else 0.0) * expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    chosen, best = expected.gather(1, actual.topk(count).indices), expected.topk(count).values
    return (((chosen == best) | ((chosen - best).abs() <= near_tie)).all(1) & ~actual.isnan().any(1)).tolist()
