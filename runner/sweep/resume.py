"""Whether the verdict that a job's folder already holds still stands."""

import dataclasses
import json
import os
from pathlib import Path

from runner import events
from runner.errors import InvalidInput, JobError
from runner.files import write_text
from runner.reports.stored import read_result
from runner.result import Placement, Result
from runner.supervisor import inputs
from runner.supervisor.plan import Plan
from runner.supervisor.process import run_worker
from runner.supervisor.supervise import Assignment, Conditions, turn_on_board

_surveys: dict[str, Result] = {}


def standing_result(job: Assignment, conditions: Conditions) -> Result | None:
    try:
        earlier = read_result(job.folder / "result.json")
    except InvalidInput:
        return None
    if earlier.verdict == "interrupted" or (earlier.verdict != "passed" and job.result.config["retry_failed"]):
        return None
    if job.plan is None:
        return earlier if earlier.message == job.result.message else None
    if not inputs.unchanged(job.folder, job.plan.resolved):
        return None
    now = _survey(job.plan, job.folder, conditions)
    if now.verdict == "interrupted":
        return earlier
    if _access(now) != _access(earlier):
        # What the device itself showed is not given up for a stand-in's result, or for none.
        return earlier if _access(now) < _access(earlier) else None
    if earlier.verdict == "unavailable" and now.verdict == "unavailable":
        return earlier
    same_versions = all(now.versions.get(name, version) == version for name, version in earlier.versions.items())
    return earlier if same_versions else None


def _access(result: Result) -> int:
    """0 if the device was unavailable, 1 if a stand-in took its place, and 2 if it could be used."""
    return 0 if result.verdict == "unavailable" else 1 if result.device.stand_in else 2


def _survey(plan: Plan, folder: Path, conditions: Conditions) -> Result:
    """Ask a worker, once for each device: only it can see into a vendor's environment."""
    job = plan.job
    key = json.dumps([job.device, job.settings, job.stand_in, plan.launch], default=dataclasses.asdict)
    if key in _surveys:
        return _surveys[key]
    found, job_file = Result(Placement(job.device.name), "", ""), folder / ".survey.json"
    write_text(job_file, job.to_json())
    conditions.progress.show(f"Looking at {job.device.name}")
    try:
        with turn_on_board(plan, conditions) as has_turn:
            if has_turn:
                launch, arguments = conditions.adapt(plan.launch), ["survey", str(job_file)]
                run_worker(
                    launch, arguments, Path(os.devnull), lambda e: events.apply(e, found), conditions.interruption
                )
    except JobError as error:
        found.verdict = error.verdict
    finally:
        job_file.unlink()
    if conditions.interruption.signal:
        return dataclasses.replace(found, verdict="interrupted")
    return _surveys.setdefault(key, found)
