"""What `runner.check` returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.checks.blame import UNNAMED
from runner.errors import listing
from runner.protocol.result import COMPARISONS, Check, Evidence, Located, Provenance


@dataclass(frozen=True, repr=False)
class Checked:
    """True if the device or the candidate was compared with its reference, and passed."""

    passed: bool
    evidence: Evidence | None
    message: str | None  # why it failed
    checks: dict[str, Check]
    tensors: list[dict[str, Any]]  # the rows of tensors.csv
    located: Located | None
    provenance: Provenance = Provenance()  # noqa: RUF009  (it is frozen)
    quantization: dict[str, Any] = field(default_factory=dict)

    @property
    def fallbacks(self) -> Sequence[str]:
        """What the compiler left to something other than the device."""
        return self.provenance.fallbacks or []

    @property
    def skipped(self) -> Sequence[str]:
        """The hard inputs, or their tensors, that could not be judged. Each comes with the reason."""
        notes = self.checks["hard_inputs"].notes if "hard_inputs" in self.checks else []
        return [note for note in notes if note.startswith("skipped")]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Short, since pytest cuts it at 240 characters."""
        if self.passed:
            left_out = [name for name, check in self.checks.items() if _is_left_out(name, check)]
            parts = [str(self.evidence)]
            if left_out:
                parts.append(f"without {' and '.join(left_out)}")
            if skipped := len(self.skipped):
                parts.append(f"{skipped} skipped on hard inputs")
            if self.fallbacks:
                parts.append(f"with fallbacks: {listing(self.fallbacks, shown=2)}")
            return f"<passed: {', '.join(parts)}>"
        wrong: dict[str, float] = {}
        for row in (row for row in self.tensors if (row["check"], row["result"]) == ("layers", "failed")):
            layer = f"{UNNAMED.get(row['module'], row['module'])} {row['phase']}"
            error = math.inf if row["error"] is None or math.isnan(row["error"]) else row["error"]
            wrong[layer] = max(wrong.get(layer, 0.0), error)
        # Only the message can name a further shape, or say what is wrong with a tensor that is not finite.
        if not wrong or "shapes" in self.checks or math.inf in wrong.values():
            return f"<failed: {self.message}>"
        return f"<failed: {', '.join(f'{layer} is off by {x:.3g}' for layer, x in wrong.items())}>"

    def __str__(self) -> str:
        lines = [repr(self)]
        for name, check in self.checks.items():
            if not check.passed and check.needed:
                lines += [f"{name} {check.status}: {check.reason}", *(f"  {note}" for note in check.notes)]
        lines += self.skipped if self.passed else []
        lines += [f"fallback: {each}" for each in self.provenance.fallbacks or ()]
        lines += filter(None, [self.provenance.at_fault_reason])
        return "\n".join([*lines, *([f"Located: {self.located.message}"] if self.located else [])])


def _is_left_out(name: str, check: Check) -> bool:
    return check.status == "not run" and (name == "layers" or (name in COMPARISONS and check.due))
