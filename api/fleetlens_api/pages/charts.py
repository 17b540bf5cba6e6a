"""Computes the geometry of line charts, which the `plot` and `sparkline` macros in `parts.html` draw as SVG.

Callers pass `Line`s of data and get a `Chart`. Positions in a chart are percentages of the plot area, so the
chart fits any width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise

from fleetlens_analytics.cohorts import query
from fleetlens_analytics.cohorts.metrics import is_share
from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_api.pages import formats
from fleetlens_api.pages.parameters import time_step
from fleetlens_core.clock import DAY, from_datetime, to_datetime
from fleetlens_core.text import plural

COUNTS_ALL_RUNS = "loop_rate"
"""Every closed run has a value for this metric, so the metric's `runs` is the number of closed runs."""

_Y_TICKS = 4
_X_TICKS = 7
_MAX_TOOLTIPS = 200


@dataclass(frozen=True)
class Point:
    x: int
    y: float | None
    """None leaves a gap in the line."""
    low: float | None = None
    high: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Line:
    label: str
    style: str
    """The name of a CSS class in `pages.css`."""
    points: Sequence[Point]


@dataclass(frozen=True)
class Stroke:
    """A line as SVG path data: the line itself, its interval band, and dots for isolated points."""

    label: str
    style: str
    path: str
    band: str
    dots: str


@dataclass(frozen=True)
class Tooltip:
    """A vertical strip of the plot, and the text to show when the pointer is over the strip."""

    left: float
    width: float
    text: str


@dataclass(frozen=True)
class Chart:
    strokes: list[Stroke]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]
    tooltips: list[Tooltip]
    x_label: str


@dataclass(frozen=True)
class _YAxis:
    describe: Callable[[float], str]
    min_range: float
    """Keeps a change too small to matter from filling the chart."""
    from_zero: bool


def metric_points(
    series: Sequence[query.TimeStepMean | query.Point], step: int, *, intervals: bool = False
) -> list[Point]:
    """Convert a metric's series to points, with a gap wherever a time step has no runs."""
    points: list[Point] = []
    for point in series:
        at = from_datetime(point.at)
        if points and at - points[-1].x > step:
            points.append(Point(at - step, None))
        low, high = (point.low, point.high) if intervals and isinstance(point, query.Point) else (None, None)
        points.append(Point(at, point.value, low, high, plural(point.runs, "run")))
    return points


def run_count_points(series: Sequence[query.TimeStepMean], step: int, until: int) -> list[Point]:
    """Return the number of runs in each time step, starting at the first step that has runs.

    The last step is left out if it is not over, because its partial count would look like a drop.
    """
    counts = {from_datetime(point.at): point.runs for point in series}
    first = min(counts, default=until)
    return [Point(at, counts.get(at, 0)) for at in range(first, max(until - step, first) + 1, step)]


def over_time(
    lines: Sequence[Line],
    metric: str,
    *,
    unit: ScoreUnit | None = None,
    marks: Sequence[tuple[int, str]] = (),
    from_zero: bool = False,
) -> Chart | None:
    """Return a chart whose x values are times. Each mark is a time and a label for a vertical line.

    A score's points are qualities. They are drawn on the scale in `unit`, so rising toxicity goes up.
    """
    describe_y: Callable[[float], str] = partial(formats.metric_value, metric=metric)
    min_range = 0.01 if is_share(metric) else 0
    if unit and not unit.is_quality:
        lines = [replace(line, points=[_on_scale(point, unit) for point in line.points]) for line in lines]
        describe_y, min_range = unit.number, abs(unit.change(min_range))

    def ticks(start: int, end: int) -> list[tuple[int, str]]:
        step = time_step(end - start, _X_TICKS)
        return [
            (at, f"{to_datetime(at):%H:%M}" if at % DAY else f"{to_datetime(at):%b %d}")
            for at in range(-(-start // step) * step, end + 1, step)
        ]

    def describe_x(at: int) -> str:
        return f"{to_datetime(at):%Y-%m-%d %H:%M} UTC"

    return _chart(lines, _YAxis(describe_y, min_range, from_zero), marks, ticks, describe_x, "Time (UTC)")


def _on_scale(point: Point, unit: ScoreUnit) -> Point:
    y, low, high = (None if each is None else unit.value(each) for each in (point.y, point.low, point.high))
    if not unit.higher_is_better:
        low, high = high, low
    return replace(point, y=y, low=low, high=high)


def over_calls(lines: Sequence[Line], marks: Sequence[tuple[int, str]]) -> Chart | None:
    """Return a chart of tokens whose x values are the numbers of model calls."""

    def ticks(start: int, end: int) -> list[tuple[int, str]]:
        step = math.ceil(_round_tick_spacing((end - start) / _X_TICKS or 1))
        return [(call, f"{call:,}") for call in range(-(-start // step) * step, end + 1, step)]

    return _chart(lines, _YAxis(formats.compact, 0, True), marks, ticks, "Call {:,}".format, "Model call")


def _chart(
    lines: Sequence[Line],
    y_axis: _YAxis,
    marks: Sequence[tuple[int, str]],
    ticks: Callable[[int, int], list[tuple[int, str]]],
    describe_x: Callable[[int], str],
    x_label: str,
) -> Chart | None:
    """Return None if there is nothing to draw."""
    points = [point for line in lines for point in line.points]
    values = [value for p in points for value in (p.y, p.low, p.high) if value is not None]
    if not values:
        return None
    y_values = _y_tick_values(min(0, *values) if y_axis.from_zero else min(values), max(values), y_axis)
    x_values = [*(point.x for point in points), *(at for at, _ in marks)]
    start, end = min(x_values), max(x_values)

    def x(at: int) -> float:
        return round(100 * (at - start) / (end - start), 2) if end > start else 50

    def y(value: float) -> float:
        return round(100 * (y_values[-1] - value) / (y_values[-1] - y_values[0]), 2)

    return Chart(
        strokes=[_stroke(line, x, y) for line in lines],
        x_ticks=[(x(at), label) for at, label in ticks(start, end) or [(start, describe_x(start))]],
        y_ticks=[(y(value), y_axis.describe(value)) for value in y_values],
        marks=[(x(at), label) for at, label in marks],
        tooltips=list(_tooltips(lines, y_axis.describe, describe_x, x)),
        x_label=x_label,
    )


def _round_tick_spacing(rough: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)


def _y_tick_values(low: float, high: float, axis: _YAxis) -> list[float]:
    """Return at least two evenly spaced round values that together span `low` to `high`."""
    min_range = max(abs(high) / 10, axis.min_range) or 1
    step = _round_tick_spacing(max(high - low, min_range) / _Y_TICKS)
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


def _tooltips(
    lines: Sequence[Line],
    describe_y: Callable[[float], str],
    describe_x: Callable[[int], str],
    x: Callable[[int], float],
) -> Iterator[Tooltip]:
    texts: dict[int, list[str]] = {}
    for line in lines:
        for point in line.points:
            if point.y is None:
                continue
            text = f"{line.label}: {describe_y(point.y)}"
            if point.low is not None and point.high is not None:
                text += f" ({describe_y(point.low)} to {describe_y(point.high)})"
            texts.setdefault(point.x, []).append(f"{text}, {point.note}" if point.note else text)
    columns = sorted(texts)[:: len(texts) // _MAX_TOOLTIPS + 1]
    edges = [0, *((x(a) + x(b)) / 2 for a, b in pairwise(columns)), 100]
    for at, left, right in zip(columns, edges, edges[1:], strict=False):
        yield Tooltip(round(left, 2), round(right - left, 2), "\n".join([describe_x(at), *texts[at]]))
