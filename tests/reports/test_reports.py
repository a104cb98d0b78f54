import re
from pathlib import Path

import pytest
from PIL import Image

from runner.protocol.result import ON_A_SECOND_PROGRAM, Check, Placement, Result
from runner.reports import job_page, markdown, pictures, terminal, wording
from runner.reports.controls import without_controls
from runner.storage.files import atomically
from tests.support import custom, run_job

AWKWARD = "[red]<b>$\\x$|*a*"


def awkward_result():
    Image.new("RGB", (8, 8)).save(path := Path("[bold]$^$.png").absolute())
    top5 = [{"index": 0, "label": AWKWARD, "probability": 0.5}]
    return Result(
        Placement("mncore2", "onnxruntime", stand_in=True),
        AWKWARD,
        "train",
        verdict="failed",
        message="parity",
        checks={"parity": Check(False, 0.1, 0.03, AWKWARD)},
        losses=[2.0, float("nan")],
        predictions=[{"input": str(path), "top5": top5, "reference_top5": None}],
    )


def test_users_text_stays_text_and_a_failed_stand_in_is_labelled_too(capsys, tmp_path):
    result = awkward_result()
    terminal.summarize(result, tmp_path)
    printed = capsys.readouterr().out
    assert printed.count(AWKWARD) == 3
    assert "STAND-IN for mncore2" in printed.splitlines()[-1]

    assert [part for part in ("<b>", "[red]", "*a*", "$|") if part in markdown.summary(result)] == []
    pictures.draw(result, tmp_path)
    assert Path("loss.png").exists()
    assert Path("top5_0.png").exists()


@pytest.mark.parametrize("provenance", [{}, {"reference_device": "cuda:1"}])
def test_the_references_device_is_shown_if_the_result_names_it(provenance, capsys, tmp_path):
    result = awkward_result()
    result.provenance = provenance
    terminal.summarize(result, tmp_path)
    job_page.write(result, tmp_path)
    for text in (capsys.readouterr().out, (tmp_path / job_page.FILE).read_text()):
        assert ("Reference: eager PyTorch on cuda:1" in text) == bool(provenance)


LONG_NAME = "encoder.layer.11.attention.self.query.weight:momentum_buffer"
TIGHT = Check(True, median_limit=1e-4, widest_limit=1e-4, largest_error=1e-7)
WRONG = Check(False, 0.5, 0.03, f"optimizer state {LONG_NAME} is off by 0.5 of its size", largest_error=0.5)


def result_with(verdict="passed", **fields):
    evidence = "matched" if verdict == "passed" else "ran"
    return Result(Placement("torch", "torch"), "net", "train", verdict=verdict, evidence=evidence, **fields)


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "the job's own program: 0.01% for a typical tensor, 3% at most."),
        (
            {"widest_limit": 1e-4, "judged": 2, "unjudged": 0},
            ": 0.01% at most. No tensor was too noisy to judge.",
        ),
        ({"judged": 400, "unjudged": 12}, "3% at most. 12 of 412 tensors were too noisy to judge."),
        ({"notes": [ON_A_SECOND_PROGRAM]}, "not the job's own: 0.01% for a typical tensor, 3% at most."),
    ],
)
def test_the_limits_are_those_of_parity(fields, end):
    parity = Check(True, **{"median_limit": 1e-4, "widest_limit": 0.03, **fields})
    assert wording.limits(result_with(checks={"parity": parity, "layers": TIGHT})).endswith(end)


def test_a_failure_and_the_next_step_come_first_and_no_name_breaks_at_80_columns(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    checks = {"layers": TIGHT, "update": Check.not_needed("it could not fail"), "parity": WRONG}
    guesses = [{"index": 0, "label": "a-label-of-several-long-words", "probability": 0.5}]
    prediction = {"input": "a_photograph_with_a_long_name.jpg", "top5": guesses, "reference_top5": guesses}
    result = result_with("failed", checks=checks, metrics={"compile_s": 1.0}, predictions=[prediction])
    result.message = f"parity: {WRONG.reason}"
    terminal.summarize(result, tmp_path)
    printed = without_controls(capsys.readouterr().out)
    assert max(map(len, printed.splitlines())) <= 80
    assert printed.count(LONG_NAME) == 2
    assert printed.count(guesses[0]["label"]) == 2
    parts = "parity", "layers", "not needed", "only parity failed", "Next: Add locate=true", "compile_s", "a_photograph"
    assert sorted(parts, key=printed.index) == list(parts)


def test_a_failure_of_parity_is_explained_only_if_it_is_alone():
    def explained(layers):
        return " ".join(wording.diagnosis(result_with("failed", checks={"parity": WRONG, "layers": layers})))

    assert "each layer is right" in explained(TIGHT)
    assert "names no layer" in explained(Check.not_due("mode.layers=false"))
    assert explained(WRONG) == ""


def test_the_verdict_line_names_the_compiler_and_the_fallbacks():
    fallbacks = ["graph break: one reason", "graph break: another", "Erf on the CPU (2 nodes)"]
    result = result_with(config={"device": {"compiler": "aot_eager"}}, provenance={"fallbacks": fallbacks})
    assert wording.verdict_line(result) == (
        "PASSED: net train on torch with aot_eager matched eager PyTorch. "
        "Not all of the step ran on the device: graph breaks, Erf on the CPU (2 nodes)."
    )


def test_a_runs_name_begins_with_the_verdict_and_the_error_that_decided_it():
    assert wording.outcome(result_with(checks={"parity": TIGHT})) == "passed 1e-7"
    assert wording.outcome(result_with("failed", checks={"parity": TIGHT, "layers": WRONG})) == "failed 0.5"
    assert wording.outcome(result_with("failed", checks={"parity": TIGHT, "loss_decreased": WRONG})) == "failed"


def test_a_page_has_the_input_shapes_and_names_the_wrong_layer_in_its_chart():
    result = run_job(
        *custom("convnet"), "batch_size=2", "device=planted", "device.module=block.0", "device.fault=forward"
    )
    job_page.write(result, result.folder)
    page = (result.folder / job_page.FILE).read_text()
    assert "float32[2, 3, 8, 8]" in page
    assert re.findall(r'<text class="name"[^>]*>(.*)</text>', page) == ["block.0 forward"]
    assert "The device is at fault" in page


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    def write_half():
        with atomically(path) as partial:
            partial.write_text("ne")
            raise OSError("the disk is full")

    (path := tmp_path / "result.json").write_text("old")
    with pytest.raises(OSError, match="full"):
        write_half()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_value_is_set_against_a_limit_only_if_there_is_one():
    result = awkward_result()
    result.checks["repeatable"] = Check(True, 0.0, reason="the same")
    lines = markdown.summary(result).splitlines()
    assert "- repeatable passed (the same)" in lines
    assert any(line.startswith("- parity failed, 0.1 against 0.03 (") for line in lines)
