"""The heat map on the Cohorts page.

A cell is coloured only if its confidence interval excludes the overall mean, so random noise stays grey.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_analytics.cohorts.metrics import SCORE, is_share
from fleetlens_analytics.cohorts.query import CohortLevel, Level
from fleetlens_api.pages.names import short_names
from fleetlens_api.pages.parameters import Period
from fleetlens_core.clock import DAY, from_datetime, rfc3339, to_datetime

MAX_ROWS = 30
_MAX_COLUMNS = 14
# The colour gets darker at each of these differences from the overall mean. They are absolute for a score or
# a rate, and relative to the overall mean for an amount such as cost.
_SHARE_SHADES = (0.05, 0.15)
_AMOUNT_SHADES = (0.25, 1.0)


@dataclass(frozen=True)
class Cell:
    level: Level
    cohort: dict[str, str]
    shade: str
    during: dict[str, str]
    """The `since` and `until` parameters for the cell's link."""


@dataclass(frozen=True)
class HeatMap:
    columns: list[tuple[str, str]]
    rows: list[tuple[str, str, list[Cell | None]]]
    """Each column and row begins with its full name and its label."""

    @property
    def cohorts(self) -> int:
        """The number of cohorts that have a cell."""
        return len({tuple(cell.cohort.values()) for *_, cells in self.rows for cell in cells if cell})


def shade(level: Level, overall: float, metric: str) -> str:
    """Return the CSS class: `worse-1` to `worse-3`, `better-1` to `better-3`, or `neutral`."""
    if level.low is None or level.high is None or level.low <= overall <= level.high:
        return "neutral"
    difference = level.value - overall
    if is_share(metric):
        depth = sum(abs(difference) >= threshold for threshold in _SHARE_SHADES)
    else:
        depth = sum(abs(difference) >= threshold * overall for threshold in _AMOUNT_SHADES)
    higher_is_better = metric.startswith(SCORE)
    return f"{'worse' if (difference < 0) == higher_is_better else 'better'}-{depth + 1}"


def worse_first(items: Sequence[CohortLevel], overall: float, metric: str) -> list[CohortLevel]:
    """Return the cohorts that are clearly worse, the worst first, and then the others, the largest first."""

    def place(item: CohortLevel) -> tuple[float, int, list[str]]:
        is_worse = shade(item, overall, metric).startswith("worse")
        return -abs(item.value - overall) * is_worse, -item.runs, list(item.cohort.values())

    return sorted(items, key=place)


def by_two_dimensions(items: Sequence[CohortLevel], overall: float, metric: str, period: Period) -> HeatMap:
    """Return a map with one dimension in the rows and the other in the columns. The first items get room."""
    cells = {
        tuple(item.cohort.values()): Cell(item, item.cohort, shade(item, overall, metric), period.pinned)
        for item in items
    }
    rows, columns = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    shown = sorted(columns[:_MAX_COLUMNS])
    return HeatMap(
        columns=list(short_names(shown).items()),
        rows=[
            (row, label, [cells.get((row, column)) for column in shown])
            for row, label in short_names(sorted(rows[:MAX_ROWS])).items()
        ],
    )


def by_time(items: Sequence[CohortLevel], overall: float, metric: str, step: int, period: Period) -> HeatMap:
    """Return a map with a row for each cohort and a column for each time step."""

    def during(at: int) -> dict[str, str]:
        return {"since": rfc3339(max(at, period.since)), "until": rfc3339(min(at + step, period.until))}

    rows = {
        next(iter(item.cohort.values())): {
            at: Cell(point, item.cohort, shade(point, overall, metric), during(at))
            for point, at in ((point, from_datetime(point.at)) for point in item.series)
        }
        for item in items
    }
    times = [at for cells in rows.values() for at in cells]
    starts = range(min(times, default=1), max(times, default=0) + 1, step)
    is_one_day = min(times, default=0) // DAY == max(times, default=0) // DAY
    time_format = "%b %d" if step >= DAY else "%H:%M" if is_one_day else "%b %d %H:%M"
    return HeatMap(
        columns=[(rfc3339(at), to_datetime(at).strftime(time_format)) for at in starts],
        rows=[
            (name, label, [rows[name].get(at) for at in starts]) for name, label in short_names(rows).items()
        ],
    )
