"""What a quantized format costs against the float model, arranged for people."""

import math
from typing import NamedTuple

from runner.protocol.result import Result
from runner.reports import charts, wording
from runner.reports.charts import Plot, Point, Series

LAYERS_NAMED = 3
OF_BOTH_MODELS = {"top1_accuracy": "top-1 accuracy", "top5_accuracy": "top-5 accuracy", "weights_mb": "weights"}


class Figure(NamedTuple):
    name: str
    quantized: str
    in_float: str = ""  # empty for a figure that compares the two models


class Layer(NamedTuple):
    name: str
    error: float

    def __str__(self) -> str:
        return f"{self.name} {wording.error_percent(self.error)}"


def metrics(result: Result) -> dict[str, float]:
    """Those of `output_error` and `top1_agreement` that the job has measured."""
    if not result.quantization:
        return {}
    found = {"output_error": _error(result.quantization["output_error"])}
    if (agreement := result.quantization["top1_agreement"]) is not None:
        found["top1_agreement"] = agreement
    return found


def figures(result: Result) -> list[Figure]:
    if not (compared := metrics(result)):
        return []
    found = [Figure("output error", wording.error_percent(compared["output_error"]))]
    if "top1_agreement" in compared:
        found.append(Figure("top-1 agreement", wording.percent(compared["top1_agreement"])))
    for metric, name in OF_BOTH_MODELS.items():
        if metric in result.metrics and f"float_{metric}" in result.metrics:
            quantized, in_float = result.metrics[metric], result.metrics[f"float_{metric}"]
            found.append(Figure(name, _text(metric, quantized), _text(metric, in_float)))
    return found


def layers(result: Result) -> list[Layer]:
    """The worst first."""
    return [Layer(each["module"] or "(model)", _error(each["error"])) for each in result.quantization.get("layers", [])]


def lines(result: Result) -> list[str]:
    if not result.quantization:
        return []
    parts = [
        wording.with_remark(f"{each.name} {each.quantized}", each.in_float and f"float {each.in_float}")
        for each in figures(result)
    ]
    found = [f"Cost of quantization: {', '.join(parts)}."]
    if worst := layers(result)[:LAYERS_NAMED]:
        found.append(f"Layers that lose most: {', '.join(map(str, worst))}.")
    return found


def plot(result: Result) -> Plot | None:
    if not (ranked := layers(result)):
        return None
    points = [Point(place, 100 * layer.error, str(layer)) for place, layer in enumerate(ranked)]
    origin = Point(0, 0)  # it starts the axis at zero, and is not drawn
    names = {float(place): ranked[place].name[-30:] for place in (0, len(ranked) - 1)}
    series = Series("", "forward", [origin, *points], joined=False)
    return charts.plot("Error of each quantized layer in %, the worst first", [series], names)


def _error(stored: float | None) -> float:
    """None is how a stored result holds a number that is not finite."""
    return math.nan if stored is None else stored


def _text(metric: str, value: float) -> str:
    return f"{wording.number(value)} MB" if metric == "weights_mb" else wording.percent(value)
