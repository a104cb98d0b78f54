"""A profile: the time of each operator by module, phase and source line, as a table and as a trace for Perfetto."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

from runner.data import BatchSource
from runner.devices.base import Executable, Span
from runner.step import Tensors
from runner.storage.files import csv_writer, spreadsheet_cell, write_text

STEPS = 3
COLUMNS = ("operator", "module", "phase", "source", "calls", "ms", "share")


@dataclass(frozen=True)
class Profile:
    spans: Sequence[Span]
    steps: int = 1

    @classmethod
    def measure(cls, executable: Executable, sample: Tensors, steps: int, folder: Path) -> Profile:
        """Leaves the executable as it found it, as far as its state can be written."""
        folder.mkdir(parents=True, exist_ok=True)
        with executable.restoring_state():
            return cls(executable.profile(BatchSource.repeating(sample), steps, folder), steps)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The slowest first. `calls` and `ms` are for one step; without times, `ms` and `share` are None."""
        groups: dict[tuple[str, ...], list[Span]] = {}
        for span in self.spans:
            groups.setdefault((span.operator, *_place(span).values()), []).append(span)
        total = sum(span.seconds or 0.0 for span in self.spans)
        rows = []
        for names, spans in groups.items():
            seconds = sum(span.seconds or 0.0 for span in spans)
            times = (1000 * seconds / self.steps, seconds / total) if total else (None, None)
            rows.append(dict(zip(COLUMNS, (*names, max(len(spans) // self.steps, 1), *times))))
        return sorted(rows, key=lambda row: -(row["ms"] or 0.0))

    def save(self, folder: Path | str) -> None:
        """Write operators.csv and, if there are times, trace.json."""
        with csv_writer(Path(folder, "operators.csv"), COLUMNS) as writer:
            writer.writerows(map(spreadsheet_cell, row.values()) for row in self.rows)
        if starts := [span.start for span in self.spans if span.start is not None]:
            first = min(starts)
            events = [_trace_event(span, first) for span in self.spans]
            write_text(Path(folder, "trace.json"), json.dumps({"traceEvents": events}))


def _trace_event(span: Span, first: float) -> dict[str, Any]:
    """In Chrome's format, whose times are microseconds."""
    place = _place(span)
    times = {"ts": round(1e6 * ((span.start or 0.0) - first), 3), "dur": round(1e6 * (span.seconds or 0.0), 3)}
    name = f"{place['module']} {span.operator}".strip()
    return {"name": name, "cat": place["phase"], "ph": "X", "pid": 1, "tid": 1, **times, "args": place}


def _place(span: Span) -> dict[str, str]:
    return {"module": span.origin.module.replace(".", "/"), "phase": span.origin.phase, "source": span.origin.source}
