"""`parity` and `top5` for inference, gathered one batch at a time."""

from __future__ import annotations

import math

from torch import Tensor

from runner.checks.comparison import Difference, Observed, Subject, compare, conclude
from runner.checks.reference import Reference
from runner.checks.rounding import roundings
from runner.devices.base import Arithmetic
from runner.result import Check
from runner.step import Tensors

TOP = 5
LOGITS = Subject("output", "logits")


class InferenceParity:
    def __init__(
        self, reference: Reference, arithmetic: Arithmetic, tolerance: float | None = None, *, classifier: bool
    ) -> None:
        self._reference, self._arithmetic, self._tolerance = reference, arithmetic, tolerance
        self._classifier = classifier
        self._differences: list[Difference] = []
        self._batches = 0
        self._misranked: list[str] = []
        self.failed_batch: Tensors | None = None  # the first

    def add(self, batch: Tensors, outputs: Tensors, names: dict[int, str]) -> Tensors:
        """Compare one batch, and return the reference's outputs. `names` has the logits' rows but for padding."""
        self._batches += 1
        expected = self._reference.run(batch)
        # Logits that hardly depend on the input would match with two samples swapped.
        contrasted = self._classifier and any((x != x[0]).any() for x in batch.values())

        def observe(tensors: Tensors) -> Observed:
            observed: Observed = {Subject("output", key): tensor.detach for key, tensor in tensors.items()}
            if contrasted and "logits" in tensors:
                logits = tensors["logits"].double().nan_to_num(neginf=0.0)
                observed[Subject("contrast", "logits")] = lambda: logits - logits.mean(0)
            return observed

        missing = {key: tensor.new_empty(0, 0) for key, tensor in expected.items() if key not in outputs}
        differences = compare(
            observe({**outputs, **missing}),
            observe(expected),
            (observe(self._reference.run(batch, rounding=rounding)) for rounding in roundings(self._arithmetic)),
            tolerance=self._tolerance,
            when=f" in batch {self._batches}",
        )
        self._differences += differences
        if self.failed_batch is None and not all(difference.passed for difference in differences):
            self.failed_batch = batch
        if self._classifier:
            limit = next(difference.limit for difference in differences if difference.subject == LOGITS)
            agreed = _ranked_alike(outputs["logits"], expected["logits"], limit)
            self._misranked += [name for row, name in names.items() if not agreed[row]]
        return expected

    def parity(self, notes: list[str]) -> Check:
        return conclude(self._differences, self._arithmetic, self._tolerance, notes)

    def top5(self) -> Check:
        if self._misranked:
            reason = f"the top-5 differs from the reference's for {len(self._misranked)}, first {self._misranked[0]}"
            return Check(False, len(self._misranked), 0, reason)
        if (parity := self.parity([])).passed is None:
            return parity
        return Check(True, 0, 0, "inputs whose top-5 differs from the reference's")


def _ranked_alike(actual: Tensor, expected: Tensor, limit: float) -> list[bool]:
    """For each row, whether every rank holds the reference's class, or one that the reference puts as high."""
    count = min(TOP, expected.shape[1])
    near_tie = (limit if math.isfinite(limit) else 0.0) * expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    chosen, best = expected.gather(1, actual.topk(count).indices), expected.topk(count).values
    return (((chosen == best) | ((chosen - best).abs() <= near_tie)).all(1) & ~actual.isnan().any(1)).tolist()
