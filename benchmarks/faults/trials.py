"""Running a whole training job on a device with one fault, or with none."""

import functools
import gc
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults import jobs, peers
from benchmarks.faults.groups import GROUPS, AnyFault, AnyKind
from runner.checks.blame import OUTSIDE
from runner.devices.deterministic import without_randomness
from runner.protocol.result import TENSORS, Result, missing_comparisons
from runner.storage.results import read_tensors

OURS, PARITY = "`runner`", "its `parity` alone"


@dataclass(frozen=True)
class Case:
    """It is the same in each format."""

    group: str
    model: str
    kind: AnyKind | None  # None is the correct device
    seed: int

    def __str__(self) -> str:
        return f"{self.model}, {self.kind.name if self.kind else 'correct'} #{self.seed}"


@dataclass(frozen=True)
class Outcome:
    arithmetic: str
    case: Case
    fault: AnyFault | None
    failed: list[str]  # our comparisons
    accusing_peers: list[str]
    named: list[tuple[str, str]]  # the modules that our checks blame, with the phase
    problem: str | None  # why the trial is an error, and counts neither as caught nor as missed
    seconds: float  # of CPU time

    @property
    def accusers(self) -> list[str]:
        """The rules that fail the device."""
        ours = [OURS] if self.failed else []
        if "parity" in self.failed:
            ours.append(PARITY)
        return ours + self.accusing_peers

    @property
    def at_the_right_layer(self) -> bool:
        return self.fault is not None and self.fault.site[:2] in self.named

    @property
    def at_that_layer_alone(self) -> bool:
        return self.at_the_right_layer and len({module for module, _ in self.named}) == 1

    def __str__(self) -> str:
        parts = [f"fails {', '.join(self.failed)}" if self.failed else "no comparison fails"]
        if self.named:
            parts.append("blames " + ", ".join(f"{module or 'the model'} {phase}" for module, phase in self.named[:3]))
        if self.problem:
            parts.append(f"ERROR: {self.problem}")
        place = f", in {GROUPS[self.case.group].place(self.fault)}" if self.fault else ""
        return f"{self.arithmetic}, {self.case}{place}: {'; '.join(parts)} ({self.seconds:.1f} s)"


def start_worker() -> None:
    gc.freeze()  # or each full collection walks through torch and timm


@functools.cache
def fault_of(case: Case) -> AnyFault | None:
    """Also None if the model has no site at which this kind of fault would change anything."""
    return GROUPS[case.group].choose_fault(case.model, case.kind, case.seed) if case.kind else None


def run_trial(trial: tuple[str, Case], *, with_peers: bool, until_caught: bool) -> Outcome | None:
    """None if the model has no site for the fault."""
    (arithmetic, case), started = trial, time.process_time()
    group, fault = GROUPS[case.group], fault_of(case)
    if case.kind and not fault:
        return None
    job = group.job(case.model, fault, case.seed)
    accusing = []
    if with_peers:
        calm = without_randomness(jobs.workload(job).step)  # the peers compare with dropout off, as they must
        actual = peers.results(group.for_peers(calm, arithmetic, fault))
        accusing = peers.accusing(actual, _references(job, arithmetic))
    device = (*group.device(fault), f"device.arithmetic={arithmetic}")
    result, folder = jobs.run((*job, *device), until_caught=until_caught)
    named, problem = _blamed(folder), _problem(result)
    if fault and not problem:
        problem = group.why_void(case.model, fault, arithmetic, None if result.verdict == "interrupted" else folder)
    shutil.rmtree(folder)
    failed, seconds = jobs.failed_comparisons(result), time.process_time() - started
    return Outcome(arithmetic, case, fault, failed, accusing, named, problem, seconds)


def _blamed(folder: Path) -> list[tuple[str, str]]:
    rows = read_tensors(folder) if (folder / TENSORS).exists() else []
    wrong = [row for row in rows if row["result"] == "failed" and row["phase"]]
    return sorted({("" if row["module"] == OUTSIDE else row["module"], row["phase"]) for row in wrong})


def _problem(result: Result) -> str | None:
    if result.verdict not in ("passed", "failed", "interrupted"):  # the last is by `until_caught`
        return f"{result.verdict}: {result.message}"
    if jobs.failed_comparisons(result):  # a wrong device may well keep a later check from running
        return None
    missing = missing_comparisons(result.checks)
    return ". ".join(f"{name} was not run: {check.reason}" for name, check in missing.items()) or None


@functools.lru_cache(2)
def _references(job: jobs.Overrides, arithmetic: str) -> peers.References:
    return peers.References.of(without_randomness(jobs.workload(job).step), arithmetic)
