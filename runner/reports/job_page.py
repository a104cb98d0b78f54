"""A job's report.html."""

import base64
import io
import os
from pathlib import Path
from typing import Any

from runner.errors import InvalidInput
from runner.protocol.result import Provenance, Result
from runner.reports import charts, pages, quantization, wording
from runner.reports.charts import Plot, Point, Series
from runner.reports.layer_errors import ERRORS_DRAWN, Row, by_layer, worst_first
from runner.storage.files import write_text
from runner.storage.results import JOB_TEXTS, RESULT, read_tensors

FILE = "report.html"
INPUTS_SHOWN, TENSORS_SHOWN, LAYERS_SHOWN, THUMBNAIL = 6, 15, 8, 192
LINKED = (*JOB_TEXTS, "repro/repro.py", "repro/standalone/run.py")


def write(result: Result, folder: Path) -> None:
    stored = read_tensors(folder)
    rows = worst_first(stored)
    wrong: dict[tuple[str, str], Row] = {}
    for row in rows:
        if row["check"] == "layers" and row["result"] == "failed":
            wrong.setdefault((row["module"], row["phase"]), row)
    page = pages.render(
        "job",
        result=result,
        title=wording.title_in_sweep(result),
        verdict=wording.verdict_line(result),
        limits=wording.limits(result),
        diagnosis=wording.diagnosis(result),
        next_step=wording.next_step(result),
        inputs=Provenance.of(result).inputs,
        checks=wording.failures_first(result),
        reference_device=Provenance.of(result).reference_device,
        not_shown=_not_shown(result),
        wrong_layers=list(wrong.values()),
        worst=rows[:TENSORS_SHOWN],
        layers=_layers(stored),
        cost=quantization.figures(result),
        cost_plot=quantization.plot(result),
        costly_layers=quantization.layers(result)[:LAYERS_SHOWN],
        curves=list(filter(None, _curves(result))),
        predictions=[(wording.input_name(each), _thumbnail(each), each) for each in result.predictions[:INPUTS_SHOWN]],
        command=Provenance.of(result).command,
        files=[name for name in LINKED if (folder / name).exists() or name == RESULT],
    )
    write_text(folder / FILE, page)


def _not_shown(result: Result) -> list[str]:
    device = result.device
    lines = []
    if device.stand_in:
        lines.append(f"Anything about {device.requested}: {device.executed_on} stood in for it.")
    if result.exit_code and result.verdict != "failed":
        lines.append(f"Anything after the stage {result.stage}, where the job stopped.")
    for name, check in result.checks.items():
        if check.status == "not run":
            lines.append(f"{name} was not run: {check.reason}.")
        elif check.passed:
            lines += [f"{name}: {note}." for note in check.notes]
    return lines


def _layers(rows: list[Row]) -> Plot | None:
    if not (layers := by_layer(rows)):
        return None
    errors: dict[str, list[Point]] = {"forward": [], "backward": [], "wrong": []}
    limits, wrong = [], []
    for place, (name, phases) in enumerate(layers.items()):
        limits.append(Point(place, max(ERRORS_DRAWN[0], *(each.limit for each in phases.values()))))
        for phase, each in phases.items():
            label = f"{name} {phase}: {wording.number(each.error)}, limit {wording.number(each.limit)}"
            errors["wrong" if each.failed else phase].append(Point(place, each.drawn, label))
        if failed := {phase: each.drawn for phase, each in phases.items() if each.failed}:
            wrong.append(Point(place, max(failed.values()), f"{name} {' and '.join(failed)}"))
    series = [Series("limit", "limit", limits), *(Series(name, name, each, False) for name, each in errors.items())]
    names = {float(place): list(layers)[place][-30:] for place in (0, len(layers) // 2, len(layers) - 1)}
    title = "Relative error, in the order of the forward pass"
    return charts.plot(title, series, names, logarithmic=True, width=1000, named=wrong)


def _curves(result: Result) -> list[Plot | None]:
    def steps(count: int) -> dict[float, str]:
        return {1: "step 1", count: f"step {count}"}

    def evaluated(name: str) -> list[Point]:
        found = [(each["step"] or 0, value) for each in result.evaluations if (value := each.get(name)) is not None]
        return [Point(step, value, f"step {step:g}: {wording.number(value)}") for step, value in found]

    losses = [
        Series("training", "forward", charts.curve(result.losses)),
        Series("evaluation", "backward", evaluated("eval_loss")),
    ]
    sides = zip(result.loss_curves.items(), ("forward", "backward"), strict=False)
    compared = [Series(side, look, charts.curve(values)) for (side, values), look in sides]
    return [
        charts.plot("Loss", losses, steps(len(result.losses))),
        charts.plot("Top-1 accuracy", [Series("", "backward", evaluated("top1_accuracy"))], steps(len(result.losses))),
        charts.plot("Loss beside eager PyTorch", compared, steps(len(result.loss_curves.get("device", ())))),
    ]


def _thumbnail(prediction: dict[str, Any]) -> str | None:
    """As a data URL, if the input is an image that is still there."""
    if not os.path.isfile(path := str(prediction["input"])):  # noqa: PTH113  (pathlib raises on a long text)
        return None
    from runner.storage.images import thumbnail  # loading NumPy would slow down --help

    try:
        image = thumbnail(path, THUMBNAIL)
    except InvalidInput:
        return None
    image.save(jpeg := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
