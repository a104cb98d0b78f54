"""The geometry of the pages' charts. The templates draw them as SVG, which needs no slow plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.reports import wording

SPARK_POINTS, SPARK_WIDTH, SPARK_HEIGHT = 60, 100, 24
CURVE_POINTS = 400
LETTER_WIDTH, LINE_HEIGHT, NAME_GAP = 6.7, 14, 10  # of a name, whose font has one width
NAMES_SHOWN, LINES_TRIED = 12, 4


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""  # a point with one is drawn as a dot, and shows it under the mouse


class Series(NamedTuple):
    name: str
    look: str  # a class of the style sheet
    points: Sequence[Point]
    joined: bool = True


class Name(NamedTuple):
    """A point's label, written beside it. `x` and `y` are the left end of the text."""

    point: Point
    x: float
    y: float


@dataclass(frozen=True)
class Plot:
    """In pixels."""

    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    width: int
    height: int
    names: list[Name]


def plot(
    title: str,
    series: Sequence[Series],
    x_names: dict[float, str],
    *,
    logarithmic: bool = False,
    width: int = 470,
    named: Sequence[Point] = (),
) -> Plot | None:
    """None if no point is finite. The labels of `named` are written into the chart, as far as there is room."""
    height = 190
    scale = math.log10 if logarithmic else float
    series = [each._replace(points=[p for p in each.points if math.isfinite(p.y)]) for each in series]
    if not (points := [point for each in series for point in each.points]):
        return None
    left, right = min(x_names), max(x_names)
    low, high = (scale(extreme(point.y for point in points)) for extreme in (min, max))
    if logarithmic:
        low, high = math.floor(low), math.floor(high) + 1
        ticks = {10.0**power: f"1e{power}" if power else "1" for power in range(low, high + 1)}
    else:
        ticks = {y: wording.number(y) for y in (low + (high - low) * part / 4 for part in range(5))}

    def at_x(x: float) -> float:
        return round(width * (x - left) / (right - left or 1), 1)

    def at_y(y: float) -> float:
        return round(height * (1 - (scale(y) - low) / (high - low or 1)), 1)

    drawn = [each._replace(points=[Point(at_x(x), at_y(y), label) for x, y, label in each.points]) for each in series]
    x_ticks = [(at_x(x), name) for x, name in x_names.items()]
    y_ticks = [(at_y(y), name) for y, name in ticks.items()]
    names = _placed([Point(at_x(x), at_y(y), label) for x, y, label in named], width)
    return Plot(title, [each for each in drawn if each.points], x_ticks, y_ticks, width, height, names)


def _placed(points: Sequence[Point], width: int) -> list[Name]:
    """The highest points first. A name moves down by a few lines if another is in its way."""

    def end(name: Name) -> float:
        return name.x + LETTER_WIDTH * len(name.point.label)

    def overlap(one: Name, other: Name) -> bool:
        return abs(one.y - other.y) < LINE_HEIGHT and one.x < end(other) + NAME_GAP and other.x < end(one) + NAME_GAP

    names: list[Name] = []
    for point in sorted(points, key=lambda point: point.y)[:NAMES_SHOWN]:
        length = NAME_GAP + LETTER_WIDTH * len(point.label)
        x = point.x + NAME_GAP if point.x + length <= width else max(point.x - length, 0)
        tried = (Name(point, round(x, 1), point.y + LINE_HEIGHT * line) for line in range(LINES_TRIED))
        if free := next((name for name in tried if not any(overlap(name, other) for other in names)), None):
            names.append(free)
    return names


def curve(values: Sequence[float | None], most: int = CURVE_POINTS) -> list[Point]:
    """By position, from 1. A long curve is given as the means of stretches of it."""
    finite = [Point(x, y) for x, y in enumerate(values, start=1) if y is not None and math.isfinite(y)]
    stretch = -(-len(finite) // most) or 1
    parts = (finite[at : at + stretch] for at in range(0, len(finite), stretch))
    return [Point(part[0].x, sum(point.y for point in part) / len(part)) for part in parts]


def sparkline(values: Sequence[float | None]) -> str:
    """The points of an SVG polyline."""
    if len(points := curve(values, SPARK_POINTS)) < 2:
        return ""
    low, high = (extreme(point.y for point in points) for extreme in (min, max))
    shares = (((x - 1) / (points[-1].x - 1), (y - low) / (high - low) if high > low else 0.5) for x, y, _ in points)
    return " ".join(f"{SPARK_WIDTH * x:.1f},{SPARK_HEIGHT * (1 - y):.1f}" for x, y in shares)
