"""A cohort's series as the points of a chart."""

from collections.abc import Sequence

from fleetlens_analytics.cohorts import query
from fleetlens_analytics.cohorts.means import StepMean
from fleetlens_api.pages.charts import Point
from fleetlens_api.pages.formats import counted
from fleetlens_core.clock import from_datetime

EVERY_RUN = "loop_rate"
"""A metric that every closed run has, so its `runs` counts them all."""


def trend(series: Sequence[StepMean | query.Point], step: int, *, intervals: bool = False) -> list[Point]:
    """The line breaks where a step has no runs."""
    points: list[Point] = []
    for point in series:
        at = from_datetime(point.at)
        if points and at - points[-1].x > step:
            points.append(Point(at - step, None))
        low, high = (point.low, point.high) if intervals and isinstance(point, query.Point) else (None, None)
        points.append(Point(at, point.value, low, high, counted(point.runs, "run")))
    return points


def run_counts(series: Sequence[StepMean], step: int, until: int) -> list[Point]:
    """Runs in each step from the first that has any. A step that is not over would look like a fall."""
    counts = {from_datetime(point.at): point.runs for point in series}
    first = min(counts, default=until)
    return [Point(at, counts.get(at, 0)) for at in range(first, max(until - step, first) + 1, step)]
