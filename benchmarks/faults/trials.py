"""Planting one fault, and running a whole training job on it."""

import functools
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.faults import peers
from benchmarks.faults.models import MODELS
from runner.checks.blame import OUTSIDE
from runner.checks.zero_init import zero_init_replacements
from runner.devices.deterministic import without_randomness
from runner.protocol.events import Reporter
from runner.protocol.result import COMPARISONS
from runner.step import Step, Tensors, assign
from runner.storage.results import read_tensors
from runner.workload import prepare
from tests.plugins.fault_kinds import DROPOUT, KINDS, Kind
from tests.plugins.with_fault import Fault, FaultyExecutable, Site
from tests.support import plan, run_job

OURS, PARITY = "`runner`", "its `parity` alone"


@dataclass(frozen=True)
class Trial:
    arithmetic: str
    model: str
    kind: int | None  # a position in KINDS; None is the correct device
    seed: int


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    site: Site | None
    accusers: list[str]  # the rules that fail the device
    named: list[tuple[str, str]]  # the modules that our checks blame, with the phase

    @property
    def at_the_right_layer(self) -> bool:
        return self.site is not None and self.site[:2] in self.named

    @property
    def at_that_layer_alone(self) -> bool:
        return self.at_the_right_layer and len({module for module, _ in self.named}) == 1


def run_trial(trial: Trial) -> Outcome | None:
    """None if the model has no operator that this kind of fault would change."""
    kind = None if trial.kind is None else KINDS[trial.kind]
    overrides, optimizer = MODELS[trial.model]
    if kind and kind.optimizer:
        optimizer = kind.optimizer
    job = (*overrides, f"optimizer={optimizer}", "optimizer.weight_decay=0.01", "mode=train", "batch_size=4")
    job += (f"seed={0 if kind else trial.seed}", "mode.steps=1", "mode.checkpoint_every=0", "cache_dir=null")
    step, references = _prepared(job, trial.arithmetic)
    device = ["device=simulated", f"device.arithmetic={trial.arithmetic}"]
    fault = _choose_fault(job, kind, trial) if kind else None
    if kind and not fault:
        return None
    if fault:
        keys = {"kind": trial.kind, "module": f"'{fault.site.module}'", "operator": fault.site.operator}
        device += ["device._target_=tests.plugins.with_fault.WithFault", *(f"+device.{k}={v}" for k, v in keys.items())]

    # The peers compare with dropout off, as they must.
    calm = FaultyExecutable(without_randomness(step), trial.arithmetic, None if kind in DROPOUT else fault)
    accusers = peers.accusing(peers.results(calm), references)
    result = run_job(*job, *device)
    finished = result.verdict in ("passed", "failed")
    if not finished or any(result.checks[name].passed is None for name in COMPARISONS[1:]):
        raise RuntimeError(f"{trial}, {fault}: {result.message} {result.checks}")
    failed = [name for name in COMPARISONS if result.checks[name].passed is False]
    if failed:
        accusers.append(OURS)
    if "parity" in failed:
        accusers.append(PARITY)
    rows = [row for row in read_tensors(result.folder) if row["result"] == "failed" and row["phase"]]
    shutil.rmtree(result.folder)
    named = {("" if row["module"] == OUTSIDE else row["module"], row["phase"]) for row in rows}
    return Outcome(trial, fault.site if fault else None, accusers, sorted(named))


def _choose_fault(job: tuple[str, ...], kind: Kind, trial: Trial) -> Fault | None:
    """At a seeded site, among those where it changes any result of two steps. It is the same site in each format."""
    step, (sites, right) = _step(job), _correct_run(job)
    drawing = {site.module for site in sites if site.operator == "bernoulli_"}
    candidates = [site for site in sites if site.phase == kind.phase and site.operator in kind.operators]
    candidates = [site for site in candidates if kind not in DROPOUT or site.module in drawing]
    random.Random(f"{trial.model} {kind.name} {trial.seed}").shuffle(candidates)
    for site in candidates[:8]:
        wrong = peers.results(FaultyExecutable(step.copy(), "fp32", Fault(kind, site)))
        if not all(torch.equal(wrong[name], x) for name, x in right.items()):
            return Fault(kind, site)
    return None


@functools.lru_cache(2)
def _step(job: tuple[str, ...]) -> Step:
    """With the weights on which our checks compare, so that no branch is hidden from the peers either."""
    planned = plan(*job).job
    step = prepare(planned, Reporter(lambda event: None), ()).step
    shutil.rmtree(Path(planned.folder))
    assign(step.weights(), zero_init_replacements(step))
    return step


@functools.lru_cache(2)
def _prepared(job: tuple[str, ...], arithmetic: str) -> tuple[Step, peers.References]:
    return _step(job), peers.References.of(without_randomness(_step(job)), arithmetic)


@functools.lru_cache(2)
def _correct_run(job: tuple[str, ...]) -> tuple[list[Site], Tensors]:
    executable = FaultyExecutable(_step(job).copy(), "fp32", None)
    found = peers.results(executable)
    return list(executable.planter.sites), found
