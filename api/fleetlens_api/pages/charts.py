"""The geometry of line charts. Places are percentages of the plot, so a chart fits any width."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from fleetlens_api.pages import formats
from fleetlens_api.pages.periods import step_for
from fleetlens_core.clock import DAY, to_datetime

_Y_TICKS = 4
_X_TICKS = 7
_MOST_READINGS = 200


@dataclass(frozen=True)
class Point:
    x: int
    y: float | None
    """None breaks the line."""
    low: float | None = None
    high: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Line:
    label: str
    style: str
    """A class in the style sheet."""
    points: Sequence[Point]


@dataclass(frozen=True)
class Stroke:
    label: str
    style: str
    path: str
    band: str
    dots: str


@dataclass(frozen=True)
class Reading:
    """A column of the plot, with what it says on hover."""

    left: float
    width: float
    text: str


@dataclass(frozen=True)
class Chart:
    strokes: list[Stroke]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]
    readings: list[Reading]
    x_label: str


def over_time(
    lines: Sequence[Line], metric: str, *, marks: Sequence[tuple[int, str]] = (), from_zero: bool = False
) -> Chart | None:
    def ticks(start: int, end: int) -> list[tuple[int, str]]:
        step = step_for(end - start, _X_TICKS)
        return [
            (at, f"{to_datetime(at):%H:%M}" if at % DAY else f"{to_datetime(at):%b %d}")
            for at in range(-(-start // step) * step, end + 1, step)
        ]

    def name(at: int) -> str:
        return f"{to_datetime(at):%Y-%m-%d %H:%M} UTC"

    return _chart(lines, metric, marks, ticks, name, "Time (UTC)", from_zero)


def over_calls(lines: Sequence[Line], marks: Sequence[tuple[int, str]]) -> Chart | None:
    def ticks(start: int, end: int) -> list[tuple[int, str]]:
        step = math.ceil(_round_step((end - start) / _X_TICKS or 1))
        return [(call, f"{call:,}") for call in range(-(-start // step) * step, end + 1, step)]

    return _chart(lines, "tokens", marks, ticks, "Call {:,}".format, "Model call", from_zero=True)


def _chart(
    lines: Sequence[Line],
    metric: str,
    marks: Sequence[tuple[int, str]],
    ticks: Callable[[int, int], list[tuple[int, str]]],
    name: Callable[[int], str],
    x_label: str,
    from_zero: bool,
) -> Chart | None:
    """None if there is nothing to draw."""
    points = [point for line in lines for point in line.points]
    values = [value for p in points for value in (p.y, p.low, p.high) if value is not None]
    if not values:
        return None
    levels = _levels(0 if from_zero else min(values), max(values), formats.is_share(metric))
    places = [*(point.x for point in points), *(at for at, _ in marks)]
    start, end = min(places), max(places)

    def x(at: int) -> float:
        return round(100 * (at - start) / (end - start), 2) if end > start else 50

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    return Chart(
        strokes=[_stroke(line, x, y) for line in lines],
        x_ticks=[(x(at), label) for at, label in ticks(start, end) or [(start, name(start))]],
        y_ticks=[(y(value), formats.level(value, metric)) for value in levels],
        marks=[(x(at), label) for at, label in marks],
        readings=list(_readings(lines, metric, name, x)),
        x_label=x_label,
    )


def _round_step(rough: float) -> float:
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)


def _levels(low: float, high: float, is_share: bool) -> list[float]:
    """At least two round values, from at or under `low` to at or over `high`."""
    least_range = max(abs(high) / 10, 0.01 if is_share else 0) or 1
    step = _round_step(max(high - low, least_range) / _Y_TICKS)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if first == last:
        first, last = (first - 1, last) if first > 0 else (first, last + 1)
    return [step * multiple for multiple in range(first, last + 1)]


def _stroke(line: Line, x: Callable[[int], float], y: Callable[[float], float]) -> Stroke:
    path = band = dots = ""
    for _, group in groupby(line.points, lambda point: point.y is None):
        points = list(group)
        if corners := [f"{x(p.x)},{y(p.y)}" for p in points if p.y is not None]:
            path += "M" + " ".join(corners)
            dots += f"M{corners[0]}h0" if len(corners) == 1 else ""
        upper = [f"{x(p.x)},{y(p.high)}" for p in points if p.high is not None]
        lower = [f"{x(p.x)},{y(p.low)}" for p in points if p.low is not None]
        band += f"M{' '.join([*upper, *lower[::-1]])}Z" if upper else ""
    return Stroke(line.label, line.style, path, band, dots)


def _readings(
    lines: Sequence[Line], metric: str, name: Callable[[int], str], x: Callable[[int], float]
) -> Iterator[Reading]:
    said: dict[int, list[str]] = {}
    for line in lines:
        for point in (point for point in line.points if point.y is not None):
            text = f"{line.label}: {formats.level(point.y, metric)}"
            if point.low is not None:
                text += f" ({formats.level(point.low, metric)} to {formats.level(point.high, metric)})"
            said.setdefault(point.x, []).append(f"{text}, {point.note}" if point.note else text)
    columns = sorted(said)[:: len(said) // _MOST_READINGS + 1]
    edges = [0, *((x(a) + x(b)) / 2 for a, b in pairwise(columns)), 100]
    for at, left, right in zip(columns, edges, edges[1:], strict=False):
        yield Reading(round(left, 2), round(right - left, 2), "\n".join([name(at), *said[at]]))
