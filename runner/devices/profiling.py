"""A profile: the time of each operator by module, phase and source line, as a table and as a trace for Perfetto."""

from __future__ import annotations

import inspect
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from runner.data import BatchSource
from runner.devices.base import Executable, Span
from runner.origins import Origin, OriginTracker
from runner.step import Step, Tensors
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


class OperatorTimer(TorchDispatchMode):
    """Times each ATen operator of an eager step. It waits for the device after each, which slows the step down."""

    def __init__(self, step: Step, synchronize: Callable[[], None]) -> None:
        super().__init__()
        self.origins = OriginTracker(step.model)
        self.spans: list[Span] = []
        self._owners = {id(p): name.rpartition(".")[0] for name, p in step.trainable().items()}
        self._synchronize = synchronize
        self._update: Origin | None = None
        self._unclaimed: list[Span] = []

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        code = inspect.unwrap(type(optimizer).step).__code__
        self._update = Origin("", "update", f"{code.co_filename}:{code.co_firstlineno}")

    def end_update(self) -> None:
        self.spans += self._unclaimed
        self._update, self._unclaimed = None, []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origin = self._update or self.origins.origin_in_dispatch()
        started = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self._synchronize()
        span = Span(str(func.overloadpacket), origin, started, time.perf_counter() - started)
        if func.namespace != "profiler":  # the optimizer's marks for torch's own profiler
            (self._unclaimed if self._update else self.spans).append(span)
        if self._update and func._schema.is_mutable:
            self._claim([leaf for leaf in tree_flatten(args[0])[0] if isinstance(leaf, Tensor)])
        return result

    def _claim(self, written: list[Tensor]) -> None:
        """An update's operators belong to the parameter that is written next."""
        if self._update and len(written) == 1 and id(written[0]) in self._owners:
            origin = Origin(self._owners[id(written[0])], "update", self._update.source)
            self.spans += [Span(span.operator, origin, span.start, span.seconds) for span in self._unclaimed]
            self._unclaimed = []
