"""The check `require`: a job passes only with the evidence that `mode.require` asks for."""

from __future__ import annotations

from runner.checks.log import CheckLog
from runner.protocol.job import Job
from runner.protocol.result import Check, missing_comparisons


def check_requirement(job: Job, checks: CheckLog, *, on_stand_in: bool = False) -> None:
    """By default, each comparison that is due must be made. A typed `matched` also needs one to be due at all."""
    if job.mode.require == "ran":
        return
    if missing := missing_comparisons(checks.checks):
        name, check = next(iter(missing.items()))
        way_out = (
            "mode.layers=false skips that check" if list(missing) == ["layers"] else "mode.require=ran accepts that"
        )
        reason = f"{name} was not run, since {str(check.reason).rstrip('.')}. So the job cannot be matched; {way_out}"
        checks.record("require", Check(False, reason=reason))
    elif job.mode.require == "matched":
        checks.record("require", _is_matched(job, checks, on_stand_in))


def _is_matched(job: Job, checks: CheckLog, on_stand_in: bool) -> Check:
    if on_stand_in:
        return Check(False, reason=f"mode.require=matched, but a stand-in ran the job, and not {job.device.name}")
    if checks.evidence == "matched":
        return Check(True, reason="the evidence is matched")
    parity = checks.checks.get("parity")
    cause = f", since {parity.reason}" if parity and parity.passed is None else ""
    return Check(False, reason=f"mode.require=matched, but the evidence is only '{checks.evidence}'{cause}")
