"""Any metric by up to two dimensions, in total and over time. ClickHouse does the counting."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from fleetlens_analytics.cohorts.metrics import METRICS, SCORE, Metric, metric_named
from fleetlens_analytics.cohorts.selection import (
    Answer,
    check_dimensions,
    closed_between,
    dimension,
    matching,
    scan_limits,
)
from fleetlens_analytics.statistics.intervals import SessionSums, amount_interval, share_interval
from fleetlens_core.clock import to_datetime
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

MOST_STEPS = 1_000
_MOST_POINTS = 20_000
_MOST_SCORES = 200
_SLOTS_PER_STEP = 2 * MOST_STEPS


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
    if step:
        limit = min(limit, _MOST_POINTS // ((until - since) // step + 2))
    steps = [step] if step else []
    return query_cohorts_by_steps(
        store, settings, metric_name, by=by, where=where, since=since, until=until, steps=steps, limit=limit
    )[0]


def query_cohorts_by_steps(
    store: Store,
    settings: Settings,
    metric_name: str,
    *,
    by: Sequence[str],
    where: Mapping[str, str] | None,
    since: int,
    until: int,
    steps: Sequence[int],
    limit: int,
    charted: int | None = None,
) -> list[Cohorts]:
    """The same cohorts once for each step, from one scan. Only the first `charted` have series."""
    metric, by = metric_named(metric_name), list(dict.fromkeys(by))
    check_dimensions([*by, *(where or {})], settings)
    if any((until - since) / step > MOST_STEPS for step in steps):
        raise FleetlensError(
            f"That is more than {MOST_STEPS} steps. Ask for a longer step or a shorter time."
        )
    values: dict[str, Any] = {**metric.parameters, "limit": limit + 1}
    condition = f"{closed_between(since, until, values)} AND {matching(where or {}, 'where', values)}"
    keys = [dimension(name, f"by{place}", values) for place, name in enumerate(by)]
    limits = scan_limits(settings)
    found = store.rows(_sums(metric, keys, since, steps, condition), values, limits)
    names = _names(store, keys, [cohort for cohort, _ in found], condition, values, limits)
    ranked = sorted(
        ((names[cohort], slots) for cohort, slots in found if cohort in names),
        key=lambda each: (-each[1][0][2], each[0]),
    )
    answers = []
    for place, step in enumerate(steps or [0]):
        items = []
        for rank, (cohort, (total, *slots)) in enumerate(ranked[:limit]):
            first = _first_slot(place)
            series = [
                Point(at=to_datetime((since // step + slot - first) * step), **_level(metric, sums))
                for slot, *sums in (slots if charted is None or rank < charted else ())
                if first <= slot < first + _SLOTS_PER_STEP
            ]
            named = dict(zip(by, cohort, strict=True))
            items.append(CohortLevel(cohort=named, series=series, **_level(metric, total[1:])))
        answers.append(
            Cohorts(
                metric=metric.name,
                since=to_datetime(since),
                until=to_datetime(until),
                items=items,
                truncated=len(found) > limit,
            )
        )
    return answers


def metric_names(store: Store, settings: Settings, since: int, until: int) -> list[str]:
    """The scores that runs of this time have, commonest first, and then every other metric."""
    values: dict[str, Any] = {}
    # Without FINAL, which would cost several times as much: an old revision can only sway the order.
    scores = store.rows(
        "SELECT arrayJoin(mapKeys(scores)) AS score FROM summaries"
        f" WHERE is_run AND {closed_between(since, until, values)}"
        f" GROUP BY score ORDER BY count() DESC, score LIMIT {_MOST_SCORES}",
        values,
        settings.queries.limits(),
    )
    return [*(SCORE + name for (name,) in scores), *METRICS]


def _first_slot(place: int) -> int:
    """A run counts in slot 0, which is the whole time, and in one slot for each length of step."""
    return 1 + place * _SLOTS_PER_STEP


def _hash(keys: Sequence[str]) -> str:
    return f"cityHash64({', '.join(keys) or '0'})"


def _sums(metric: Metric, keys: Sequence[str], since: int, steps: Sequence[int], condition: str) -> str:
    """The largest cohorts, each as a hash with the sums of its slots in order.

    There is a group for each session in each slot, so grouping is most of the work. One 64-bit key makes
    that several times cheaper than the cohort, slot and session themselves.
    """
    kept, quantiles = ("0", "[]") if metric.bounded else ("groupArray(x)", "quantilesArray(0.5, 0.95)(xs)")
    slots = (
        f"toUInt16(intDiv(started_at, {step:d}) - {since // step - _first_slot(place):d})"
        for place, step in enumerate(steps)
    )
    return f"""
        SELECT cohort, arraySort(each -> each.1, groupArray(sums)) FROM (
            SELECT cohort, sum(n) AS runs,
                (slot, count(), runs, sum(s), sum(n * n), sum(n * s), sum(s * s), {quantiles}) AS sums
            FROM (
                SELECT any(of_run) AS cohort, any(each_slot) AS slot, count() AS n, sum(x) AS s, {kept} AS xs
                FROM (
                    SELECT {_hash(keys)} AS of_run, {metric.number} AS x,
                        [{", ".join(["0", *slots])}] AS slots,
                        cityHash64(of_run, if(session_id = '', trace_id, session_id)) AS session
                    FROM runs WHERE {condition} AND isFinite(x)
                )
                ARRAY JOIN slots AS each_slot
                GROUP BY session + each_slot
            )
            GROUP BY cohort, slot
        )
        GROUP BY cohort ORDER BY max(runs) DESC, cohort LIMIT {{limit:UInt32}}"""


def _names(
    store: Store,
    keys: Sequence[str],
    hashes: list[int],
    condition: str,
    values: Mapping[str, Any],
    limits: Values,
) -> dict[int, list[str]]:
    """What each hash stands for. Any revision will do, and the scan ends once it has met them all."""
    if not keys or not hashes:
        return {each: [] for each in hashes}
    rows = store.rows(
        f"SELECT DISTINCT {_hash(keys)} AS cohort, {', '.join(keys)} FROM summaries"
        f" WHERE {condition} AND cohort IN {{hashes:Array(UInt64)}} LIMIT {len(hashes)}",
        {**values, "hashes": hashes},
        limits,
    )
    return {cohort: names for cohort, *names in rows}


def _level(metric: Metric, row: Sequence[Any]) -> dict[str, Any]:
    sums = SessionSums(*row[:-1])
    low, high = (share_interval(sums) if metric.bounded else amount_interval(sums)) or (None, None)
    p50, p95 = row[-1] or (None, None)
    figures = {"value": sums.mean, "low": low, "high": high, "p50": p50, "p95": p95}
    finite = {
        name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()
    }
    return {"runs": int(sums.n), "sessions": sums.sessions, **finite}
