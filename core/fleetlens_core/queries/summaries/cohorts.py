"""Metrics aggregated by cohort and over time, and the conditions that select a cohort's runs.

A `metric` argument is an SQL expression that gives a Float64 for one run, or NaN if the run has no value.
The expressions come from `fleetlens_analytics.cohorts.metrics`, never from a request.

A judge scores a steered sample. So each of its scores is weighted by one over the run's chance of being
judged, and only the scores of one grader count. The sums are then scaled so that the weights add up to the
number of runs, which lets callers treat them as plain sums.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.score import JUDGE_CHANCE, JUDGE_GRADER
from fleetlens_core.queries.judge_calls import grader_of_period
from fleetlens_core.queries.summaries import DIMENSIONS_WITH_A_COLUMN, may_be_high, may_be_low
from fleetlens_core.store import Store, Values

MAX_BUCKETS = 1_000
"""The maximum number of time buckets in one series."""

_CELLS_PER_SERIES = 2 * MAX_BUCKETS
_UNMEASURED_CELL = 65_535
_MAX_SCORE_NAMES = 200
_MAX_AGENTS_OF_A_VALUE = 50

Ranking = Literal["runs", "total", "highest_share", "lowest_share", "highest_amount"]
"""An order of cohorts. The last three discount a cohort's mean by how little is known about it."""


def _lower_bound(share: str) -> str:
    """The low end of Wilson's interval at two standard errors, with each session counted as one run."""
    spread = f"sqrt(greatest(sessions * {share} * (1 - {share}), 0) + 1)"
    return f"(sessions * {share} + 2 - 2 * {spread}) / (sessions + 4)"


_RANKINGS: dict[Ranking, str] = {
    "runs": "measured",
    "total": "total",
    "highest_share": _lower_bound("(total / measured)"),
    "lowest_share": _lower_bound("(1 - total / measured)"),
    # Two standard errors down, if an amount's standard deviation is about its mean.
    "highest_amount": "total / measured * exp(-2 / sqrt(sessions))",
}


@dataclass(frozen=True)
class Selection:
    """The closed runs that started in [`since`, `until`) and have all the dimension values in `where`."""

    since: int
    until: int
    where: Mapping[str, str]

    def condition(self, values: dict[str, Any]) -> str:
        """Return the SQL condition, and add its parameters to `values`."""
        # A run is stored after it starts, so older partitions can be skipped. The extra day allows for a
        # sender whose clock is ahead.
        values.update(since=self.since, until=self.until, first_hour=max(self.since - DAY, 0) // HOUR)
        return (
            "state != 'open' AND hour >= {first_hour:UInt32}"
            " AND started_at >= {since:Int64} AND started_at < {until:Int64}"
            f" AND {in_cohort(self.where, 'where', values)}"
        )


def in_cohort(cohort: Mapping[str, str], prefix: str, values: dict[str, Any]) -> str:
    """Return an SQL condition for a cohort's runs. Its parameters, named `prefix`..., go in `values`."""
    conditions = ["1"]
    for position, (name, value) in enumerate(cohort.items()):
        values[f"{prefix}_value{position}"] = value
        stored = _dimension(name, f"{prefix}_name{position}", values)
        conditions.append(f"{stored} = {{{prefix}_value{position}:String}}")
    return f"({' AND '.join(conditions)})"


def _dimension(name: str, parameter: str, values: dict[str, Any]) -> str:
    """Return SQL for a run's value of a dimension, and add the parameter that it needs to `values`."""
    if name in DIMENSIONS_WITH_A_COLUMN:
        return name
    values[parameter] = name
    return f"dimensions[{{{parameter}:String}}]"


def score_names(store: Store, selection: Selection, limits: Values) -> list[str]:
    """Return the names of the selected runs' scores, the most common first."""
    values: dict[str, Any] = {}
    # FINAL would cost several times as much. Without it, old versions of a summary can only affect the order.
    rows = store.rows(
        "SELECT arrayJoin(mapKeys(scores)) AS score FROM summaries"
        f" WHERE is_run AND {selection.condition(values)}"
        f" GROUP BY score ORDER BY count() DESC, score LIMIT {_MAX_SCORE_NAMES}",
        values,
        limits,
    )
    return [name for (name,) in rows]


class Lifetime(NamedTuple):
    """When the first and the last run with one value of a dimension started."""

    first: int
    last: int
    runs: int
    agents: Sequence[str]


def lifetimes(
    store: Store, selection: Selection, dimension: str, wanted: Sequence[str], limits: Values
) -> dict[str, Lifetime]:
    """Return the lifetime of each wanted value. There is no FINAL, so `runs` may count a run twice."""
    values: dict[str, Any] = {"wanted": list(wanted)}
    rows = store.rows(
        f"SELECT {_dimension(dimension, 'name', values)} AS value, min(started_at), max(started_at), count(),"
        f" groupUniqArray({_MAX_AGENTS_OF_A_VALUE})(agent) FROM summaries"
        f" WHERE is_run AND {selection.condition(values)} AND value IN {{wanted:Array(String)}}"
        " GROUP BY value",
        values,
        limits,
    )
    return {value: Lifetime(*rest) for value, *rest in rows}


def _weight(
    store: Store, selection: Selection, metric: str, values: Mapping[str, Any], limits: Values
) -> str:
    """Return SQL for the weight of a run's value. It is 0 for a value that must be left out."""
    if "{score:String}" not in metric:
        return "1"
    grader = grader_of_period(store, values["score"], selection.since, selection.until, limits)
    if grader is None:
        return "1"
    chance, own = (f"measures['{key}' || {{score:String}}]" for key in (JUDGE_CHANCE, JUDGE_GRADER))
    return f"if({chance} > 0 AND {own} = {grader:d}, 1 / {chance}, 0)"


def has_value(
    store: Store, metric: str, metric_values: Mapping[str, str], since: int, until: int, limits: Values
) -> str:
    """Return an SQL condition for the runs that a mean of the metric counts, over this time range."""
    return _counts(metric, _weight(store, Selection(since, until, {}), metric, metric_values, limits))


def _counts(metric: str, weight: str) -> str:
    return f"isFinite({metric}) AND {weight} > 0"


class Sums(NamedTuple):
    """Sums over sessions, where `n` is the number of runs in a session and `s` is the sum of their values."""

    sessions: int
    n: int
    s: float
    nn: float
    ns: float
    ss: float
    quantiles: Sequence[float]
    """The median and the 95th percentile of the runs' values. Empty unless they were requested."""
    may_be_low: bool
    may_be_high: bool
    """Whether any of the runs' values is a lower bound, or an upper bound."""


class CohortSums(NamedTuple):
    dimension_values: list[str]
    total: Sums | None
    """None if no run has a value."""
    unmeasured: int
    """The number of runs that have no value."""
    series: list[list[tuple[int, Sums]]]
    """For each of the requested `time_steps`, the start time and the sums of each bucket that has runs."""


class Overall(NamedTuple):
    """The sums over every cohort, including those that a limit leaves out."""

    closed_runs: int = 0
    measured_runs: int = 0
    weight: float = 0
    weighted_sum: float = 0
    may_be_low: bool = False
    may_be_high: bool = False


def start_times(
    store: Store, selection: Selection, metric: str, metric_values: Mapping[str, str], limits: Values
) -> tuple[int, int] | None:
    """Return when the first and the last run with a value started. There is no FINAL, so this is rough."""
    values: dict[str, Any] = {**metric_values}
    [(runs, first, last)] = store.rows(
        "SELECT count(), min(started_at), max(started_at) FROM summaries"
        f" WHERE is_run AND {selection.condition(values)} AND isFinite({metric})",
        values,
        limits,
    )
    return (first, last) if runs else None


def sums_by_cohort(
    store: Store,
    selection: Selection,
    metric: str,
    metric_values: Mapping[str, str],
    *,
    by: Sequence[str],
    time_steps: Sequence[int],
    quantiles: bool,
    figures: Sequence[str],
    rankings: Sequence[Ranking],
    limit: int,
    limits: Values,
) -> tuple[list[CohortSums], Overall]:
    """Return the first `limit` cohorts that have values, with the `limit` largest that have none.

    Several `rankings` take turns: the first cohort of each comes before the second of any.

    `metric_values` holds the parameters of `metric`. `time_steps` are bucket lengths in nanoseconds.
    `figures` are the fields of a run whose bounds apply to the metric.

    Most of the work is grouping the runs by cohort, time bucket and session. A single 64-bit key makes that
    several times cheaper than three keys. So each cohort is a hash, and each bucket is a numbered cell.
    Every run counts in cell 0, which is the whole time range, and in one cell for each of `time_steps`.
    A run without a value counts only in `_UNMEASURED_CELL`.
    """
    values: dict[str, Any] = {**metric_values, "limit": limit}
    condition = selection.condition(values)
    keys = [_dimension(name, f"by{position}", values) for position, name in enumerate(by)]
    first_cells = [1 + position * _CELLS_PER_SERIES for position in range(len(time_steps))]
    cells = (
        f"toUInt16(intDiv(started_at, {step:d}) - {selection.since // step - first:d})"
        for step, first in zip(time_steps, first_cells, strict=True)
    )
    collected, percentiles = ("groupArray(x)", "quantilesArray(0.5, 0.95)(xs)") if quantiles else ("0", "[]")
    weight = _weight(store, selection, metric, values, limits)
    orders = [f"if(measured > 0, toFloat64({_RANKINGS[each]}), size) DESC, cohort" for each in rankings]
    turns = (
        f"row_number() OVER (PARTITION BY measured > 0 ORDER BY {order}) * {len(orders)} + {turn}"
        for turn, order in enumerate(orders)
    )
    order = orders[0] if len(orders) == 1 else f"least({', '.join(turns)})"
    rows = store.rows(
        f"""
        SELECT cohort, by_cell, (
            sum(closed) OVER (), sum(measured) OVER (), sum(weight) OVER (), sum(weighted) OVER (),
            max(has_low) OVER (), max(has_high) OVER ()
        ) FROM (
        SELECT cohort, arraySort(each -> each.1, groupArray(sums)) AS by_cell, toFloat64(max(runs)) AS size,
            sumIf(runs, cell = 0) AS measured, sumIf(sums.2, cell = 0) AS sessions,
            sumIf(sums.4, cell = 0) AS total, sumIf(runs, cell IN (0, {_UNMEASURED_CELL})) AS closed,
            sumIf(runs / k, cell = 0) AS weight, sumIf(sums.4 / k, cell = 0) AS weighted,
            maxIf(sums.9, cell = 0) AS has_low, maxIf(sums.10, cell = 0) AS has_high
        FROM (
            SELECT cohort, cell, sum(session_runs) AS runs, runs / sum(n) AS k, (
                cell, count(), runs, k * sum(s), k * k * sum(n * n), k * k * sum(n * s), k * k * sum(s * s),
                {percentiles}, max(any_low), max(any_high)
            ) AS sums
            FROM (
                SELECT any(of_run) AS cohort, any(each_cell) AS cell, count() AS session_runs,
                    {"session_runs" if weight == "1" else "sum(w)"} AS n, sum(w * x) AS s, {collected} AS xs,
                    max(low) AS any_low, max(high) AS any_high
                FROM (
                    SELECT {_hash(keys)} AS of_run, {_counts(metric, weight)} AS counts,
                        if(counts, {metric}, 0) AS x, if(counts, {weight}, 1) AS w,
                        ({may_be_low(*figures)}) AS low, ({may_be_high(*figures)}) AS high,
                        if(counts, [{", ".join(["0", *cells])}], [{_UNMEASURED_CELL}]) AS cells,
                        if(counts, cityHash64(of_run, if(session_id = '', trace_id, session_id)), of_run)
                            AS session
                    FROM runs WHERE {condition}
                )
                ARRAY JOIN cells AS each_cell
                GROUP BY session + each_cell
            )
            GROUP BY cohort, cell
        )
        GROUP BY cohort
        ) ORDER BY {order} LIMIT {{limit:UInt32}} BY measured > 0""",
        values,
        limits,
    )
    names = _values_by_hash(store, keys, [cohort for cohort, *_ in rows], condition, values, limits)
    cohorts = []
    for cohort, buckets, _ in rows:
        if cohort not in names:
            continue
        series = [
            [
                ((selection.since // step + cell - first) * step, Sums(*sums))
                for cell, *sums in buckets
                if first <= cell < first + _CELLS_PER_SERIES
            ]
            for step, first in zip(time_steps, first_cells, strict=True)
        ]
        total = Sums(*buckets[0][1:]) if buckets[0][0] == 0 else None
        unmeasured = Sums(*buckets[-1][1:]).n if buckets[-1][0] == _UNMEASURED_CELL else 0
        cohorts.append(CohortSums(names[cohort], total, unmeasured, series))
    return cohorts, Overall(*rows[0][2]) if rows else Overall()


def _hash(keys: Sequence[str]) -> str:
    return f"cityHash64({', '.join(keys) or '0'})"


def _values_by_hash(
    store: Store,
    keys: Sequence[str],
    hashes: list[int],
    condition: str,
    values: Mapping[str, Any],
    limits: Values,
) -> dict[int, list[str]]:
    """Return the dimension values behind each cohort hash.

    Any version of a summary will do, so there is no FINAL. The LIMIT stops the scan once all are found.
    """
    if not keys or not hashes:
        return {cohort: [] for cohort in hashes}
    rows = store.rows(
        f"SELECT DISTINCT {_hash(keys)} AS cohort, {', '.join(keys)} FROM summaries"
        f" WHERE {condition} AND cohort IN {{hashes:Array(UInt64)}} LIMIT {len(hashes)}",
        {**values, "hashes": hashes},
        limits,
    )
    return {cohort: names for cohort, *names in rows}


Totals = Sequence[tuple[int, float]]
"""For each metric, the number of runs that have a value and the sum of those values."""


class MetricTotals(NamedTuple):
    by_bucket: list[tuple[int, Totals]]
    """Each bucket's start time and totals, in time order."""
    by_agent: dict[str, Totals]
    """The agent with the most runs comes first."""
    sessions: int
    overall: Totals


def metric_totals(
    store: Store,
    selection: Selection,
    metrics: Sequence[str],
    metric_values: Mapping[str, str],
    *,
    step: int,
    agents: int,
    count_sessions: bool,
    limits: Values,
) -> MetricTotals:
    """Total several metrics in one scan, by time bucket and for the `agents` busiest agents."""
    values: dict[str, Any] = {**metric_values, "step": step, "agents": agents}
    columns = ", ".join(
        f"{metric} AS x{n}, {_weight(store, selection, metric, values, limits)} AS w{n},"
        f" isFinite(x{n}) AND w{n} > 0 AS has{n}"
        for n, metric in enumerate(metrics)
    )
    sums = ", ".join(
        f"(countIf(has{n}), toFloat64(sumIf(w{n}, has{n})), sumIf(w{n} * x{n}, has{n}))"
        for n in range(len(metrics))
    )
    session = "cityHash64(if(session_id = '', trace_id, session_id))" if count_sessions else "0"
    [(buckets, busiest, sessions)] = store.rows(
        f"""
        SELECT arraySort(groupArrayIf((bucket, sums), of_step)),
            arraySlice(arraySort(groupArrayIf((-runs, agent, sums), NOT of_step)), 1, {{agents:UInt32}}),
            uniqExactArrayIf(sessions, of_step)
        FROM (
            SELECT bucket, agent, grouping(bucket) = 0 AS of_step, count() AS runs, [{sums}] AS sums,
                groupArrayIf(session, {count_sessions:d}) AS sessions
            FROM (
                SELECT intDiv(started_at, {{step:Int64}}) AS bucket, agent, {session} AS session, {columns}
                FROM runs WHERE {selection.condition(values)}
            )
            GROUP BY GROUPING SETS ((bucket), (agent))
        )""",
        values,
        limits,
    )
    overall = [[sum(each[n][part] for _, each in buckets) for part in range(3)] for n in range(len(metrics))]
    return MetricTotals(
        [(bucket * step, _scaled(totals)) for bucket, totals in buckets],
        {agent: _scaled(totals) for _, agent, totals in busiest},
        sessions,
        _scaled(overall),
    )


def _scaled(weighted: Sequence[Sequence[Any]]) -> Totals:
    """Convert each metric's runs, sum of weights and weighted sum."""
    return [(runs, total * (runs / weight) if runs else 0.0) for runs, weight, total in weighted]
