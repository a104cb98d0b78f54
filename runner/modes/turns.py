"""A device and its baselines take turns, so that the machine's drift cancels in their ratios."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Iterator, Sequence

FEWEST_ROUNDS = 3  # few, because a model that needs an accelerator is slow on the host
ENOUGH_ROUNDS, ENOUGH_PRECISION = 7, 1.05  # it stops after these, if the interval's ends are within this factor
MOST_ROUNDS, BUDGET_S = 25, 1.5
WIDEST = 1.4  # the factor between the interval's ends. It is about 1.07 on a quiet machine, and up to 8 on a busy one
SHORTEST_TURN_S = 0.01  # a side's first step after the other's turn finds cold caches
PAUSE_S = 0.02  # before each turn: OpenMP's threads spin on for several milliseconds after torch's last operator


@dataclass
class Baseline:
    steps: Iterator[float]  # takes a step when it is asked for its time
    seconds: list[float] = field(default_factory=list)  # its quickest step in each round
    ratios: list[float] = field(default_factory=list)  # of those to the device's

    @property
    def interval(self) -> tuple[float, float]:
        return median_interval(self.ratios)

    @property
    def ratio(self) -> float | None:
        """None if the rounds disagree too much for any number to be trusted."""
        low, high = self.interval
        return statistics.median(self.ratios) if high <= WIDEST * low else None

    @property
    def is_precise(self) -> bool:
        low, high = self.interval
        return len(self.ratios) >= ENOUGH_ROUNDS and high <= ENOUGH_PRECISION * low


def take_turns(device: Iterator[float], baselines: Sequence[Baseline], steps: int, warmup: int) -> list[float]:
    """Fills in the baselines. Returns the times of the device's first `warmup` + `steps` steps."""
    seconds = list(itertools.islice(device, warmup))
    for baseline in baselines:
        next(baseline.steps)
    rounds, started = 0, time.perf_counter()
    while rounds < FEWEST_ROUNDS or not _is_settled(baselines, rounds, time.perf_counter() - started):
        own = _turn(device, math.ceil((warmup + steps - len(seconds)) / max(FEWEST_ROUNDS - rounds, 1)))
        seconds += own
        for baseline in baselines:
            baseline.seconds.append(min(_turn(baseline.steps, 1)))
            baseline.ratios.append(baseline.seconds[-1] / min(own))
        rounds += 1
    return seconds[: warmup + steps]


def _is_settled(baselines: Sequence[Baseline], rounds: int, elapsed: float) -> bool:
    return all(each.is_precise for each in baselines) or rounds >= MOST_ROUNDS or elapsed > BUDGET_S


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Two of the values that enclose their true median with 90% confidence, or all of them if they are too few."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    outside = max(sum(tail <= 0.05 for tail in tails) - 1, 0)
    return ordered[outside], ordered[-1 - outside]


def _turn(side: Iterator[float], fewest: int) -> list[float]:
    time.sleep(PAUSE_S)
    seconds, ends = [next(side)], time.perf_counter() + SHORTEST_TURN_S
    while len(seconds) < fewest or (seconds[0] < SHORTEST_TURN_S and time.perf_counter() < ends):
        seconds.append(next(side))
    return seconds
