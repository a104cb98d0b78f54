import dataclasses
from pathlib import Path

import pytest

from runner.errors import InvalidInput
from runner.protocol.result import Check, Placement
from runner.reports.sweep import commands
from tests.sweep.support import broken, made_up, store_sweep

SLOW = {"step_ms_p50": 200.0, "step_ms_p90": 202.0}
UNAVAILABLE = dataclasses.replace(broken(verdict="unavailable"), device=Placement("board"))


def guessing(probability, index=0):
    top5 = [{"index": index, "label": "cat", "probability": probability}]
    return made_up(mode="infer", losses=[], predictions=[{"input": "cat.jpg", "top5": top5, "reference_top5": None}])


@pytest.fixture
def diff(capsys):
    def run(old, new, *options):
        exit_code = commands.diff([store_sweep("old", old), store_sweep("new", new), *options])
        return exit_code, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("old", "new", "heading", "exit_code"),
    [
        (made_up(), broken(), "Newly failing", 1),
        (made_up(), broken(known_failure="ticket"), "Newly failing", 0),
        (made_up(), UNAVAILABLE, "Newly failing", 1),
        (broken(), made_up(), "Newly passing", 0),
        (broken(), broken(verdict="crashed"), "Failing differently", 0),
        (made_up(), made_up(verdict="skipped", known_failure="slow"), "Missing", 0),
        (made_up(), made_up(stand_in=True), "Now a stand-in", 1),
        (broken(), made_up(stand_in=True), "Now a stand-in", 1),
        (UNAVAILABLE, made_up(stand_in=True), "New", 0),
        (made_up(stand_in=True), made_up(), "Newly passing", 0),
        (made_up(stand_in=True), broken(), "New", 0),
        (made_up(stand_in=True), broken(stand_in=True), "Newly failing", 1),
        (made_up(), made_up(evidence="ran", checks={"parity": Check.not_run("blind")}), "No longer compared", 1),
        (made_up(), made_up(evidence="lowered", checks={}, losses=[]), "No longer compared", 1),
        (made_up(), made_up(losses=[2.01, 1.0, 0.5]), "Drifted in numerics", 1),
        (made_up(), made_up(losses=[2.0, 1.0, 0.9]), "Drifted in numerics", 1),
        (made_up(), made_up(checks={"parity": Check(True, 0.02, 0.03)}), "Drifted in numerics", 1),
        (guessing(0.9), guessing(0.89), "Drifted in numerics", 1),
        (guessing(0.9), guessing(0.9, index=1), "Drifted in numerics", 1),
        (made_up(metrics={"top1_accuracy": 0.9}), made_up(metrics={"top1_accuracy": 0.8}), "Drifted in numerics", 1),
        (made_up(metrics={"eval_loss": 0.2}), made_up(metrics={"eval_loss": 3}), "Drifted in numerics", 1),
        (*(made_up(mode="infer", metrics={"loss": loss}) for loss in (1, 1.1)), "Drifted in numerics", 1),
        (made_up(), made_up(losses=[3.0], config={"data": {"workers": 2}}), "Drifted in numerics", 1),
        (made_up(), made_up(losses=[3.0], config={"seed": 1}), "Drifted in numerics", 0),
        (made_up(), made_up(metrics=SLOW), "Slower", 1),
        (made_up(), made_up(metrics=SLOW, provenance={"beside_other_jobs": True}), "Slower", 0),
        (made_up(), made_up(metrics=SLOW, provenance={"timed_steps": 1}), "Slower", 0),
    ],
)
def test_a_change_is_listed_and_only_a_regression_exits_1(diff, old, new, heading, exit_code):
    found, printed = diff([old], [new])
    assert [line for line in printed.splitlines() if line.endswith("(1)")] == [f"{heading} (1)"]
    assert found == exit_code


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (broken(), broken(message="another line number")),
        (made_up(checks={"update": Check(True)}), made_up(checks={"update": Check.not_needed("torch's own")})),
        (made_up(), made_up(losses=[2.0001, 1.05, 0.45], metrics={"step_ms_p50": 115.0})),
        (made_up(metrics={"step_ms_p90": 140.0}), made_up(metrics=SLOW)),
        (made_up(stand_in=True), made_up(stand_in=True, metrics=SLOW)),
        (guessing(0.9), guessing(0.900001)),
        (made_up(config={"timeout": 1}), made_up(config={"timeout": 2})),
    ],
)
def test_noise_is_no_change(diff, old, new):
    assert diff([old], [new]) == (0, "0 regressions; 1 job in both.\n")


def test_other_weights_or_hardware_are_warned_of_and_excuse_what_they_explain(diff):
    other = made_up(
        losses=[3.0], metrics=SLOW, provenance={"hardware": "b", "weights": {"source": "a file", "sha256": "2"}}
    )
    exit_code, printed = diff([made_up()], [other])
    assert exit_code == 0
    for words in ("warning: not the same weights", "warning: not the same hardware", "not counted: other weights"):
        assert words in printed


@pytest.mark.parametrize(("options", "exit_code"), [((), 0), (("--noise=0.1",), 1)])
def test_a_slowdown_within_the_machines_noise_is_listed_but_not_counted(diff, options, exit_code):
    found, printed = diff([made_up()], [made_up(metrics={"step_ms_p50": 150.0})], *options)
    assert found == exit_code
    assert "Slower (1)" in printed


def test_a_key_that_one_side_lacks_is_warned_of(diff):
    _, printed = diff([made_up()], [made_up(config={"device": {"options": {"fast_math": 1}}})])
    assert "warning: not the same device.options.fast_math" in printed


def test_jobs_are_paired_by_what_varies_in_a_sweep_even_if_the_sdk_moved(diff):
    def job(make, exporter, sdk):
        return make(config={"mode": {"exporter": exporter}, "device": {"python": sdk}})

    exit_code, printed = diff(
        [job(made_up, "legacy", "0.8"), job(broken, "fx2onnx", "0.8")], [job(broken, "fx2onnx", "0.9")]
    )
    assert exit_code == 1
    assert "Missing (1)\n  net train on board (mode.exporter=legacy): was passed" in printed
    assert "1 regression; 1 job in both." in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "cannot read the result"), ('{"format": 2}', "from a newer runner"), (None, "there is no result.json")],
)
def test_a_sweep_that_cannot_be_read_is_never_taken_for_a_clean_one(content, message):
    Path("new/job").mkdir(parents=True)
    if content:
        Path("new/job/result.json").write_text(content)
    with pytest.raises(InvalidInput, match=message):
        commands.diff([store_sweep("old", [made_up()]), "new"])


@pytest.mark.parametrize(
    "fields", [{"predictions": [{}]}, {"predictions": [{"input": "a", "top5": []}]}, {"profile": [{}]}]
)
def test_a_result_with_malformed_rows_is_named(diff, fields):
    with pytest.raises(InvalidInput, match=r"new.*result\.json"):
        diff([guessing(0.5)], [made_up(mode="infer", **fields)])


def paired(speed_up, spread=1.02, step_ms=100.0, **fields):
    interval = {"speed_up": speed_up, "speed_up_low": speed_up / spread, "speed_up_high": speed_up * spread}
    times = {"step_ms_p50": step_ms, "step_ms_p90": step_ms, "reference_step_ms": speed_up * step_ms}
    return made_up(metrics=interval | times, **fields)


@pytest.mark.parametrize(
    ("new", "exit_code"),
    [
        (paired(2 / 1.25), 1),
        (paired(2 / 1.1), 0),
        (paired(2 / 1.25, spread=1.3), 0),  # on a busy machine
        (paired(2, step_ms=300.0), 0),  # the whole machine is slower
        (paired(1, versions={"torch": "faster"}), 0),
        (paired(1.2, provenance={"reference_device": "cuda"}), 0),
    ],
)
def test_speed_is_judged_by_the_ratio_to_eager_pytorch(diff, new, exit_code):
    assert diff([paired(2)], [new])[0] == exit_code


def on_a_gpu(over_the_host, in_place=None):
    result = paired(over_the_host, provenance={"accelerator": "a GPU"})
    if in_place:
        own = paired(in_place).metrics
        result.metrics |= {f"same_place_{name}": own[name] for name in own if name.startswith("speed_up")}
        result.metrics["same_place_step_ms"] = own["reference_step_ms"]
    return result


@pytest.mark.parametrize(
    ("old", "new", "exit_code"),
    [
        (on_a_gpu(50, 2), on_a_gpu(35, 2), 0),  # the host has become faster
        (on_a_gpu(50, 2), on_a_gpu(50, 2 / 1.25), 1),
        (on_a_gpu(50), on_a_gpu(35), 0),
    ],
)
def test_an_accelerator_is_not_judged_by_the_hosts_speed(diff, old, new, exit_code):
    assert diff([old], [new])[0] == exit_code


@pytest.mark.parametrize(("step_ms", "exit_code"), [(9.0, 0), (90.0, 1)])
def test_after_a_run_on_a_busy_machine_speed_is_judged_by_the_step_time(diff, step_ms, exit_code):
    assert diff([paired(24, step_ms=30.0)], [paired(2.9, step_ms=step_ms)])[0] == exit_code


@pytest.mark.parametrize(("score", "exit_code"), [(-3.0001, 0), (-3.5, 1)])
def test_a_regression_heads_score_can_drift(diff, score, exit_code):
    old, new = guessing(None), guessing(None)
    old.predictions[0]["top5"][0]["score"], new.predictions[0]["top5"][0]["score"] = -3.0, score
    assert diff([old], [new])[0] == exit_code
