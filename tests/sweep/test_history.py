"""`history`, tags and times, and what a CI system is given."""

import functools
import json
import re
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

from runner.reports.sweep import commands
from runner.reports.sweep.history import History
from runner.storage.results import read_sweep
from tests.support import PLUGINS, ROOT, command, custom
from tests.sweep.support import broken, made_up, results, store_sweep

RECIPE = re.search(r"```sh\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)[1]
OUTCOMES = {"p": made_up, "f": broken, "s": functools.partial(made_up, stand_in=True)}
OUTCOMES["r"] = functools.partial(made_up, evidence="ran")
OUTCOMES["u"] = functools.partial(broken, verdict="unavailable")
OUTCOMES["d"] = functools.partial(made_up, losses=[3.0, 1.0, 0.5])


def weeks(verdicts, commits):
    """One job. The later weeks are stored first, since only their times may give the order."""
    folders = []
    for number, (verdict, commit) in enumerate(zip(verdicts, commits, strict=True), start=1):
        tags, time = {"commit": commit} if commit != "-" else {}, f"2026-01-0{number}T10:00:00+00:00"
        folders.insert(
            0, store_sweep(f"week{number}", [OUTCOMES[verdict](tags=tags, started_at=time, finished_at=time)])
        )
    return folders


@pytest.mark.parametrize(
    ("verdicts", "commits", "state", "story"),
    [
        ("pppp", "abcd", "passing", ""),
        ("ppff", "aabb", "failing", "first failed in week3. Changed there: tags.commit from a to b."),
        ("psf", "abc", "failing", "first failed in week3. Changed there: tags.commit from a to c."),
        ("pf", "--", "failing", "first failed in week2. Changed there: no tag or version."),
        ("ff", "ab", "failing", "has failed since its first sweep, week1."),
        ("pfp", "abc", "fixed", "from a to b. It passed in week3. Changed there: tags.commit from b to c."),
        ("pf", "aa", "flaky", "its verdict changed 1 time."),
        ("pfp", "---", "flaky", "first failed in week2, and is flaky"),
        ("pfpf", "abcd", "flaky", "3 times"),
        ("ps", "ab", "regressed", "regressed in the last sweep (now a stand-in: ran on onnxruntime)."),
        ("pr", "ab", "regressed", "no longer compared"),
        ("pu", "ab", "regressed", "newly failing: unavailable"),
        ("pd", "ab", "regressed", "drifted in numerics"),
        ("pss", "abc", "no verdict", "last passed in week1, and has had no verdict since."),
        ("ss", "ab", "no verdict", ""),
    ],
)
def test_a_jobs_story(verdicts, commits, state, story):
    [job] = History(
        {Path(each).absolute(): read_sweep(Path(each).absolute())[0] for each in weeks(verdicts, commits)}
    ).jobs
    assert job.state == state
    assert story in job.story
    assert bool(story) == bool(job.story)


def test_the_first_releases_sweep_comes_first(visit):
    shutil.copytree(ROOT / "tests/stored/sweep", "old")
    assert commands.history([*weeks("pf", ["a", "<img src=x>"]), "old"]) == 0
    page = visit("history.html")
    assert page.locator("#sweeps tbody th").all_inner_texts() == ["old", "week1", "week2"]
    assert "from a to <img src=x>" in page.locator("#stories").inner_text()
    assert page.locator("img").count() == 0
    page.get_by_label("no verdict").uncheck()
    assert page.locator("#jobs tbody tr:visible").count() == 1


def test_a_folder_of_sweeps_is_taken_apart(capsys):
    for folder in weeks("ppf", "abc"):
        commands.report([shutil.move(folder, f"all/{folder}")])
    assert commands.history(["all", "--output", "site/index.html"]) == 0
    assert "1 job in 3 sweeps: 1 failing" in capsys.readouterr().out
    assert "./../all/week3/job%200%23/report.html" in Path("site/index.html").read_text()


def test_a_job_that_is_gone_from_the_last_sweep_is_a_regression_as_in_diff(capsys):
    sweeps = [store_sweep("old", [made_up("kept"), made_up("gone")]), store_sweep("new", [made_up("kept")])]
    assert (commands.diff(sweeps), commands.history(sweeps)) == (1, 0)
    assert capsys.readouterr().out.endswith("2 jobs in 2 sweeps: 1 regressed, 1 passing.\n")


def test_the_markdown_of_hundreds_of_failures_fits_into_a_comment(capsys):
    names = [f"net{number}" for number in range(300)]
    old = store_sweep("old", [*map(made_up, names), broken("mended")])
    new = store_sweep("new", [*(broken(name, "<tensor> " * 200) for name in names), made_up("mended")])
    assert commands.diff([old, new, "--format", "markdown"]) == 1
    text = capsys.readouterr().out
    assert 20_000 < len(text) < 65_536
    assert f"- and {300 - text.count('- net')} more\n\n## Newly passing (1)\n\n- mended" in text


@pytest.mark.parametrize(("sweep", "diff", "exit_code"), [(0, 0, 0), (0, 1, 1), (4, 0, 4)])
def test_the_manuals_ci_recipe_fails_if_the_sweep_or_diff_does(sweep, diff, exit_code):
    Path("sweeps/1").mkdir(parents=True)
    python = f'python() {{ echo "$3" >> calls; case $3 in -m) return {sweep};; diff) return {diff};; esac; }}'
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", f"BUILD=2\n{python}\n{RECIPE}"], check=False)
    assert (done.returncode, Path("calls").read_text().split()) == (exit_code, ["-m", "diff", "history"])


def test_diff_writes_markdown_and_json(capsys):
    new, old = weeks("pf", ["a", "*b*"])
    assert commands.diff([old, new, "--format", "json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["regressions"], found["changed"]) == (1, {"tags.commit": ["a", "*b*"]})
    assert [change["kind"] for change in found["changes"]] == ["Newly failing"]
    assert commands.diff([old, new, "--format", "markdown"]) == 1
    text = capsys.readouterr().out
    assert ("## Newly failing (1)\n\n- net train on board" in text, "*b*" in text) == (True, False)


@pytest.mark.slow
def test_tags_are_text_and_other_ones_run_a_job_again_in_its_folder(mlflow):
    sweep = ("-m", "device=cpu", "model=linear", "mode=train", "optimizer.lr=0.01,0.1", "hydra.sweep.dir=out")
    assert command(*sweep, "tags.commit=0123e45", "tags.note=a, [b]").returncode == 0
    first = results("optimizer.lr")[0.1]
    assert first["tags"] == {"commit": "0123e45", "note": "a, [b]"}
    assert datetime.fromisoformat(first["started_at"]) < datetime.fromisoformat(first["finished_at"])
    run = mlflow.get_run(first["mlflow_run_id"])
    assert run.info.run_name == "passed, not compared: linear train on cpu (optimizer.lr=0.1)"
    assert run.data.tags["commit"] == "0123e45"
    command(*sweep, "tags.commit=0123e45", "tags.note=a, [b]", "tracking=false")
    assert results("optimizer.lr")[0.1] == first
    command(*sweep, "tags.commit=next", "tracking=false")
    assert (results("optimizer.lr")[0.1]["tags"], len(list(Path("out").glob("*/result.json")))) == (
        {"commit": "next"},
        2,
    )


@pytest.mark.slow
def test_the_manuals_ci_recipe_leads_to_the_wrong_layer(visit, monkeypatch):
    jobs = ["--config-dir", str(PLUGINS), "device=faulty", *custom("convnet"), "mode=train", "tracking=false"]
    recipe = re.sub(r"device=.*(?= \|\|)", " ".join(f"'{each}'" for each in jobs) + " $FAULT", RECIPE)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    exit_codes = []
    for build, fault in enumerate(["", "device.fault=gradient device.tensor=head.weight"], start=1):
        recipe_of_build = f"BUILD={build} COMPILER_COMMIT=c{build} FAULT='{fault}'\n{recipe}"
        exit_codes.append(subprocess.run(["sh", "-c", recipe_of_build], check=False).returncode)
    assert exit_codes == [0, 1]
    assert "head" in ElementTree.parse("sweeps/2/junit.xml").find(".//failure").get("message")
    assert "Newly failing" in Path("summary.md").read_text()
    assert "first failed in 2. Changed there: tags.compiler from c1 to c2" in visit("history.html").inner_text(
        "#stories"
    )
    page = visit("sweeps/2/report.html")
    page.locator("#matrix a").click()
    assert page.locator("#wrong tbody tr").inner_text().split()[:2] == ["head", "backward"]
    assert page.locator("#layers .wrong circle").count() == 1
    repeated = subprocess.run(["sh", "-c", page.inner_text("#command")], capture_output=True, text=True, check=False)
    assert repeated.returncode == 1
    assert "head" in repeated.stdout
