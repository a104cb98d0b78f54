import pytest

from runner.modes import timing
from tests.support import REAL_TIMING


class Machine:
    """A simulated clock. After a step, a side's threads spin for a while, and the other side has to wait for them."""

    def __init__(self):
        self.now, self.spinning, self.until = 0.0, None, 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def steps(self, side, seconds, spins):
        while True:
            taken = seconds + (max(self.until - self.now, 0) if self.spinning != side else 0)
            self.now += taken
            self.spinning, self.until = side, self.now + spins
            yield taken


@pytest.mark.parametrize("seconds", [0.0002, 0.009, 0.03, 2.0])
def test_neither_side_is_slowed_by_the_others_spinning_threads(monkeypatch, seconds):
    for name, value in REAL_TIMING.items():
        monkeypatch.setattr(timing, name, value)
    monkeypatch.setattr(timing, "time", machine := Machine())
    device, eager = machine.steps("device", seconds, spins=0.007), machine.steps("eager", 3 * seconds, spins=0.007)
    own, metrics = timing.take_turns(device, eager, steps=10, warmup=2)
    assert own == pytest.approx([seconds] * 12)
    speed_ups = dict.fromkeys(("speed_up", "speed_up_low", "speed_up_high"), 3)
    assert metrics == pytest.approx({"reference_step_ms": 3000 * seconds, **speed_ups})


@pytest.mark.parametrize(("count", "ends"), [(3, (0, 2)), (7, (0, 6)), (8, (1, 6)), (25, (7, 17))])
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, ends):
    assert timing.median_interval(list(reversed(range(count)))) == ends
