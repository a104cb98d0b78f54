"""report.html, report.md, report.csv and junit.xml."""

import csv
import io
from pathlib import Path

from runner.protocol.result import Provenance
from runner.reports import markdown, pages, wording
from runner.reports.controls import without_controls
from runner.reports.markdown import bullets
from runner.reports.sweep.junit import junit
from runner.reports.sweep.overview import Heading, Overview, Row
from runner.storage.files import spreadsheet_cell, write_text
from runner.storage.results import RESULT

TIMINGS = ("compile_s", "step_ms_p50", "samples_per_s", "reference_step_ms")
METRICS = ("loss", "top1_accuracy", "top5_accuracy", "peak_rss_mb")
BESIDE_FLOAT = ("weights_mb", "float_weights_mb", "float_top1_accuracy", "float_top5_accuracy")


def write(overview: Overview) -> list[Path]:
    texts = {"report.html": pages.render("sweep", sweep=overview), "report.md": _markdown(overview)}
    texts |= {"report.csv": _csv(overview), "junit.xml": junit(overview)}
    if any(row.folder == "." and RESULT in row.files for row in overview.rows):
        del texts["report.html"]  # a single job's folder keeps the job's page
    for name, text in texts.items():
        write_text(overview.folder / name, text)
    return [overview.folder / name for name in texts]


def _markdown(overview: Overview) -> str:
    def status(model: Heading, target: Heading) -> str:
        return row.status if (row := overview.cells.get((model, target))) else ""

    matrix = [[str(model), *(status(model, target) for target in overview.targets)] for model in overview.models]
    totals = ["Passed", *map(overview.passes, overview.targets)]
    parts = [
        f"# Sweep {markdown.text(overview.folder.name)}",
        f"{overview.headline}.",
        *([markdown.text(f"From {wording.moment(overview.started_at)}.")] if overview.started_at else []),
        *bullets("Tags:", [f"{name}={value}" for name, value in overview.tags.items()]),
        *bullets("## Results that cannot be read", overview.unreadable),
        *bullets("## Known failures that now pass", [_with_reason(row) for row in overview.now_passing]),
        "## Matrix",
        markdown.table(["Model", *map(str, overview.targets)], [*matrix, totals]),
    ]
    if overview.ranking:
        parts += ["## Ranking", markdown.table(*overview.ranking_table())]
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
    ranked = {row.folder for row in overview.ranking}
    rows = [*overview.ranking, *(row for row in overview.rows if row.folder not in ranked)]
    records = [_record(row) | (_cost(row) if overview.quantized else {}) for row in rows]
    text = io.StringIO()
    csv.writer(text).writerows([*records[:1], *(map(_cell, record.values()) for record in records)])
    return text.getvalue()


def _cell(value: object) -> object:
    return spreadsheet_cell(without_controls(value)) if isinstance(value, str) else value


def _cost(row: Row) -> dict[str, object]:
    return {
        **{name: row.cost.get(name) for name in ("output_error", "top1_agreement")},
        **{name: row.result.metrics.get(name) for name in BESIDE_FLOAT},
    }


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
        **{name: result.metrics.get(name) for name in ("eval_loss", "best_top1_accuracy", "best_eval_loss")},
        **{name: row.speed_up and row.timing(name) for name in ("speed_up_low", "speed_up_high")},
        "started_at": result.started_at,
        "finished_at": result.finished_at,
        "tags": wording.variant(result.tags, list(result.tags)),
        "same_place_speed_up": row.timing("same_place_speed_up") if row.outcome == "passed" else None,
    }
