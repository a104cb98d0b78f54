"""The three reports, the page in a real browser."""

import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from runner.protocol.result import Check
from runner.reports import markdown, terminal
from runner.reports.progress import Progress
from runner.reports.sweep import commands
from runner.storage.results import read_sweep
from tests.sweep.support import broken, made_up, store_sweep

AWKWARD = "=<img src=x onerror=\"document.title='run'\">|*a*</script>[b](c)"


def no_rule(model, module, line):
    return broken(
        model, f"fx2onnx cannot export aten.lgamma in module '{module}' (forward, {model}.py:{line}): no rule"
    )


@pytest.fixture
def sweep():
    jobs = [
        made_up("resnet101", evidence="ran", metrics={"step_ms_p50": 9.0}),
        made_up("resnet18", known_failure="an old ticket"),
        made_up("resnet18", mode="infer", losses=[]),
        made_up("resnet18", "mncore2", stand_in=True),
        made_up("huge", verdict="skipped", known_failure=AWKWARD, losses=[]),
        no_rule("vit", "blocks.0", 10),
        no_rule("swin", "stem", 99),
        broken(AWKWARD, AWKWARD, "crashed", "compile"),
    ]
    assert commands.report([store_sweep("out", jobs)]) == 0
    return Path("out").absolute()


@pytest.fixture
def page(visit, sweep):
    return visit(sweep / "report.html")


def test_the_csv_keeps_text_as_text_and_gives_a_stand_in_no_times(sweep):
    with (sweep / "report.csv").open(newline="") as file:
        rows = {(row["model"], row["device"], row["mode"]): row for row in csv.DictReader(file)}
    assert rows[f"'{AWKWARD}", "board", "train"]["message"] == f"'{AWKWARD}"
    real, stand_in = (rows["resnet18", device, "train"] for device in ("board", "mncore2"))
    assert [real[name] for name in ("outcome", "step_ms_p50", "speed_up")] == ["passed", "100.0", "2.5"]
    assert [stand_in[name] for name in ("outcome", "step_ms_p50", "speed_up")] == ["stand-in", "", ""]


def test_the_markdown_has_the_matrix_and_no_markup_of_users(sweep):
    text = (sweep / "report.md").read_text()
    assert "| resnet18 | passed | passed | stand-in |" in text
    assert "| Passed | 1 of 1 | 2 of 6, 1 not compared | 0 of 1 |" in text
    assert "## Known failures that now pass\n\n- resnet18 train on board: an old ticket" in text
    assert [part for part in ("<img", "*a*", "[b]", '">|') if part in text] == []


def test_a_damaged_result_is_named_and_the_rest_is_still_reported(sweep):
    (sweep / "job 0#" / "result.json").write_text('{"format": 1')
    assert commands.report(["out"]) == 2
    assert "7 jobs" in (sweep / "report.html").read_text()
    assert "job 0#/result.json" in (sweep / "report.html").read_text()


def test_the_page_shows_users_text_as_text(page):
    assert (page.title(), page.locator("img").count()) == ("Sweep out", 0)
    assert page.locator("#matrix tbody th").first.inner_text().strip() == AWKWARD


def test_the_page_has_the_matrix_causes_curves_and_logs(page):
    cells = page.locator("#matrix tbody tr", has_text="resnet18").locator("a")
    assert [" ".join(text.split()) for text in cells.all_inner_texts()] == ["passed 2.50\xd7"] * 2 + ["stand-in"]
    patterns = cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundImage != 'none')")
    assert patterns == [False, False, True]
    cause = "2 error at export: fx2onnx cannot export aten.lgamma: no rule\n(blocks 2 of 6 models)"
    assert page.locator("summary").first.inner_text() == cause
    assert page.locator("polyline").first.get_attribute("points") == "0.0,0.0 50.0,16.0 100.0,24.0"
    link = page.locator("#matrix tr", has_text="swin").locator("a").evaluate("link => link.href")
    assert link == Path("out/job 6#/report.html").absolute().as_uri()


def test_the_page_filters_and_sorts(page):
    def shown(table):
        return [text.strip() for text in page.locator(f"#{table} tbody tr:visible th").all_inner_texts()]

    page.get_by_role("searchbox").fill("LGAMMA board")
    assert shown("jobs") == shown("matrix") == ["swin", "vit"]
    assert (page.locator("output").inner_text(), page.locator("details:visible").count()) == ("2 of 8 jobs", 1)

    page.get_by_role("searchbox").fill("resnet")
    page.get_by_label("stand-in").uncheck()
    assert shown("jobs") == ["resnet18", "resnet18", "resnet101"]
    page.get_by_role("button", name="step ms").click()
    assert shown("jobs") == ["resnet101", "resnet18", "resnet18"]
    page.get_by_role("button", name="step ms").click()
    assert shown("jobs") == ["resnet18", "resnet18", "resnet101"]


def test_the_cause_that_blocks_the_most_models_comes_first():
    one_model = [
        broken("net", "out of registers", mode=mode, device=device) for mode in ("infer", "train") for device in "ab"
    ]
    assert commands.report([store_sweep("out", [*one_model, no_rule("vit", "a", 1), no_rule("swin", "b", 2)])]) == 0
    text = Path("out/report.md").read_text()
    assert text.index("aten.lgamma") < text.index("out of registers")
    assert "blocks 2 of 3 models" in Path("out/report.html").read_text()


def test_junit_has_each_outcome_and_users_text_as_text(sweep):
    [suite] = ElementTree.parse(sweep / "junit.xml").getroot()
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["8", "0", "3", "3"]
    cases = {(case.get("classname"), case.get("name")): case for case in suite.iter("testcase")}
    assert cases["board.train", AWKWARD].find("error").get("message") == AWKWARD
    assert "STAND-IN" in cases["mncore2.train", "resnet18"].find("skipped").get("message")
    assert [child.tag for child in cases["board.train", "resnet18"]] == ["system-out"]


def test_junit_skips_a_known_failure_and_escapes_what_xml_forbids():
    jobs = [broken("a", known_failure="ticket 7"), broken("b", "\x1b[31mred\x00\x1b[2J ]]>", "failed", "check")]
    commands.report([store_sweep("out", jobs)])
    known, failed = ElementTree.parse("out/junit.xml").iter("testcase")
    assert known.find("skipped").get("message") == "known failure: ticket 7"
    assert failed.find("failure").get("message") == r"red\x00\x1b[2J ]]>"


def test_junit_names_its_suite_alike_in_each_build_and_skips_what_was_not_compared():
    jobs = [made_up("a"), made_up("b", evidence="ran"), made_up("c", mode="compile", evidence="compiled")]
    commands.report([store_sweep("build17", jobs)])
    [suite] = ElementTree.parse("build17/junit.xml").getroot()
    assert (suite.get("name"), suite.get("skipped")) == ("runner", "1")
    assert "not compared" in suite.find("testcase[@name='b']/skipped").get("message")


def test_no_report_passes_on_a_control_character(capsys):
    text = "\x1b[1;31merror\x1b[0m \x1b]0;title\x07\x1b[2J\x9b1A\rPASSED"
    old = store_sweep("old", [made_up(text)])
    new = store_sweep("new", [broken(text, text, tags={"a": text}, checks={"parity": Check(False, reason=text)})])
    commands.report([new])
    commands.history([old, new])
    for form in ("text", "markdown", "json"):
        commands.diff([old, new, "--format", form])
    terminal.summarize(read_sweep(Path(new))[0][0].result, Path(new))
    Progress().warn(text)
    files = [Path("history.html"), *Path(new).rglob("report.*"), Path(new, "junit.xml")]
    for output in (*capsys.readouterr(), *(file.read_bytes().decode() for file in files)):
        assert not re.search("[\x07\x1b\x9b]|\rPASSED", output)
        assert "error " in output


def test_markdown_mentions_nobody():
    assert markdown.text("ask @someone, #12") == "ask @&#8203;someone, &#35;&#8203;12"


def test_a_sweep_of_rates_is_ranked_everywhere(visit, capsys):
    scores = {0.1: (0.5, 1.2), 0.01: (0.9, 0.4), 0.001: (0.9, 0.3)}
    jobs = [
        made_up(
            config={"optimizer": {"lr": rate}}, metrics={"top1_accuracy": top1, "top5_accuracy": 1, "eval_loss": loss}
        )
        for rate, (top1, loss) in scores.items()
    ]
    commands.report([store_sweep("out", jobs)])
    order = ["optimizer.lr=0.001", "optimizer.lr=0.01", "optimizer.lr=0.1"]
    assert re.findall(r"\((\S+)\) +passed +[\d.]+%", capsys.readouterr().out) == order
    with Path("out/report.csv").open(newline="") as file:
        assert [(row["variant"], row["eval_loss"]) for row in csv.DictReader(file)] == list(
            zip(order, ["0.3", "0.4", "1.2"], strict=True)
        )
    page = visit("out/report.html")
    assert order[0] in page.locator("#ranking .best").inner_text()
    page.locator("#ranking").get_by_text("top-1", exact=True).click()
    assert order[2] in page.locator("#ranking tbody tr").first.inner_text()


def test_a_wide_matrix_stays_within_the_window(visit):
    commands.report([store_sweep("out", [made_up(device=f"board{number}") for number in range(40)])])
    page = visit("out/report.html")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.locator("#matrix td").last.scroll_into_view_if_needed()
    assert page.locator("#matrix tbody th").bounding_box()["x"] >= 0


def test_a_jobs_page_shows_users_text_as_text(visit):
    guess = [{"index": 0, "label": AWKWARD, "probability": None}]
    result = broken(
        AWKWARD, AWKWARD, "failed", "check", tags={"a": AWKWARD}, warnings=[AWKWARD], provenance={"command": AWKWARD}
    )
    result.predictions = [{"input": AWKWARD * 20, "top5": guess, "reference_top5": guess}]
    result.generated = [dict.fromkeys(("prompt", "text", "reference_text"), AWKWARD)]
    result.checks["layers"] = Check.not_run(AWKWARD)
    commands.report([store_sweep("out", [result])])
    page = visit("out/job 0#/report.html")
    assert page.locator("img").count() == 0
    for part in ("h1", "#verdict", "#not-shown", "#warnings", "#top5", "#generated", "#command"):
        assert AWKWARD in page.locator(part).inner_text()
