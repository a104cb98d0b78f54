"""report.html, report.md and report.csv."""

import csv
import io
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import jinja2

from runner.protocol.result import Provenance
from runner.reports import markdown, wording
from runner.reports.markdown import bullets
from runner.reports.sweep.overview import Heading, Overview, Row
from runner.storage.files import spreadsheet_cell, write_text

CURVE_POINTS, CURVE_WIDTH, CURVE_HEIGHT = 60, 100, 24
TIMINGS = ("compile_s", "step_ms_p50", "samples_per_s", "reference_step_ms")
METRICS = ("loss", "top1_accuracy", "top5_accuracy", "peak_rss_mb")


def write(overview: Overview) -> list[Path]:
    texts = {"report.html": _page(overview), "report.md": _markdown(overview), "report.csv": _csv(overview)}
    for name, text in texts.items():
        write_text(overview.folder / name, text)
    return [overview.folder / name for name in texts]


def _page(overview: Overview) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": wording.number, "curve": _curve, "known": wording.known, "path": _url_path}
    here = resources.files(__package__)
    inlined = {suffix: (here / f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")}
    return environment.from_string(inlined["html"]).render(sweep=overview, css=inlined["css"], js=inlined["js"])


def _url_path(path: str) -> str:
    return quote(path, errors="surrogateescape")


def _curve(losses: Sequence[float]) -> str:
    """The points of an SVG polyline. A long curve is drawn as the means of stretches of it."""
    finite = [loss for loss in losses if math.isfinite(loss)]
    stretch = -(-len(finite) // CURVE_POINTS) or 1
    means = [sum(part) / len(part) for part in (finite[at : at + stretch] for at in range(0, len(finite), stretch))]
    if len(means) < 2:
        return ""
    low, height = min(means), (max(means) - min(means)) or 1
    points = ((at / (len(means) - 1), 1 - (mean - low) / height) for at, mean in enumerate(means))
    return " ".join(f"{CURVE_WIDTH * x:.1f},{CURVE_HEIGHT * y:.1f}" for x, y in points)


def _markdown(overview: Overview) -> str:
    def status(model: Heading, target: Heading) -> str:
        return row.status if (row := overview.cells.get((model, target))) else ""

    matrix = [[str(model), *(status(model, target) for target in overview.targets)] for model in overview.models]
    totals = ["Passed", *map(overview.passes, overview.targets)]
    parts = [
        f"# Sweep {markdown.text(overview.folder.name)}",
        f"{overview.headline}.",
        *bullets("## Results that cannot be read", overview.unreadable),
        *bullets("## Known failures that now pass", [_with_reason(row) for row in overview.now_passing]),
        "## Matrix",
        markdown.table(["Model", *map(str, overview.targets)], [*matrix, totals]),
    ]
    if overview.causes:
        parts.append("## Failures by cause")
    for cause, rows in overview.causes:
        lines = [" ".join(filter(None, [f"{r.title}: {r.result.message}", wording.known(r.result)])) for r in rows]
        parts += bullets(f"### {markdown.text(cause)} ({len(rows)})", lines)
    parts += bullets("## Skipped", [_with_reason(row) for row in overview.skipped])
    return "\n\n".join(parts) + "\n"


def _with_reason(row: Row) -> str:
    return f"{row.title}: {row.result.known_failure}"


def _csv(overview: Overview) -> str:
    records = [_record(row) for row in overview.rows]
    text = io.StringIO()
    csv.writer(text).writerows([*records[:1], *(map(spreadsheet_cell, record.values()) for record in records)])
    return text.getvalue()


def _record(row: Row) -> dict[str, object]:
    result, parity = row.result, row.result.checks.get("parity")
    return {
        "model": result.model,
        "device": result.device.requested,
        "mode": result.mode,
        "variant": row.variant,
        "outcome": row.outcome,
        "executed_on": result.device.executed_on,
        "stand_in": str(result.device.stand_in).lower(),
        **{name: getattr(result, name) for name in ("verdict", "evidence", "stage", "message", "known_failure")},
        "parity": parity and parity.value,
        "parity_limit": parity and parity.limit,
        **{name: row.timing(name) for name in TIMINGS},
        "speed_up": row.speed_up,
        "beside_other_jobs": str(bool(Provenance.of(result).beside_other_jobs)).lower(),
        **{name: result.metrics.get(name) for name in METRICS},
        "folder": row.folder,
        "mlflow_run_id": result.mlflow_run_id,
    }
