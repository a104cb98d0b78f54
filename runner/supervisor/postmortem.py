"""The verdict on a worker that gave none."""

import signal

from runner.result import Crash, Result
from runner.supervisor.process import Ending

TAIL_LINES = 20
DUMP_START, DUMP_END = "Fatal Python error:", "\nExtension modules:"


def record_death(result: Result, ending: Ending, timeout: float | None) -> None:
    before, start, dump = ending.stderr.partition(DUMP_START)
    tail = before.splitlines()[-TAIL_LINES:]
    killed_by = _signal_name(-ending.returncode) if ending.returncode and ending.returncode < 0 else None
    stack = (start + dump.partition(DUMP_END)[0]).strip()
    result.crash = Crash(killed_by, None if killed_by else ending.returncode, stack, tail)
    if ending.cause == "timeout":
        result.verdict, result.message = "timeout", f"no verdict after timeout={timeout:g} s"
        return
    how = f"was killed by {killed_by}" if killed_by else f"exited with status {ending.returncode} before its verdict"
    if ending.returncode is None:
        how = "ended before its verdict"
    if killed_by == "SIGKILL":
        how += ", which often means that memory ran out: lower batch_size, or ask for more"
    last_words = next((line.strip() for line in reversed(tail) if line.strip()), None)
    result.verdict = "crashed"
    result.message = f"the worker {how}" + (f"; its last words: {last_words[:200]}" if last_words else "")


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
