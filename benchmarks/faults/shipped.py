"""The group of faults that only the shipped program has, on a device that fuses."""

import functools
import random
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.faults.jobs import Overrides, training_job, workload
from benchmarks.faults.models import SEEDS
from runner.step import Step, Tensors, snapshot
from runner.workload.base import Workload
from tests.plugins.shipped_kinds import SHIPPED_KINDS, InPair, Late, ShippedFault, ShippedKind, Survey
from tests.plugins.with_shipped_fault import ShippedExecutable, has_fired

STEPS = 8  # of every job, whatever its fault. A late one starts in the second half
CLEAR_CHANGE = 2e-5  # of a tensor's norm: a hundredth of the smallest wrong scale, and 170 times float32's epsilon
NEGLIGIBLE = 1e-3  # of the median norm. A smaller tensor may be zero in exact arithmetic, and hold only rounding


def choose_fault(model: str, kind: ShippedKind, seed: int) -> ShippedFault | None:
    """At a seeded site, among those where it changes a result. A norm may cancel a wrong scale, for example."""
    run, repetition = divmod(seed, SEEDS)
    generator, sites = random.Random(f"{model} {kind.name} {run}"), kind.sites(_correct_run(model, "fp32")[0])
    generator.shuffle(sites)
    late_step = generator.randint(STEPS // 2 + 1, STEPS)
    own_sites = sites[repetition :: kind.times]  # so that the repetitions of a kind never share a site
    faults = (ShippedFault(kind, site, late_step) for site in own_sites)
    return next((fault for fault in faults if _has_effect(model, fault, "fp32")), None)


def job(model: str, fault: ShippedFault | None, seed: int) -> Overrides:
    return training_job(model, seed=0 if fault else seed, steps=STEPS)


def why_void(model: str, fault: ShippedFault, arithmetic: str, finished_job: Path | None) -> str | None:
    if not _has_effect(model, fault, arithmetic):
        return "the fault changes no result in this format"
    if finished_job and not has_fired(finished_job):
        return "the fault never fired in the job's own program"
    return None


def device(fault: ShippedFault | None) -> Overrides:
    if not fault:
        return ("device=fusing",)
    keys = {"kind": SHIPPED_KINDS.index(fault.kind), "site": f"'{fault.site}'", "late_step": fault.late_step}
    added = (f"+device.{key}={value}" for key, value in keys.items())
    return "device=fusing", "device._target_=tests.plugins.with_shipped_fault.WithShippedFault", *added


def for_peers(step: Step, arithmetic: str, fault: ShippedFault | None) -> ShippedExecutable:
    return ShippedExecutable(step, arithmetic, fault)


def place(fault: ShippedFault) -> str:
    return f"{fault.site} from step {fault.late_step}" if isinstance(fault.kind, Late) else fault.site


@functools.cache
def _has_effect(model: str, fault: ShippedFault, arithmetic: str) -> bool:
    """On the shipped program by itself, which trains on different batches. No check has a part in this."""
    work = _stream(model)
    steps = 1 if isinstance(fault.kind, InPair) else STEPS  # training would amplify a mere change of rounding
    wrong = _results(ShippedExecutable(work.step.copy(), arithmetic, fault), work, steps)
    return any(map(_clearly_differs, wrong, _correct_run(model, arithmetic)[1]))


@functools.lru_cache(2)
def _correct_run(model: str, arithmetic: str) -> tuple[Survey, list[Tensors]]:
    work = _stream(model)
    executable = ShippedExecutable(work.step.copy(), arithmetic, None)
    right = list(_results(executable, work, STEPS))
    return executable.survey(), right


@functools.lru_cache(1)
def _stream(model: str) -> Workload:
    return workload((*training_job(model, steps=STEPS), "mode.repeat_batch=false"))


def _results(executable: ShippedExecutable, work: Workload, steps: int) -> Iterator[Tensors]:
    """The outputs, gradients and buffers of each step."""
    for outcome in executable.run(work.feed.source(), steps):
        found = {f"gradient of {name}": x for name, x in executable.gradients.items()}
        found |= outcome.outputs | snapshot(executable.step.buffers())
        yield {name: x for name, x in found.items() if x.is_floating_point()}


def _clearly_differs(wrong: Tensors, right: Tensors) -> bool:
    norms = {name: float(x.norm()) for name, x in right.items()}
    smallest = NEGLIGIBLE * statistics.median(norms.values())
    return any(wrong[name].dist(right[name]) > CLEAR_CHANGE * norm for name, norm in norms.items() if norm > smallest)
