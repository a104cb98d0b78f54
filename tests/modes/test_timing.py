import itertools
import math

import pytest
import torch

from runner.devices.pytorch.peak_memory import peak_bytes
from runner.modes import turns
from tests.support import REAL_TIMING, custom, matches

JOB = (*custom("with_dropout"), "mode.layers=false")


class Machine:
    """A simulated clock. After a step, a side's threads spin for a while, and the other side has to wait for them."""

    def __init__(self):
        self.now, self.spinning, self.until = 0.0, None, 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def steps(self, side, seconds, spins=0.0, factors=(1,)):
        for factor in itertools.cycle(factors):
            taken = seconds * factor + (max(self.until - self.now, 0) if self.spinning != side else 0)
            self.now += taken
            self.spinning, self.until = side, self.now + spins
            yield taken


@pytest.fixture
def machine(monkeypatch):
    for name, value in REAL_TIMING.items():
        monkeypatch.setattr(turns, name, value)
    monkeypatch.setattr(turns, "time", machine := Machine())
    return machine


@pytest.mark.parametrize("seconds", [0.0002, 0.009, 0.03, 2.0])
def test_neither_side_is_slowed_by_the_others_spinning_threads(machine, seconds):
    eager = turns.Baseline(machine.steps("eager", 3 * seconds, spins=0.007))
    own = turns.take_turns(machine.steps("device", seconds, spins=0.007), [eager], steps=10, warmup=2)
    assert own == pytest.approx([seconds] * 12)
    assert (eager.ratio, *eager.interval) == pytest.approx((3, 3, 3))


@pytest.mark.parametrize(
    ("seconds", "factors", "rounds", "ratio"),
    [
        (0.011, [1], 7, 1),  # as soon as the ratio is precise
        (0.011, [1, 1.2], 24, 1.1),  # otherwise when the time is up
        (2.0, [1], 3, 1),  # but never before the fewest
        (0.011, [1, 3], 21, None),  # and on a busy machine there is no ratio
    ],
)
def test_when_the_turns_stop(machine, seconds, factors, rounds, ratio):
    eager = turns.Baseline(machine.steps("eager", seconds, factors=factors))
    turns.take_turns(machine.steps("device", seconds), [eager], steps=0, warmup=0)
    assert (len(eager.ratios), eager.ratio) == (rounds, ratio and pytest.approx(ratio, rel=0.1))


def test_they_go_on_until_every_ratio_is_precise_or_the_most_rounds_are_taken(machine, monkeypatch):
    monkeypatch.setattr(turns, "BUDGET_S", math.inf)
    sides = [turns.Baseline(machine.steps("eager", 0.011, factors=each)) for each in ([1], [1, 1.2])]
    turns.take_turns(machine.steps("device", 0.011), sides, steps=0, warmup=0)
    assert len(sides[0].ratios) == 25


def test_a_ratio_that_is_withheld_has_a_reason(monkeypatch):
    monkeypatch.setattr(turns, "WIDEST", 0.5)
    result = matches(*JOB)
    assert not {"speed_up", "same_place_speed_up"} & result.metrics.keys()
    assert "as happens on a busy machine" in result.provenance["withheld"]


def test_in_the_same_place_eager_pytorch_has_the_devices_threads(monkeypatch):
    monkeypatch.setattr(turns, "WIDEST", math.inf)
    seen, linear = [], torch.nn.Linear.forward

    def watched(self, x):
        seen.append((torch.is_autocast_enabled("cpu"), torch.get_num_threads()))
        return linear(self, x)

    metrics = matches(*JOB).metrics
    assert metrics["same_place_speed_up"] == metrics["speed_up"]
    monkeypatch.setattr(torch.nn.Linear, "forward", watched)
    metrics = matches(*JOB, "device.threads=3").metrics
    assert metrics["same_place_step_ms"] != metrics["reference_step_ms"]
    assert (False, 3) in seen
    assert "same_place_speed_up" not in matches(*JOB, "device=cpu", "device.precision=bf16").metrics


def wasteful(model):
    model.register_forward_pre_hook(lambda *_: torch.ones(2_000_000).sum() and None)


def test_a_transform_is_measured_against_the_untransformed_model():
    metrics = matches(*JOB, "device=cpu", "device.precision=bf16", f"model.transform={__name__}.wasteful").metrics
    assert metrics["same_place_peak_mb"] < 1
    assert metrics["step_peak_mb"] == pytest.approx(8, abs=0.1)


def test_the_peak_counts_only_what_lives_at_one_time():
    assert peak_bytes(torch.device("cpu"), lambda: [len(torch.empty(1000)) for _ in range(3)]) == 4000


@pytest.mark.parametrize(("count", "ends"), [(3, (0, 2)), (7, (0, 6)), (8, (1, 6)), (25, (7, 17))])
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, ends):
    assert turns.median_interval(list(reversed(range(count)))) == ends
