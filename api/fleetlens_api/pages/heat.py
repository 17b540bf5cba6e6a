"""A heat map. Only a cell whose interval leaves out the overall level is coloured, so noise stays grey."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fleetlens_analytics.cohorts.metrics import SCORE
from fleetlens_analytics.cohorts.query import CohortLevel, Level
from fleetlens_api.pages.formats import is_share
from fleetlens_api.pages.periods import Period
from fleetlens_core.clock import DAY, from_datetime, rfc3339, to_datetime

MOST_ROWS = 30
_MOST_COLUMNS = 14
# Differences at which the colour deepens: parts of the scale, or for an amount shares of the overall level.
_SHARE_SHADES = (0.05, 0.15)
_AMOUNT_SHADES = (0.25, 1.0)


@dataclass(frozen=True)
class Cell:
    level: Level
    cohort: dict[str, str]
    shade: str
    during: dict[str, str] = field(default_factory=dict)
    """`since` and `until`, for a cell that covers one step."""


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    rows: dict[str, list[Cell | None]]
    partial: bool
    """Whether smaller cohorts were left out."""


def shade(level: Level, overall: float, metric: str) -> str:
    """`worse-1` to `worse-3`, `better-1` to `better-3`, or `level`."""
    if level.low is None or level.high is None or level.low <= overall <= level.high:
        return "level"
    difference = level.value - overall
    if is_share(metric):
        depth = sum(abs(difference) >= edge for edge in _SHARE_SHADES)
    else:
        depth = sum(abs(difference) >= edge * overall for edge in _AMOUNT_SHADES)
    return f"{'worse' if (difference < 0) == metric.startswith(SCORE) else 'better'}-{depth + 1}"


def by_two(items: Sequence[CohortLevel], overall: float, metric: str) -> HeatMap:
    """Items come with the largest first."""
    cells = {tuple(e.cohort.values()): Cell(e, e.cohort, shade(e, overall, metric)) for e in items}
    rows, columns = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    shown = sorted(columns[:_MOST_COLUMNS])
    return HeatMap(
        columns=shown,
        rows={row: [cells.get((row, column)) for column in shown] for row in sorted(rows[:MOST_ROWS])},
        partial=len(rows) > MOST_ROWS or len(columns) > _MOST_COLUMNS,
    )


def by_time(items: Sequence[CohortLevel], overall: float, metric: str, step: int, period: Period) -> HeatMap:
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
    steps = range(min(times, default=1), max(times, default=0) + 1, step)
    form = "%b %d" if step >= DAY else "%b %d %H:%M" if len(steps) * step > DAY else "%H:%M"
    return HeatMap(
        columns=[to_datetime(at).strftime(form) for at in steps],
        rows={name: [rows[name].get(at) for at in steps] for name in sorted(rows)},
        partial=False,
    )
