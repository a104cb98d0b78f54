"""The loss curve, and the first inputs with their top-5."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from runner.images import read_rgb
from runner.reports import wording
from runner.result import Result

INPUTS_DRAWN = 4
THUMBNAIL = (400, 400)


def draw(result: Result, folder: Path) -> None:
    if result.losses:
        _loss_curve(result).savefig(folder / "loss.png")
    for number, prediction in enumerate(result.predictions[:INPUTS_DRAWN]):
        if Path(prediction["input"]).is_file():
            _top5(result, prediction).savefig(folder / f"top5_{number}.png")


def _loss_curve(result: Result) -> Figure:
    figure = Figure((7, 3.5))
    axes = figure.subplots(gridspec_kw={"bottom": 0.15})
    axes.plot(result.losses, marker="o" if len(result.losses) <= 50 else "")
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title(wording.title(result), fontsize=10, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _top5(result: Result, prediction: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.2))
    photo, bars = figure.add_axes((0.01, 0.05, 0.33, 0.78)), figure.add_axes((0.55, 0.1, 0.43, 0.73))
    figure.suptitle(f"{Path(prediction['input']).name}: {wording.title(result)}", fontsize=10, parse_math=False)
    image = read_rgb(prediction["input"])
    image.thumbnail(THUMBNAIL)
    photo.imshow(image)
    photo.set_axis_off()

    top5 = prediction["top5"]
    bars.barh(range(len(top5)), [entry["probability"] for entry in top5], label=result.device.executed_on)
    bars.set_yticks(range(len(top5)), [entry["label"][:26] for entry in top5], parse_math=False)
    if reference := {entry["index"]: entry["probability"] for entry in prediction["reference_top5"] or []}:
        marks = [reference.get(entry["index"], float("nan")) for entry in top5]
        bars.plot(marks, range(len(top5)), "k|", markersize=18, label="eager PyTorch")
    bars.invert_yaxis()
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.legend(loc="lower right", markerscale=0.6)
    return figure
