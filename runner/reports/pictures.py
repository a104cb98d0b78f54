"""The loss curve, the error of each layer, and the first inputs with their top-5."""

import functools
import importlib.resources
import math
import os
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from runner.errors import printable
from runner.protocol.result import Result
from runner.reports import wording
from runner.reports.layer_errors import Row, by_layer
from runner.storage.files import atomically
from runner.storage.images import thumbnail

INPUTS_DRAWN = 4
CANVAS, PHOTO = (820, 290), 230
MARGIN, ROW, BARS_LEFT, BAR_LENGTH, BAR_HEIGHT = 12, 40, 460, 280, 24
COMPARISON = "loss_curves.png"
BLUE, ORANGE, RED = "#3b7dc4", "#d98a1f", "#c62828"
LAYERS_NAMED = 40


def draw(result: Result, folder: Path) -> None:
    if result.losses:
        _draw_curves(result, {"": result.losses}, folder / "loss.png")
    for number, prediction in enumerate(result.predictions[:INPUTS_DRAWN]):
        if os.path.isfile(prediction["input"]):  # noqa: PTH113  (pathlib raises on a long text)
            _top5(result, prediction).save(folder / f"top5_{number}.png", compress_level=1)


def draw_comparison(result: Result, folder: Path) -> None:
    """Draw the two loss curves of `mode.compare_steps`."""
    names = {"device": str(result.device.executed_on), "reference": "eager PyTorch"}
    with atomically(folder / COMPARISON) as partial:
        _draw_curves(result, {names[side]: losses for side, losses in result.loss_curves.items()}, partial)


def draw_layers(result: Result, rows: list[Row], folder: Path) -> None:
    if not (layers := by_layer(rows)):
        return
    from matplotlib.figure import Figure

    figure = Figure((11, 5.5))
    axes = figure.subplots(gridspec_kw={"left": 0.08, "right": 0.98, "top": 0.93, "bottom": 0.32})
    wrong: dict[int, float] = {}
    for phase, colour in (("forward", BLUE), ("backward", ORANGE)):
        found = {place: phases[phase] for place, phases in enumerate(layers.values()) if phase in phases}
        errors = {place: each.drawn for place, each in found.items()}
        if found:
            axes.plot([*errors], [*errors.values()], ".", color=colour, label=f"{phase} error")
            axes.plot([*found], [each.limit for each in found.values()], "_", color=colour, label="its limit")
        wrong |= {place: errors[place] for place, each in found.items() if each.failed}
    if wrong:
        axes.plot([*wrong], [*wrong.values()], "o", color=RED, fillstyle="none", markersize=11, label="failed")
    # The wrong layers are named, and as many others as fit beside them.
    names = list(layers)
    gap = math.ceil(len(names) / LAYERS_NAMED)
    named: set[int] = set()
    for place in [*wrong, *range(len(names))]:
        if all(abs(place - other) >= gap for other in named):
            named.add(place)
    axes.set_xticks(sorted(named), [names[place][-32:] for place in sorted(named)], parse_math=False)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.set(yscale="log", ylabel="relative L2 error")
    axes.yaxis.set_major_formatter("{x:g}")  # the default loads a typesetter
    axes.minorticks_off()
    axes.set_title(wording.title(result), fontsize=10, parse_math=False, loc="left")
    figure.legend(loc="upper right", ncols=5, fontsize=8, frameon=False)
    figure.savefig(folder / "layers.png", pil_kwargs={"compress_level": 1})


def _draw_curves(result: Result, curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure  # it takes a second to import
    from matplotlib.ticker import MaxNLocator

    figure = Figure((7, 3.5))
    axes = figure.subplots(gridspec_kw={"bottom": 0.15})
    for (name, losses), style in zip(curves.items(), ("o-", "x--"), strict=False):
        axes.plot(losses, style if len(losses) <= 50 else style[1:], label=name)
    if len(curves) > 1:
        axes.legend()
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title(wording.title(result), fontsize=10, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path)


def _top5(result: Result, prediction: dict[str, Any]) -> Image.Image:
    """With Pillow: matplotlib would take as long over four of these as a small job does."""
    picture = Image.new("RGB", CANVAS, "white")
    top = CANVAS[1] - PHOTO - MARGIN
    picture.paste(thumbnail(prediction["input"], PHOTO), (MARGIN, top))
    pen = ImageDraw.Draw(picture)

    def write(x: float, y: float, text: str, anchor: str = "lm") -> None:
        pen.text((x, y), printable(" ".join(text.split())), "black", _font(), anchor)

    write(MARGIN, top / 2, f"{Path(prediction['input']).name}: {wording.title(result)}")
    reference = {entry["index"]: entry["probability"] for entry in prediction["reference_top5"] or []}
    for rank, entry in enumerate(prediction["top5"]):
        middle = top + ROW * (rank + 0.5)
        write(BARS_LEFT - MARGIN, middle, entry["label"][:24], "rm")
        write(CANVAS[0] - MARGIN, middle, wording.score(entry), "rm")
        pen.rectangle((BARS_LEFT, middle - BAR_HEIGHT / 2, _x(entry["probability"]), middle + BAR_HEIGHT / 2), BLUE)
        if entry["index"] in reference:
            x = _x(reference[entry["index"]])
            pen.line((x, middle - ROW / 2 + 3, x, middle + ROW / 2 - 3), "black", 2)
    legend = f"bars: {result.device.executed_on}" + ("; marks: eager PyTorch" if reference else "")
    write(BARS_LEFT, CANVAS[1] - 2 * MARGIN, legend)
    return picture


def _x(probability: float | None) -> float:
    return BARS_LEFT + BAR_LENGTH * (probability if probability and probability > 0 else 0)  # NaN has no bar


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    """Pillow's default font has only Latin letters."""
    path = importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(path), 14)
