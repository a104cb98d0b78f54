"""What a job returns to a sweeper that optimizes."""

import json
import math
from pathlib import Path

import pytest

from runner.sweep import objective
from tests.support import PLUGINS, ROOT, command
from tests.sweep.support import broken, made_up, results

SEARCH = ("-m", "hydra/sweeper=interval_ends", "device=cpu", "model=linear", "mode=train", "hydra.sweep.dir=out")
WITH_SWEEPER = {"PYTHONPATH": f"{ROOT}:{PLUGINS / 'sweeper'}"}


@pytest.mark.parametrize(
    ("result", "value", "warning"),
    [
        (made_up(metrics={"loss": 0.0}), 0.0, None),
        (broken(verdict="failed", metrics={"loss": 0.1}), None, None),
        (made_up(metrics={"loss": math.nan}), None, "no value"),
        (made_up(metrics={"loss_a": 0.1}), None, "Did you mean loss_a"),
        (made_up(metrics={"loss": 0.1}, stand_in=True), None, "stand-in"),
    ],
)
def test_only_a_pass_on_the_device_returns_its_metric(result, value, warning):
    assert objective.value(result, "loss") == value
    said = objective.warning(result, "loss")
    assert warning in said if warning else said is None


def test_a_search_without_an_objective_is_refused_before_its_first_trial():
    done = command(*SEARCH, "optimizer.lr=interval(0.001,0.1)", **WITH_SWEEPER)
    assert (done.returncode, Path("out").exists()) == (2, False)
    assert "objective=loss" in done.stderr


@pytest.mark.slow
def test_the_sweeper_gets_each_trials_metric_also_when_it_resumes():
    for remark in ("[optimizer.lr=0.1]", "[from before]"):
        done = command(*SEARCH, "optimizer.lr=interval(0.001,0.1)", "objective=loss", "tracking=false", **WITH_SWEEPER)
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "2 jobs: 2 passed."), done.stderr
        assert remark in done.stderr
        losses = [results("optimizer.lr")[rate]["metrics"]["loss"] for rate in (0.001, 0.1)]
        assert json.loads(Path("returned.json").read_text()) == losses
