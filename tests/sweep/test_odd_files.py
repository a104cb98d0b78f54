"""A result.json that is damaged, and a tensors.csv that a spreadsheet has saved."""

import copy
import functools
import json
import operator
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import InvalidInput
from runner.reports.sweep import commands
from runner.storage.results import read_result, read_tensors
from tests.sweep.support import made_up, store_sweep

TIME = "2026-01-01T10:00:00+00:00"
GUESSES = [{"index": index, "label": "cat", "probability": 0.4} for index in range(2)]
FULL = made_up(
    metrics={"speed_up": 2.5, "speed_up_low": 2.4, "speed_up_high": 2.6},
    predictions=[{"input": "a", "top5": GUESSES, "reference_top5": GUESSES}],
    evaluations=[{"step": 1, "top1_accuracy": 0.5, "eval_loss": 1.0}],
    generated=[{"prompt": "a", "text": "b", "reference_text": "b"}],
    started_at=TIME,
    finished_at=TIME,
)
TENSORS = (
    "check,tensor,module,phase,result,error,limit,scale_error,scale_limit,element_error,element_limit,"
    "worst_index,worst_device,worst_reference\n"
    "layers,output,head,forward,failed,0.5,1.5e-05,0.25,0.001,2,,[0],3,2\n"
)


def places(tree, above=()):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield (*above, key)
        yield from places(tree[key], (*above, key))


def store_edited(place, value):
    """The sweeps `good` and `odd`. An ellipsis removes the field."""
    stored = json.loads(Path(store_sweep("good", [FULL]), "job 0#/result.json").read_text())
    owner = functools.reduce(operator.getitem, place[:-1], stored)
    if value is ...:
        del owner[place[-1]]
    else:
        owner[place[-1]] = copy.copy(value)
    Path("odd/job").mkdir(parents=True, exist_ok=True)
    Path("odd/job/report.html").unlink(missing_ok=True)
    Path("odd/job/result.json").write_text(json.dumps(stored))


def test_a_field_of_the_wrong_type_is_named():
    store_edited(("config", "choice"), None)
    with pytest.raises(InvalidInput, match=r"result\.json is no result: config\.choice"):
        commands.diff(["good", "odd"])


@pytest.mark.parametrize(("name", "value"), [("speed_up", 0), ("speed_up_high", ...), ("reference_step_ms", ...)])
def test_without_a_usable_speed_up_the_step_times_are_compared(name, value):
    store_edited(("metrics", name), value)
    assert commands.diff(["good", "odd"]) == 0


@settings(max_examples=30)
@given(st.data())
def test_any_odd_field_is_reported_or_refused(data):
    stored = json.loads(Path(store_sweep("good", [FULL]), "job 0#/result.json").read_text())
    store_edited(data.draw(st.sampled_from([*places(stored)])), data.draw(st.sampled_from([None, 0, "1", [], {}, ...])))
    try:
        read_result(Path("odd/job/result.json"))
    except InvalidInput:
        assert commands.report(["odd"]) == 2
    else:
        assert commands.report(["odd"]) == commands.history(["good", "odd"]) == 0
        assert commands.diff(["good", "odd"]) in (0, 1)


@pytest.mark.parametrize(
    ("delimiter", "point", "encoding"), [(",", ".", "utf-8-sig"), (";", ",", "utf-8"), ("\t", ",", "utf-16")]
)
def test_tensors_as_a_spreadsheet_saves_them(delimiter, point, encoding):
    Path("tensors.csv").write_text(TENSORS)
    clean = read_tensors(Path())
    saved = f"{TENSORS},,,\n".replace(",", delimiter).replace(".", point).replace("\n", "\r\n")
    Path("tensors.csv").write_bytes(saved.encode(encoding))
    assert read_tensors(Path()) == clean
    assert clean[0]["limit"] == "1.5e-05"


@pytest.mark.parametrize(("old", "new", "cause"), [("phase,", "", "lacks phase"), ("0.5", "01-May", "'01-May'")])
def test_tensors_that_cannot_be_read_are_named_and_the_sweep_is_still_reported(old, new, cause):
    Path(store_sweep("out", [made_up()]), "job 0#/tensors.csv").write_text(TENSORS.replace(old, new))
    assert commands.report(["out"]) == 2
    assert re.search(rf"tensors\.csv.*{cause}", Path("out/report.md").read_text())
