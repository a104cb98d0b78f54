"""Whether the result in a job's folder is still valid, or the job must run again."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Literal

from runner.config.plan import Plan
from runner.errors import InvalidInput
from runner.protocol.result import Placement, Provenance, Result, decisive_settings
from runner.storage.results import RESULT, Entry, read_result
from runner.supervisor import inputs
from runner.supervisor.supervise import ComposedJob, JobContext, run_worker_task

# `hold`: the job cannot run now, and its earlier result is kept for when that can be confirmed.
# `continue`: it runs again, from the checkpoint that it saved when it was interrupted.
Decision = Literal["run", "continue", "reuse", "hold"]
ENVIRONMENT_KEYS = ("device.python", "device.activate")

_probes: dict[str, Result] = {}


def decide(job: ComposedJob, context: JobContext) -> tuple[Decision, Result]:
    """What to do with the job, and the result that goes with that."""
    try:
        earlier = read_result(job.folder / RESULT)
    except InvalidInput:
        return "run", job.result
    same_job = decisive_settings(earlier.asked_config) == decisive_settings(job.result.config)
    # What makes a job invalid, such as a module or a download that is missing, leaves no trace to compare.
    can_continue = earlier.verdict == "interrupted" and Provenance.of(earlier).resumable and job.plan
    if not same_job or (earlier.verdict in ("interrupted", "invalid") and not can_continue):
        return "run", job.result
    if job.plan is None:
        return "hold", job.result

    now = _probe(job.plan, context)
    if now.verdict == "interrupted" or (_on_device(earlier) and not (now.verdict == "passed" and _on_device(now))):
        verdict = "unavailable" if now.verdict == "passed" else now.verdict
        message = f"its earlier verdict ({earlier.verdict}) cannot be confirmed: {now.message or 'the device is gone'}"
        return "hold", dataclasses.replace(job.result, verdict=verdict, message=message)
    stands = (
        not job.policy.rerun
        and (earlier.verdict in ("passed", "interrupted") or not job.policy.retry_failed)
        and earlier.device == now.device
        and (earlier.verdict == "unavailable") == (now.verdict == "unavailable")
        and earlier.versions.items() <= now.versions.items()
        and inputs.unchanged(job.folder, job.plan.resolved, job.plan.path_keys)
    )
    if stands and can_continue:
        return "continue", job.result
    # A tag may name what no version shows, such as the compiler's commit. A job that continues is checked anew anyway.
    return ("reuse", earlier) if stands and earlier.tags == job.result.tags else ("run", job.result)


def retire_superseded(in_folder: Sequence[Entry], current: Sequence[Entry]) -> None:
    """Setting up a vendor's environment changes the config, so the jobs that lacked it have folders of their own."""

    def work(entry: Entry) -> str:
        return json.dumps({key: x for key, x in entry.settings.items() if key not in ENVIRONMENT_KEYS}, sort_keys=True)

    redone = set(map(work, current))
    folders = {entry.folder for entry in current}
    for entry in in_folder:
        if entry.has_result and entry.folder not in folders and not _on_device(entry.result) and work(entry) in redone:
            entry.file.rename(entry.folder / "superseded.json")


def _on_device(result: Result) -> bool:
    return result.device.executed_on is not None and not result.device.stand_in and result.verdict != "unavailable"


def _probe(plan: Plan, context: JobContext) -> Result:
    """Ask a worker, once for each device: only it can see into a vendor's environment."""
    job = plan.job
    key = json.dumps([job.device, job.settings, job.stand_in, job.libraries, plan.launch], default=dataclasses.asdict)
    if key not in _probes:
        found = _probes[key] = Result(Placement(job.device.name), "", "")
        context.progress.show(f"Probing {job.device.name}")
        run_worker_task("probe_environment", plan, found, context, lambda event: event.apply(found))
    return _probes[key]
