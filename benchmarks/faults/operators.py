"""The group of faults in one ATen operator, which every program of the device has."""

import functools
import random

from benchmarks.faults import peers
from benchmarks.faults.jobs import Overrides, training_job, workload
from runner.step import Step, Tensors
from tests.plugins.fault_kinds import DROPOUT, KINDS, Kind
from tests.plugins.with_fault import Fault, FaultyExecutable, Site


def choose_fault(model: str, kind: Kind, seed: int) -> Fault | None:
    """At a seeded site, among those where it changes any result of two steps."""
    overrides = training_job(model, optimizer=kind.optimizer)
    step, (sites, right) = workload(overrides).step, _correct_run(overrides)
    drawing = {site.module for site in sites if site.operator == "bernoulli_"}
    candidates = [site for site in sites if site.phase == kind.phase and site.operator in kind.operators]
    candidates = [site for site in candidates if kind not in DROPOUT or site.module in drawing]
    random.Random(f"{model} {kind.name} {seed}").shuffle(candidates)
    for site in candidates[:8]:
        wrong = peers.results(FaultyExecutable(step.copy(), "fp32", Fault(kind, site)))
        if not all(wrong[name].equal(x) for name, x in right.items()):
            return Fault(kind, site)
    return None


def job(model: str, fault: Fault | None, seed: int) -> Overrides:
    return training_job(model, optimizer=fault.kind.optimizer) if fault else training_job(model, seed=seed)


def device(fault: Fault | None) -> Overrides:
    if not fault:
        return ("device=simulated",)
    keys = {"kind": KINDS.index(fault.kind), "module": f"'{fault.site.module}'", "operator": fault.site.operator}
    added = (f"+device.{key}={value}" for key, value in keys.items())
    return "device=simulated", "device._target_=tests.plugins.with_fault.WithFault", *added


def for_peers(step: Step, arithmetic: str, fault: Fault | None) -> FaultyExecutable:
    is_of_dropout = fault and fault.kind in DROPOUT
    return FaultyExecutable(step, arithmetic, None if is_of_dropout else fault)


def place(fault: Fault) -> str:
    return f"{fault.site.module or 'the model'} ({fault.site.operator})"


@functools.lru_cache(2)
def _correct_run(overrides: Overrides) -> tuple[list[Site], Tensors]:
    executable = FaultyExecutable(workload(overrides).step.copy(), "fp32", None)
    found = peers.results(executable)
    return list(executable.planter.sites), found
