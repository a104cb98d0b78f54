"""junit.xml, in the form that Jenkins, GitLab and the actions for GitHub read."""

from collections import Counter
from datetime import datetime
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from runner.protocol.result import Result, flattened
from runner.reports import wording
from runner.reports.controls import without_controls
from runner.reports.sweep.overview import KNOWN, STAND_IN, Overview, Row

SUITE = "runner"  # the same in every build, because GitLab pairs tests by it
COMPARING_MODES = ("infer", "train", "generate")


def junit(overview: Overview) -> str:
    cases = [*map(_case, overview.rows), *map(_unreadable, overview.unreadable)]
    marks = Counter(child.tag for case in cases for child in case)
    totals = {"tests": str(len(cases)), "failures": str(marks["failure"]), "errors": str(marks["error"])}
    totals["time"] = f"{sum(_seconds(row.result) for row in overview.rows):.3f}"
    suites = Element("testsuites", totals, name=SUITE)
    suite = SubElement(suites, "testsuite", totals, name=SUITE, skipped=str(marks["skipped"]))
    if overview.started_at:
        suite.set("timestamp", overview.started_at[:19])  # the schema allows neither a fraction nor a zone
    if named := dict(flattened({"tags": overview.tags, "version": overview.versions})):
        SubElement(suite, "properties").extend(Element("property", name=name, value=x) for name, x in named.items())
    suite.extend(cases)
    ElementTree.indent(suites)
    text = without_controls(ElementTree.tostring(suites, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _case(row: Row) -> Element:
    result = row.result
    name = wording.with_remark(result.model, row.variant)
    case = Element(
        "testcase", classname=f"{result.device.requested}.{result.mode}", name=name, time=f"{_seconds(result):.3f}"
    )
    if row.outcome in (KNOWN, "skipped"):
        SubElement(case, "skipped", message=f"known failure: {result.known_failure}")
    elif row.outcome == STAND_IN or _was_not_compared(result):  # neither counts as a pass
        SubElement(case, "skipped", message=wording.verdict_line(result))
    elif result.exit_code:
        kind = "failure" if result.verdict == "failed" else "error"
        SubElement(case, kind, message=row.message or "", type=result.verdict).text = wording.verdict_line(result)
    checks = [f"{name} {check.status}: {check.reason or ''}" for name, check in result.checks.items()]
    SubElement(case, "system-out").text = "\n".join([wording.verdict_line(result), *checks, f"Folder: {row.folder}"])
    return case


def _was_not_compared(result: Result) -> bool:
    return result.verdict == "passed" and result.mode in COMPARING_MODES and result.evidence != "matched"


def _unreadable(problem: str) -> Element:
    case = Element("testcase", classname="unreadable", name=problem, time="0")
    SubElement(case, "error", message=problem, type="invalid")
    return case


def _seconds(result: Result) -> float:
    if not (result.started_at and result.finished_at):
        return 0.0
    return (datetime.fromisoformat(result.finished_at) - datetime.fromisoformat(result.started_at)).total_seconds()
