"""The decision on a job that has an earlier result, given what a survey of its device finds."""

import dataclasses
from pathlib import Path

import pytest

from runner.config.schema import RunPolicy
from runner.protocol.result import Placement, Result
from runner.storage.results import read_sweep, write_result
from runner.supervisor import inputs
from runner.supervisor.supervise import ComposedJob
from runner.sweep import resume
from tests.support import plan

BOARD, STAND_IN, NOWHERE = Placement("board", "board"), Placement("board", "cpu", True), Placement("board")


def found(verdict="passed", device=BOARD, sdk="1"):
    return {
        "verdict": verdict,
        "device": device,
        "versions": {"torch": "2", **({"sdk": sdk} if device == BOARD else {})},
    }


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("plan"))
        return plan("model=linear")


@pytest.fixture
def decide(planned, monkeypatch, tmp_path):
    def run(earlier, now, *, valid=True, **changed):
        blank = Result(NOWHERE, "linear", "infer", config=planned.resolved)
        write_result(dataclasses.replace(blank, **earlier), tmp_path / "result.json")
        inputs.Inputs(planned.resolved).save(tmp_path)
        monkeypatch.setattr(resume, "_probe", lambda *_: dataclasses.replace(blank, **now))
        current = dataclasses.replace(blank, config=planned.resolved | changed)
        policy = RunPolicy(retry_failed=changed.get("retry_failed", False))
        return resume.decide(ComposedJob(tmp_path, planned if valid else None, current, policy), None)[0]

    return run


@pytest.mark.parametrize(
    ("earlier", "now", "decision"),
    [
        (found(), found(), "reuse"),
        (found("crashed"), found(), "reuse"),
        (found(), found(sdk="2"), "run"),
        (found("interrupted"), found(), "run"),
        (found("interrupted") | {"provenance": {"resumable": True}}, found(), "continue"),
        (found("interrupted") | {"provenance": {"resumable": True}}, found(sdk="2"), "run"),
        (found("invalid"), found(), "run"),
        (found(device=STAND_IN), found(device=STAND_IN), "reuse"),
        (found(device=STAND_IN), found(), "run"),
        (found("unavailable"), found("unavailable"), "reuse"),
        (found("unavailable"), found(), "run"),
        (found("crashed", NOWHERE), found(), "run"),
        (found(), found("crashed", NOWHERE), "hold"),
        (found(), found("unavailable", sdk="2"), "hold"),
        (found("failed"), found(device=STAND_IN), "hold"),
    ],
)
def test_by_what_the_device_is_now(decide, earlier, now, decision):
    assert decide(earlier, now) == decision


def test_by_the_config(decide):
    assert decide(found("failed"), found(), timeout=5) == "reuse"
    assert decide(found(), found(), seed=1) == "run"
    assert decide(found(), found(), retry_failed=True) == "reuse"
    assert decide(found("failed"), found(), retry_failed=True) == "run"
    assert decide(found("failed"), found(device=STAND_IN), retry_failed=True) == "hold"
    assert decide(found(), found(), valid=False, timeout="30m") == "hold"


def test_other_tags_run_a_finished_job_again_but_let_training_continue(decide):
    tagged = {"tags": {"compiler": "earlier"}}
    assert decide(found() | tagged, found()) == "run"
    assert decide(found("interrupted") | tagged | {"provenance": {"resumable": True}}, found()) == "continue"


def test_a_pass_under_the_rules_of_another_release_does_not_stand(decide):
    uncompared = found() | {"evidence": "ran", "versions": {"runner": "0.1.0"}}
    assert decide(uncompared, found() | {"versions": {"runner": "0.2.0"}}) == "run"


def test_a_job_that_lacked_the_vendors_environment_gives_way_to_its_twin():
    def store(name, outcome, python, seed=0):
        config = {"device": {"python": python}, "seed": seed}
        write_result(Result(model="net", mode="infer", config=config, **outcome), Path("out", name, "result.json"))

    store("current", found(), "new")
    store("mistyped", found("unavailable", NOWHERE), "nwe")
    store("old sdk", found(), "old")
    store("other seed", found(device=STAND_IN), None, seed=1)
    store("stand-in", found(device=STAND_IN), None)
    entries, _ = read_sweep(Path("out"))
    resume.retire_superseded(entries, entries[:1])
    assert [entry.folder.name for entry in read_sweep(Path("out"))[0]] == ["current", "old sdk", "other seed"]
