"""Any metric by up to two dimensions, in total and over time. ClickHouse does the counting."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from fleetlens_analytics.cohorts.metrics import METRICS, SCORE, Metric, metric_named
from fleetlens_analytics.cohorts.selection import Answer, check_dimensions, closed_between, matching
from fleetlens_analytics.statistics.intervals import SessionSums, amount_interval, share_interval
from fleetlens_core.clock import to_datetime
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

MOST_STEPS = 1_000
_MOST_POINTS = 20_000
_MOST_SCORES = 200


class Level(Answer):
    runs: int
    """Closed runs that show the metric."""
    sessions: int
    value: float
    """The mean."""
    low: float | None
    high: float | None
    """The 95% interval, allowing for runs of one session being alike."""
    p50: float | None
    p95: float | None
    """For tokens, cost and latency."""


class Point(Level):
    at: datetime
    """The start of the step in which these runs started."""


class CohortLevel(Level):
    cohort: dict[str, str]
    """A run without the dimension has the value ""."""
    series: list[Point]
    """Empty without `step`. Steps with no runs are left out."""


class Cohorts(Answer):
    metric: str
    since: datetime
    until: datetime
    items: list[CohortLevel]
    """Those with most runs first."""
    truncated: bool
    """Whether there are more cohorts than `limit`."""


def query_cohorts(
    store: Store,
    settings: Settings,
    metric_name: str,
    *,
    by: Sequence[str] = (),
    where: Mapping[str, str] | None = None,
    since: int,
    until: int,
    step: int | None = None,
    limit: int = 50,
) -> Cohorts:
    """With nothing in `by` there is one item, for all the runs. Times are in nanoseconds."""
    metric, by = metric_named(metric_name), list(dict.fromkeys(by))
    check_dimensions([*by, *(where or {})], settings)
    if step and (until - since) / step > MOST_STEPS:
        raise FleetlensError(
            f"That is more than {MOST_STEPS} steps. Ask for a longer step or a shorter time."
        )
    if step:
        limit = min(limit, _MOST_POINTS // ((until - since) // step + 2))
    values: dict[str, Any] = {**metric.parameters, "by": by, "limit": limit + 1}
    condition = f"{closed_between(since, until, values)} AND {matching(where or {}, 'where', values)}"
    key = "CAST(arrayMap(name -> dimensions[name], {by:Array(String)}), 'Array(String)')"
    limits = settings.queries.limits()
    sql = _sums(metric, key, "0", condition) + " ORDER BY runs DESC, cohort LIMIT {limit:UInt32}"
    totals = store.rows(sql, values, limits)
    items = {
        tuple(cohort): CohortLevel(
            cohort=dict(zip(by, cohort, strict=True)), series=[], **_level(metric, sums)
        )
        for cohort, _, *sums in totals[:limit]
    }
    if step and items:
        values |= {"step": step, "chosen": [list(cohort) for cohort in items]}
        condition += f" AND has({{chosen:Array(Array(String))}}, {key})"
        sql = _sums(metric, key, "intDiv(started_at, {step:Int64})", condition) + " ORDER BY bucket"
        for cohort, bucket, *sums in store.rows(sql, values, limits):
            items[tuple(cohort)].series.append(Point(at=to_datetime(bucket * step), **_level(metric, sums)))
    return Cohorts(
        metric=metric.name,
        since=to_datetime(since),
        until=to_datetime(until),
        items=list(items.values()),
        truncated=len(totals) > limit,
    )


def metric_names(store: Store, settings: Settings, since: int, until: int) -> list[str]:
    """The scores that runs of this time have, commonest first, and then every other metric."""
    values: dict[str, Any] = {}
    scores = store.rows(
        f"SELECT arrayJoin(mapKeys(scores)) AS score FROM runs WHERE {closed_between(since, until, values)}"
        f" GROUP BY score ORDER BY count() DESC, score LIMIT {_MOST_SCORES}",
        values,
        settings.queries.limits(),
    )
    return [*(SCORE + name for (name,) in scores), *METRICS]


def _sums(metric: Metric, key: str, bucket: str, condition: str) -> str:
    kept, quantiles = ("0", "[]") if metric.bounded else ("groupArray(x)", "quantilesArray(0.5, 0.95)(xs)")
    return f"""
        SELECT cohort, bucket, count(), sum(n) AS runs, sum(s), sum(n * n), sum(n * s), sum(s * s),
            {quantiles}
        FROM (
            SELECT cohort, bucket, count() AS n, sum(x) AS s, {kept} AS xs
            FROM (
                SELECT {key} AS cohort, {bucket} AS bucket, ifNull(toFloat64({metric.sql}), nan) AS x,
                    cityHash64(if(session_id = '', trace_id, session_id)) AS session
                FROM runs WHERE {condition} AND isFinite(x)
            )
            GROUP BY cohort, bucket, session
        )
        GROUP BY cohort, bucket"""


def _level(metric: Metric, row: Sequence[Any]) -> dict[str, Any]:
    sums = SessionSums(*row[:-1])
    low, high = (share_interval(sums) if metric.bounded else amount_interval(sums)) or (None, None)
    p50, p95 = row[-1] or (None, None)
    figures = {"value": sums.mean, "low": low, "high": high, "p50": p50, "p95": p95}
    finite = {
        name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()
    }
    return {"runs": int(sums.n), "sessions": sums.sessions, **finite}
