"""The training job of a trial, and the step that it compiles."""

import functools
import shutil
from pathlib import Path

from benchmarks.faults.models import MODELS, SMALL_MODELS
from runner.checks.zero_init import zero_init_replacements
from runner.protocol.events import Event, Reporter
from runner.protocol.result import COMPARISONS, Placement, Result
from runner.step import assign
from runner.worker.main import run_to_verdict
from runner.workload import prepare
from runner.workload.base import Workload
from tests.support import plan

Overrides = tuple[str, ...]


def training_job(model: str, *, optimizer: str | None = None, seed: int = 0, steps: int = 1) -> Overrides:
    overrides, own_optimizer = (MODELS | SMALL_MODELS)[model]
    job = (*overrides, f"optimizer={optimizer or own_optimizer}", "optimizer.weight_decay=0.01", "mode=train")
    return *job, "batch_size=4", f"seed={seed}", f"mode.steps={steps}", "mode.checkpoint_every=0", "cache_dir=null"


@functools.lru_cache(2)
def workload(job: Overrides) -> Workload:
    """With the weights on which our checks compare, so that no branch is hidden from the peers either."""
    planned = plan(*job).job
    work = prepare(planned, Reporter(lambda event: None), ())
    shutil.rmtree(Path(planned.folder))
    assign(work.step.weights(), zero_init_replacements(work.step))
    return work


def failed_comparisons(result: Result) -> list[str]:
    return [name for name, check in result.checks.items() if name in COMPARISONS and check.passed is False]


def run(overrides: Overrides, *, until_caught: bool) -> tuple[Result, Path]:
    """Returns the job's result and its folder. `until_caught` ends it at the first comparison that fails."""
    job = plan(*overrides).job
    result = Result(Placement(job.device.name), job.model.name, job.mode.name)
    was_stopped = False

    def listen(event: Event) -> None:
        nonlocal was_stopped
        event.apply(result)
        if until_caught and not was_stopped and failed_comparisons(result):
            was_stopped = True
            raise KeyboardInterrupt  # which ends a job in good order

    run_to_verdict(job, Reporter(listen))
    if result.verdict == "interrupted" and not was_stopped:
        raise KeyboardInterrupt
    return result, Path(job.folder)
