"""The groups of faults. Each has its own device, and its own table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults import operators, shipped
from benchmarks.faults.jobs import Overrides
from benchmarks.faults.models import MODELS, SMALL_MODELS
from runner.step import Step
from tests.plugins.fault_kinds import KINDS, Kind
from tests.plugins.shipped_kinds import SHIPPED_KINDS, ShippedFault, ShippedKind
from tests.plugins.with_fault import Fault

AnyKind = Kind | ShippedKind
AnyFault = Fault | ShippedFault


@dataclass(frozen=True)
class Group:
    """Where a function takes a fault, None stands for the correct device."""

    title: str
    models: Sequence[str]
    kinds: Sequence[AnyKind]
    choose_fault: Callable[[str, Any, int], AnyFault | None]  # for a model, a kind and a seed; None if it has no site
    job: Callable[[str, Any, int], Overrides]  # for a model, a fault and a seed
    device: Callable[[Any], Overrides]  # with a fault
    for_peers: Callable[[Step, str, Any], Any]  # the executable of a step without dropout, in a format, with a fault
    place: Callable[[Any], str]  # of a fault, in words
    has_right_layer: bool  # each fault lies in one module, which our checks should name
    # Why a trial shows nothing: for a model, a fault, a format, and the job's folder if it has run to its end.
    why_void: Callable[[str, Any, str, Path | None], str | None] = lambda *_: None


GROUPS = {
    "operators": Group(
        "Faults in one operator",
        list(MODELS),
        KINDS,
        operators.choose_fault,
        operators.job,
        operators.device,
        operators.for_peers,
        operators.place,
        has_right_layer=True,
    ),
    "shipped": Group(
        "Faults that only the shipped program has",
        list(SMALL_MODELS),
        SHIPPED_KINDS,
        shipped.choose_fault,
        shipped.job,
        shipped.device,
        shipped.for_peers,
        shipped.place,
        has_right_layer=False,
        why_void=shipped.why_void,
    ),
}
