from pathlib import Path

import pytest
from PIL import Image

from runner.protocol.result import Check, Placement, Result
from runner.reports import job_page, markdown, pictures, terminal, wording
from runner.storage.files import atomically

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


@pytest.mark.parametrize(
    ("widest", "end"), [(1e-4, "caught."), (1.5e-4, "caught in a typical tensor. The widest limit is 0.015%.")]
)
def test_the_sensitivity_names_the_widest_limit_if_it_is_another(widest, end):
    checks = {"layers": Check(True, median_limit=1e-4, widest_limit=widest)}
    result = Result(Placement("cpu"), "linear", "infer", evidence="matched", checks=checks)
    assert wording.sensitivity(result) == f"Sensitivity: an error of 0.01% in one layer would have been {end}"


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    def write_half():
        with atomically(path) as partial:
            partial.write_text("ne")
            raise OSError("the disk is full")

    (path := tmp_path / "result.json").write_text("old")
    with pytest.raises(OSError, match="full"):
        write_half()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
