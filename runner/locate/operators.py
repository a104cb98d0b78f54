"""From the wrong module to the smallest group of its operators that still fails. Usually that is one operator."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Callable, Protocol, Sequence

from runner.devices.base import Device, Span
from runner.host.imports import resolve
from runner.locate.examiner import Examiner, Finding
from runner.locate.parts import Part
from runner.protocol.job import Symptom
from runner.protocol.result import Located

MOST_CANDIDATES = 150
MOST_NAMED = 8  # a larger group says no more than the module's name


class Case(Protocol):
    """Some operators, with the values that they get in the module."""

    def examine(self, examiner: Examiner) -> Finding: ...

    def write(self, folder: Path, device: Device, options: dict[str, Any], symptom: Symptom) -> None:
        """Write the files of a reproducer that does not need `runner`. Its script, if it has one, is run.py."""


class Operators(Protocol):
    """The operators of a part, in the order in which they run."""

    spans: list[Span]

    def case(self, kept: Sequence[int]) -> Case | None:
        """None if these operators give nothing to compare."""


def narrow(
    located: Located, part: Part, examiner: Examiner, progress: Callable[[str], None]
) -> tuple[Located, Case | None]:
    # A graph device is given ONNX nodes, and any other the model's calls of torch.
    kind = "onnx_nodes.OnnxNodes" if hasattr(examiner.device, "open_graph") else "torch_calls.TorchCalls"
    operators: Operators = resolve(f"runner.locate.{kind}")(part, located.phase, examiner)
    cases: dict[tuple[int, ...], Case | None] = {}

    def fails(kept: Sequence[int]) -> bool:
        if tuple(kept) not in cases and len(cases) < MOST_CANDIDATES:
            progress(f"Locating: {len(kept)} of the {len(operators.spans)} operators of {part.name or 'the model'}")
            case = operators.case(kept)
            cases[tuple(kept)] = case if case and case.examine(examiner).wrong else None
        return cases.get(tuple(kept)) is not None

    everything = range(len(operators.spans))
    # A device that fails on no operator at all has a fault elsewhere, as in passing tensors.
    if not everything or not fails(everything) or fails([]):
        return located, None
    kept = minimized(list(everything), fails)
    if len(kept) <= MOST_NAMED:
        spans = [operators.spans[number] for number in kept]
        name = " + ".join(span.operator for span in spans)
        source = part.in_the_model(spans[0].origin.source) or part.source
        what = f"The operator is {name}" if len(kept) == 1 else f"The operators {name} fail only together"
        message = f"{located.message.rstrip('.')}. {what}" + (f" ({source})" if source else "")
        located = dataclasses.replace(located, operator=name, message=message)
    return located, cases[tuple(kept)]


def minimized(items: list[int], fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """Delta debugging: a subset that fails, from which no single item can be removed."""
    pieces = 2
    while len(items) > 1:
        size = -(-len(items) // pieces)
        chunks = [items[start : start + size] for start in range(0, len(items), size)]
        rests = ([item for item in items if item not in chunk] for chunk in chunks)
        if smaller := next(filter(fails, chunks), None):
            items, pieces = smaller, 2
        elif smaller := next(filter(fails, rests), None):
            items, pieces = smaller, max(len(chunks) - 1, 2)
        elif size == 1:
            break
        else:
            pieces *= 2
    return items
