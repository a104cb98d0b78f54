"""Taking turns between the sides of a comparison, and printing them."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks import markdown
from runner.config.plan import STEADY_MALLOC

ROOT = Path(__file__).parent.parent
SETTLE_S = 0.1  # for the other side's threads to stop spinning


def compare(work: str, unit: str, sides: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Each ratio is the first side's figure over this one's, as the median over the rounds."""
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in in_turn(sides, number):
            time.sleep(SETTLE_S)
            figures[name].append(sides[name]())
    show(work, unit, figures)


def in_turn(sides: Iterable[str], number: int) -> list[str]:
    """Every other round goes backwards, so that no side always follows the same one."""
    return list(sides)[::-1] if number % 2 else list(sides)


def show(work: str, unit: str, figures: Mapping[str, list[float]]) -> None:
    first = next(iter(figures.values()))
    for number, (name, own) in enumerate(figures.items()):
        ratio = statistics.median(theirs / ours for theirs, ours in zip(first, own, strict=True))
        figure = f"{statistics.median(own):.4g} {unit}"
        if len(own) > 1:
            figure += f" ({min(own):.4g} to {max(own):.4g})"
        cells = (work, name, figure, "") if number == 0 else ("", name, figure, f"{ratio:.2f}")
        markdown.row(*cells)


def step_ms(step: Callable[[], object], steps: int) -> Callable[[], float]:
    """The median of a few calls, after two that warm it up."""
    for _ in range(2):
        step()
    return lambda: 1000 * statistics.median(seconds(step) for _ in range(steps))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def python(*arguments: str, as_a_user: bool = False, may_fail: bool = False, root: Path = ROOT) -> str:
    """In a new process, in the working directory, with a store and a cache of that folder's own.

    `as_a_user` leaves out the benchmark's own allocator settings. `may_fail` accepts exit code 1. `root` has
    the code to run.
    """
    left_out = ("MLFLOW_TRACKING", *(STEADY_MALLOC if as_a_user else ()))
    env = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
    env |= {"PYTHONPATH": str(root), "RUNNER_CACHE_DIR": "cache"}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    accepted = (0, 1) if may_fail else (0,)
    if done.returncode not in accepted:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def job(*overrides: str) -> Any:
    """The metrics of one `python -m runner`, with its wall time as `process_s`."""
    wall = seconds(lambda: python("-m", "runner", *overrides, "hydra.run.dir=out"))
    result = json.loads(Path("out/result.json").read_text())
    return result["metrics"] | {"process_s": wall, "cache_hit": result["cache_hit"]}
