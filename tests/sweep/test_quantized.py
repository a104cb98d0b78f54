"""What a quantized format costs, in the reports of a job and of a sweep."""

import csv
import json
import math
import re
from pathlib import Path

import pytest

from runner.reports import markdown, terminal
from runner.reports.sweep import commands
from runner.storage.results import read_result
from runner.tracking.job_run import Tracker
from tests.sweep.support import made_up, store_sweep

AWKWARD = "<img src=x>[red]*a*"
LAYERS = [{"module": name, "error": error} for name, error in [(AWKWARD, 0.04), ("", 0.02), ("fc", 1e-4), ("stem", 0)]]


def job(recipe=None, top1=None, size=40.0, error=0.05, agreement=0.9, data="images", layers=LAYERS):
    metrics = {"weights_mb": size, "step_ms_p50": 2.5 * size}
    metrics |= {} if top1 is None else {"top1_accuracy": top1}
    result = made_up(mode="infer", losses=[], config={"model": {"quantize": recipe}}, metrics=metrics)
    result.config["choice"]["data"] = data
    if recipe:
        result.metrics |= {"float_weights_mb": 40.0} | ({} if top1 is None else {"float_top1_accuracy": 0.8})
        result.quantization = {"output_error": error, "top1_agreement": agreement, "layers": layers}
    return result


def report(*jobs):
    assert commands.report([store_sweep("out", jobs)]) == 0


def cells(page, table):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(f"{table} tr").all()]


def csv_rows():
    with Path("out/report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_jobs_summary_has_the_cost_and_the_worst_layers(capsys, tmp_path):
    terminal.summarize(result := job("int8", top1=0.78, size=10.0), tmp_path)
    cost = (
        "Cost of quantization: output error 5%, top-1 agreement 90.0%, top-1 accuracy 78.0% (float 80.0%), "
        "weights 10 MB (float 40 MB)."
    )
    assert f"{cost}\nLayers that lose most: {AWKWARD} 4%, (model) 2%, fc 0.01%.\n" in capsys.readouterr().out
    assert cost in markdown.summary(result)
    assert "<img" not in markdown.summary(result)


def test_a_jobs_summary_leaves_out_what_was_not_measured(capsys, tmp_path):
    terminal.summarize(job("int8", size=10.0, agreement=None, layers=[]), tmp_path)
    assert "Cost of quantization: output error 5%, weights 10 MB (float 40 MB).\n\n" in capsys.readouterr().out


def test_a_jobs_page_has_the_figures_and_plots_the_layers(visit):
    report(job("int8", top1=0.78, size=10.0))
    page = visit("out/job 0#/report.html")
    assert cells(page, "#cost-figures tbody") == [
        ["output error", "5%", ""],
        ["top-1 agreement", "90.0%", ""],
        ["top-1 accuracy", "78.0%", "80.0%"],
        ["weights", "10 MB", "40 MB"],
    ]
    dots = page.locator("#cost circle")
    assert dots.all_text_contents() == [f"{AWKWARD} 4%", "(model) 2%", "fc 0.01%", "stem 0%"]
    assert [float(dot.get_attribute("cy")) for dot in dots.all()] == [0, 95, 189.5, 190]
    assert cells(page, "#cost-layers tbody")[0] == [AWKWARD, "4%"]
    assert page.locator("img").count() == 0


def test_a_sweep_of_recipes_has_accuracy_size_and_speed_everywhere(visit, capsys):
    report(job("int4_weights", 0.5, 5.0, error=0.4), job("int8", 0.78, 10.0), job(top1=0.8))
    table = [
        ["job", "verdict", "top-1", "output error", "weights MB", "step ms", "speed-up"],
        ["net infer on board", "passed", "80.0%", "", "40", "100", "2.5\xd7"],
        ["net infer on board (model.quantize=int8)", "passed", "78.0%", "5%", "10", "25", "10\xd7"],
        ["net infer on board (model.quantize=int4_weights)", "passed", "50.0%", "40%", "5", "12.5", "20\xd7"],
    ]
    assert cells(visit("out/report.html"), "#ranking") == table
    assert markdown.table(table[0], table[1:]) in Path("out/report.md").read_text()
    assert re.search(r"int8\) +passed +78.0% +5% +10 +25 +10\xd7", capsys.readouterr().out)
    names = "output_error", "top1_agreement", "weights_mb", "float_weights_mb", "float_top1_accuracy"
    assert [csv_rows()[1][name] for name in names] == ["0.05", "0.9", "10.0", "40.0", "0.8"]


@pytest.mark.parametrize("fields", [{}, {"top1": 0.0, "data": "synthetic"}])
def test_without_the_users_labels_a_sweep_has_the_agreement(fields, visit):
    other_model = made_up("other", mode="infer", metrics={"weights_mb": 1.0})
    report(job("fp8", error=0.2, agreement=0.5, **fields), job("int8", **fields), job(**fields), other_model)
    shown = [row[2:4] for row in cells(visit("out/report.html"), "#ranking")]
    assert shown == [["top-1 agreement", "output error"], ["", ""], ["90.0%", "5%"], ["50.0%", "20%"]]


def test_results_from_before_quantization_are_reported_as_before():
    store_sweep("out", [job(top1=0.8)])
    fields = json.loads((path := Path("out/job 0#/result.json")).read_text())
    del fields["quantization"]
    path.write_text(json.dumps(fields))
    assert commands.report(["out"]) == 0
    assert "| job | verdict | top-1 | top-5 | evaluation loss |\n" in Path("out/report.md").read_text()
    assert list(csv_rows()[0])[-1] == "same_place_speed_up"
    assert "Cost of" not in Path("out/job 0#/report.html").read_text()


def test_an_error_that_is_not_finite_is_read_back_and_ranked_last():
    report(job("fp8", error=math.nan, layers=[{"module": "fc", "error": math.inf}]), job("int8"))
    assert 'fc</td><td class="number">not finite' in Path("out/job 0#/report.html").read_text()
    assert [row["variant"] for row in csv_rows()] == ["model.quantize=int8", "model.quantize=fp8"]


def test_a_stored_cost_becomes_metrics_in_mlflow(mlflow, tmp_path):
    store_sweep("out", [stored := job("int8")])
    result = read_result(Path("out/job 0#/result.json"))
    assert result.quantization == stored.quantization
    assert Tracker(result, tmp_path).finish() is None
    run = mlflow.get_run(result.mlflow_run_id)
    assert run.data.metrics["output_error"] == 0.05
    assert run.data.metrics["top1_agreement"] == 0.9
    assert json.loads(Path(run.info.artifact_uri, "quantization.json").read_text())["data"][0] == [AWKWARD, "0.04"]
