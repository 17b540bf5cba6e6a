"""Serves metrics by cohort and over time. ClickHouse does the counting.

`query_cohorts` gives one metric by up to two dimensions, with confidence intervals. `query_means` gives plain
means of several metrics at once, for charts. Neither adjusts for the mix of work. Times are in nanoseconds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from fleetlens_analytics.cohorts.metrics import SCORE, Metric, Scale, configured_metrics, metric_named
from fleetlens_analytics.cohorts.score_units import ScoreUnit, score_unit
from fleetlens_analytics.cohorts.selection import Answer, check_dimensions
from fleetlens_analytics.statistics.intervals import SessionSums, amount_interval, share_interval
from fleetlens_core.clock import to_datetime
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.certainty import Bound, bound_of_sum
from fleetlens_core.queries.listing import Where
from fleetlens_core.queries.summaries import CLOSED, cohorts, may_be_high, may_be_low
from fleetlens_core.queries.summaries.cohorts import MAX_BUCKETS, Ranking, Selection
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_POINTS = 20_000  # in all the series of one answer

CohortSort = Literal["runs", "worst", "total"]


class Level(Answer):
    runs: int
    """The number of closed runs that have a value for the metric."""
    sessions: int
    value: float
    """The mean. For a score, it is the quality from 0 (worst) to 1."""
    total: float | None
    """The sum over `runs`: for a rate, the number of runs that had the problem. Null for a score."""
    low: float | None
    high: float | None
    """`low` to `high` is the 95% interval of the mean. It allows for runs of one session being similar."""
    p50: float | None
    p95: float | None
    """`p50` and `p95` are given only for tokens, cost and latency."""
    bound: Bound | None = None
    """Set if some of the runs' tokens or costs are not exact. It then applies to `value` and `total`."""


class Point(Level):
    at: datetime
    """The start of the time step in which these runs started."""


class CohortLevel(Level):
    cohort: dict[str, str]
    """Runs that lack a dimension have the value "" for it."""
    unmeasured_runs: int
    """The closed runs that have no value for the metric, such as runs without a price. No figure has them."""
    series: list[Point]
    """Empty unless `step` is given. Time steps without runs are left out."""


class UnmeasuredCohort(Answer):
    cohort: dict[str, str]
    unmeasured_runs: int


class Cohorts(Answer):
    metric: str
    since: datetime
    until: datetime
    items: list[CohortLevel]
    """In the order of `sort`. By default, the cohorts with the most runs come first."""
    truncated: bool
    """True if there are more cohorts than `limit`."""
    unmeasured: list[UnmeasuredCohort]
    """The cohorts in which no run has a value for the metric, largest first."""
    unmeasured_truncated: bool
    """True if there are more of those than `limit`."""
    unit: ScoreUnit | None
    """For a score, the scale that converts its qualities back to the values that were sent."""


@dataclass(frozen=True)
class Mean:
    runs: int
    """The number of closed runs that have a value for the metric."""
    value: float
    bound: Bound | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class CohortsByTimeSteps:
    answers: list[Cohorts]
    """What `query_cohorts` would return for each of the time steps."""
    closed_runs: int
    overall: Mean | None
    """The mean over all cohorts. None if no run has a value."""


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
    sort: CohortSort = "runs",
    limit: int = 50,
) -> Cohorts:
    """Return a metric for each cohort of the dimensions in `by`. If `by` is empty, all runs form one item."""
    if step:
        limit = min(limit, _MAX_POINTS // ((until - since) // step + 2))
    time_steps = [step] if step else []
    return query_cohorts_by_time_steps(
        store,
        settings,
        metric_name,
        by=by,
        where=where,
        since=since,
        until=until,
        time_steps=time_steps,
        sorts=[sort],
        limit=limit,
    ).answers[0]


def query_cohorts_by_time_steps(
    store: Store,
    settings: Settings,
    metric_name: str,
    *,
    by: Sequence[str],
    where: Mapping[str, str] | None,
    since: int,
    until: int,
    time_steps: Sequence[int],
    limit: int,
    sorts: Sequence[CohortSort] = ("runs",),
    charted: int | None = None,
) -> CohortsByTimeSteps:
    """Return the cohorts with a series for each of `time_steps`, but read the runs only once.

    Several `sorts` take turns. If `charted` is given, only that many of the first cohorts get a series.
    """
    metric, by = metric_named(metric_name), list(dict.fromkeys(by))
    check_dimensions([*by, *(where or {})], settings)
    if any((until - since) / step > MAX_BUCKETS for step in time_steps):
        raise FleetlensError(
            f"That is more than {MAX_BUCKETS} steps. Ask for a longer step or a shorter time range."
        )
    found, whole = cohorts.sums_by_cohort(
        store,
        Selection(since, until, where or {}),
        metric.number,
        metric.parameters,
        by=by,
        time_steps=time_steps,
        quantiles=not metric.bounded,
        figures=metric.figures,
        rankings=[_ranking(sort, metric) for sort in sorts],
        limit=limit + 1,
        limits=_grouping_limits(settings),
    )
    measured = [(cohort, cohort.total) for cohort in found if cohort.total]
    chosen = measured[:limit]
    if list(sorts) == ["runs"]:
        chosen.sort(key=lambda each: (-each[1].n, each[0].dimension_values))
    unmeasured = [
        UnmeasuredCohort(
            cohort=dict(zip(by, each.dimension_values, strict=True)), unmeasured_runs=each.unmeasured
        )
        for each in found
        if each.total is None
    ]
    answers = []
    for position in range(len(time_steps) or 1):
        items = []
        for rank, (cohort, total) in enumerate(chosen):
            buckets = cohort.series[position] if time_steps and (charted is None or rank < charted) else []
            items.append(
                CohortLevel(
                    cohort=dict(zip(by, cohort.dimension_values, strict=True)),
                    series=[Point(at=to_datetime(at), **_level_fields(metric, sums)) for at, sums in buckets],
                    unmeasured_runs=cohort.unmeasured,
                    **_level_fields(metric, total),
                )
            )
        answers.append(
            Cohorts(
                metric=metric.name,
                since=to_datetime(since),
                until=to_datetime(until),
                items=items,
                truncated=len(measured) > limit,
                unmeasured=unmeasured[:limit],
                unmeasured_truncated=len(unmeasured) > limit,
                unit=score_unit(metric.name, settings),
            )
        )
    bound = bound_of_sum(whole.may_be_low, whole.may_be_high)
    overall = Mean(whole.measured_runs, whole.weighted_sum / whole.weight, bound=bound) if measured else None
    return CohortsByTimeSteps(answers, whole.closed_runs, overall)


def time_with_values(store: Store, settings: Settings, metric_name: str, selection: Selection) -> int:
    """Return roughly how long it was from the first run with a value for the metric to the last."""
    metric = metric_named(metric_name)
    check_dimensions(selection.where, settings)
    times = cohorts.start_times(store, selection, metric.number, metric.parameters, settings.queries.limits())
    return times[1] - times[0] if times else 0


def _ranking(sort: CohortSort, metric: Metric) -> Ranking:
    if sort != "worst":
        return sort
    if metric.scale is Scale.AMOUNT:
        return "highest_amount"
    return "lowest_share" if metric.scale is Scale.SCORE else "highest_share"


def _level_fields(metric: Metric, row: cohorts.Sums) -> dict[str, Any]:
    sums = SessionSums(row.sessions, row.n, row.s, row.nn, row.ns, row.ss)
    low, high = (share_interval(sums) if metric.bounded else amount_interval(sums)) or (None, None)
    p50, p95 = row.quantiles or (None, None)
    total = None if metric.scale is Scale.SCORE else row.s
    figures = {"value": sums.mean, "total": total, "low": low, "high": high, "p50": p50, "p95": p95}
    finite = {
        name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()
    }
    bound = bound_of_sum(row.may_be_low, row.may_be_high)
    return {"runs": row.n, "sessions": row.sessions, "bound": bound, **finite}


def runs_measured(
    store: Store, settings: Settings, metric_name: str, since: int, until: int, *, measured: bool
) -> Where:
    """Return a condition for the closed runs that the metric counts, or else for those that it leaves out."""
    metric, limits = metric_named(metric_name), settings.queries.limits()
    has_value = cohorts.has_value(store, metric.number, metric.parameters, since, until, limits)
    return Where(f"{CLOSED} AND ({has_value}) = {measured:d}", metric.parameters)


def metric_names(store: Store, settings: Settings, since: int, until: int) -> list[str]:
    """Return the scores that occur in this time range, the most common first, and then all other metrics."""
    scores = cohorts.score_names(store, Selection(since, until, {}), settings.queries.limits())
    return [*(SCORE + name for name in scores), *configured_metrics(settings)]


@dataclass(frozen=True)
class TimeStepMean(Mean):
    at: datetime
    """The start of the time step."""


@dataclass(frozen=True)
class Means:
    """Means by metric name. A metric is left out wherever no run has a value for it."""

    overall: dict[str, Mean]
    series: dict[str, list[TimeStepMean]]
    agents: dict[str, dict[str, Mean]]
    """Keyed by agent and then by metric. The agent with the most runs comes first."""
    sessions: int | None


def query_means(
    store: Store,
    settings: Settings,
    names: Sequence[str],
    *,
    where: Mapping[str, str] | None = None,
    since: int,
    until: int,
    step: int,
    agents: int = 0,
    sessions: bool = False,
) -> Means:
    """Return the means of the metrics in `names`, of which at most one may be a score.

    `agents` is how many of the busiest agents get their own means. `sessions` asks for the number of
    sessions, which is slow to count.
    """
    check_dimensions(where or {}, settings)
    metrics = [metric_named(name) for name in names]
    # After the metrics come two counts for each that can be inexact: of its low runs, and of its high runs.
    inexact = [
        f"toFloat64(isFinite({metric.number}) AND ({condition(*metric.figures)}))"
        for metric in metrics
        if metric.figures
        for condition in (may_be_low, may_be_high)
    ]
    totals = cohorts.metric_totals(
        store,
        Selection(since, until, where or {}),
        [*(metric.number for metric in metrics), *inexact],
        {name: value for metric in metrics for name, value in metric.parameters.items()},
        step=step,
        agents=agents,
        count_sessions=sessions,
        limits=_grouping_limits(settings),
    )
    series: dict[str, list[TimeStepMean]] = {}
    for at, bucket in totals.by_bucket:
        for name, mean in _means(metrics, bucket).items():
            series.setdefault(name, []).append(TimeStepMean(mean.runs, mean.value, to_datetime(at)))
    return Means(
        overall=_means(metrics, totals.overall),
        series=series,
        agents={agent: _means(metrics, of_agent) for agent, of_agent in totals.by_agent.items()},
        sessions=totals.sessions if sessions else None,
    )


def _means(metrics: Sequence[Metric], totals: cohorts.Totals) -> dict[str, Mean]:
    inexact = (bool(count) for _, count in totals[len(metrics) :])
    means = {}
    for metric, (runs, total) in zip(metrics, totals, strict=False):
        bound = bound_of_sum(next(inexact), next(inexact)) if metric.figures else None
        if runs:
            means[metric.name] = Mean(runs, total / runs, bound=bound)
    return means


def _grouping_limits(settings: Settings) -> dict[str, int]:
    """Return the usual query limits, and make a large GROUP BY spill to disk before it runs out of memory."""
    return settings.queries.limits() | {"max_bytes_before_external_group_by": settings.queries.memory // 2}
