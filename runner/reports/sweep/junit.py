"""junit.xml, in the form that Jenkins, GitLab and the actions for GitHub read."""

import re
from datetime import datetime
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from runner.protocol.result import Result
from runner.reports import wording
from runner.reports.sweep.overview import KNOWN, STAND_IN, Overview, Row

NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit(overview: Overview) -> str:
    cases = [*map(_case, overview.rows), *map(_unreadable, overview.unreadable)]
    counts = {"tests": len(cases), "failures": _count(cases, "failure"), "errors": _count(cases, "error")}
    totals = {name: str(count) for name, count in counts.items()}
    totals["time"] = f"{sum(_seconds(row.result) for row in overview.rows):.3f}"
    suites = Element("testsuites", totals, name="runner")
    suite = SubElement(suites, "testsuite", totals, name=overview.folder.name, skipped=str(_count(cases, "skipped")))
    if overview.started_at:
        suite.set("timestamp", overview.started_at[:19])  # the schema allows neither a fraction nor a zone
    if named := {f"tags.{k}": v for k, v in overview.tags.items()} | {
        f"version.{k}": v for k, v in overview.versions.items()
    }:
        SubElement(suite, "properties").extend(Element("property", name=name, value=x) for name, x in named.items())
    suite.extend(cases)
    ElementTree.indent(suites)
    text = NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], ElementTree.tostring(suites, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _case(row: Row) -> Element:
    result = row.result
    name = f"{result.model} ({row.variant})" if row.variant else result.model
    case = Element(
        "testcase", classname=f"{result.device.requested}.{result.mode}", name=name, time=f"{_seconds(result):.3f}"
    )
    if row.outcome in (KNOWN, "skipped"):
        SubElement(case, "skipped", message=f"known failure: {result.known_failure}")
    elif row.outcome == STAND_IN:  # which never counts as a pass
        SubElement(case, "skipped", message=wording.verdict_line(result))
    elif result.exit_code:
        kind = "failure" if result.verdict == "failed" else "error"
        SubElement(case, kind, message=row.message or "", type=result.verdict).text = wording.verdict_line(result)
    checks = [f"{name} {wording.status(check)}: {check.reason or ''}" for name, check in result.checks.items()]
    SubElement(case, "system-out").text = "\n".join([wording.verdict_line(result), *checks, f"Folder: {row.folder}"])
    return case


def _unreadable(problem: str) -> Element:
    case = Element("testcase", classname="unreadable", name=problem, time="0")
    SubElement(case, "error", message=problem, type="invalid")
    return case


def _count(cases: list[Element], kind: str) -> int:
    return sum(case.find(kind) is not None for case in cases)


def _seconds(result: Result) -> float:
    if not (result.started_at and result.finished_at):
        return 0.0
    return (datetime.fromisoformat(result.finished_at) - datetime.fromisoformat(result.started_at)).total_seconds()
