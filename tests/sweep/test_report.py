"""The three reports, the page in a real browser."""

import csv
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from runner.reports.sweep import commands
from tests.sweep.support import broken, made_up, store_sweep

AWKWARD = "=<img src=x onerror=\"document.title='run'\">|*a*</script>[b](c)"
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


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


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, sweep):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((sweep / "report.html").as_uri())
    assert requests == [page.url]
    yield page
    page.close()
    assert errors == []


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
    cause = "2 error at export: fx2onnx cannot export aten.lgamma: no rule (blocks 2 of 6 models)"
    assert page.locator("summary").first.inner_text() == cause
    assert page.locator("polyline").first.get_attribute("points") == "0.0,0.0 50.0,16.0 100.0,24.0"
    link = page.locator("#matrix tr", has_text="swin").locator("a").evaluate("link => link.href")
    assert link == Path("out/job 6#/worker.log").absolute().as_uri()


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
