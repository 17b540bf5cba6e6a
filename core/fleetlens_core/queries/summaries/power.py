"""The counts from which the coverage report works out how small a loss the cohort scan would find.

They cover the runs that the scan uses: those that are closed, except where the environment failed or the
model changed.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from zlib import crc32

from fleetlens_core.model.symptom import SYMPTOM_RATE
from fleetlens_core.queries.summaries import CLOSED_RUN, SINCE_HOUR
from fleetlens_core.queries.summaries.cohort_runs import EXCLUDED
from fleetlens_core.queries.summaries.coverage import Period
from fleetlens_core.store import Store, Values

_MAX_SCORES = 24
_SAMPLED_VALUES = 500_000  # in all, which bounds the memory that grouping by session takes

_SCANNED = f"""
    {CLOSED_RUN} AND {SINCE_HOUR} AND first_seen >= {{since:Int64}} AND first_seen < {{until:Int64}}
    AND NOT ({EXCLUDED})
"""
_STARTED = "least(started_at, last_seen)"  # a run cannot start after it arrived
# One row for each of a run's scores and for its symptom rate. Every run also has a row for the metric ''.
_VALUES = f"""
    summaries FINAL ARRAY JOIN arrayConcat(
        [('', 0.)],
        arrayMap((k, v) -> (concat('score:', toString(k)), toFloat64(v)), mapKeys(scores), mapValues(scores)),
        if(mapContains(measures, '{SYMPTOM_RATE}'), [('{SYMPTOM_RATE}', measures['{SYMPTOM_RATE}'])], [])
    ) AS each
    WHERE {_SCANNED} AND CRC32(agent) IN {{agents:Array(UInt32)}}
"""


def _checksums(agents: Iterable[str]) -> list[int]:
    """A thousand names could be too long for one parameter. A collision only returns an extra agent."""
    return [crc32(agent.encode()) for agent in agents]


class FleetTotals(NamedTuple):
    runs: int
    first_started: int
    last_started: int
    metrics: list[str]
    """The metrics that at least one run has a value for."""
    distinct_values: dict[str, int]
    """For each dimension."""


def fleet_totals(store: Store, period: Period, metrics: Mapping[str, str], limits: Values) -> FleetTotals:
    """Describe the runs of all agents. `metrics` maps names to SQL expressions, and scores are added."""
    [(runs, first, last, counts, scores, distinct)] = store.rows(
        f"""SELECT count(), min({_STARTED}), max({_STARTED}),
            [{", ".join(f"count({sql})" for sql in metrics.values())}],
            groupUniqArrayArray({_MAX_SCORES})(CAST(mapKeys(scores), 'Array(String)')),
            uniqMap(CAST(dimensions, 'Map(String, String)'))
        FROM summaries FINAL WHERE {_SCANNED}""",
        period.parameters(),
        limits,
    )
    names = [name for name, count in zip(metrics, counts, strict=True) if count]
    return FleetTotals(runs, first, last, [*names, *(f"score:{name}" for name in scores)], dict(distinct))


class ValueTotals(NamedTuple):
    """The runs of one agent that have a value for one metric."""

    runs: int
    runs_with_earlier: int
    """Also counts those that arrived before the period."""
    mean: float
    first_started: int


def value_totals(
    store: Store, period: Period, earliest: int, agents: Sequence[str], limits: Values
) -> dict[tuple[str, str], ValueTotals]:
    """Return totals by agent and metric, for the agents' most common scores and their symptom rate.

    The metric '' counts all of an agent's runs. Earlier runs are counted back to `earliest`.
    """
    rows = store.rows(
        f"""SELECT toString(agent) AS who, each.1 AS metric,
            countIf(first_seen >= {{start:Int64}} AS in_period) AS runs, count(), avgIf(each.2, in_period),
            minIf({_STARTED}, in_period)
        FROM {_VALUES} GROUP BY who, metric HAVING runs > 0
        ORDER BY startsWith(metric, 'score:'), runs DESC, metric LIMIT {_MAX_SCORES + 2} BY who""",
        period._replace(since=earliest).parameters() | {"start": period.since, "agents": _checksums(agents)},
        limits,
    )
    return {(agent, metric): ValueTotals(*totals) for agent, metric, *totals in rows}


class SessionTotals(NamedTuple):
    """Sums over a sample of whole sessions. A run without a session is a session of its own."""

    runs: int
    sessions: int
    total: float
    squares: float
    """The sum of the runs' values, and of their squares."""
    size_squares: int
    size_times_total: float
    total_squares: float
    """Sums over sessions, of products of a session's size and its total."""


def session_totals(
    store: Store, period: Period, values_by_agent: Mapping[str, int], max_session_runs: float, limits: Values
) -> dict[tuple[str, str], SessionTotals]:
    """Return totals by agent and metric, without sessions of over `max_session_runs` runs.

    `values_by_agent` says how many values each agent has. The busier an agent, the fewer of its sessions are
    read.
    """
    quota = _SAMPLED_VALUES // len(values_by_agent)
    rows = store.rows(
        f"""SELECT who, metric, sum(n) AS runs, count(), sum(s), sum(squares), sum(n * n), sum(n * s),
            sum(s * s)
        FROM (
            SELECT toString(agent) AS who, each.1 AS metric, count() AS n, sum(each.2) AS s,
                sum(each.2 * each.2) AS squares, halfMD5(if(session_id = '', trace_id, session_id)) AS session
            FROM {_VALUES} AND metric != ''
                AND session % transform(CRC32(who), {{agents:Array(UInt32)}}, {{one_in:Array(UInt64)}}, 1) = 0
            GROUP BY who, metric, session HAVING n <= {{largest:Float64}}
        ) GROUP BY who, metric ORDER BY runs DESC LIMIT {_MAX_SCORES + 1} BY who""",
        period.parameters()
        | {
            "agents": _checksums(values_by_agent),
            "one_in": [1 + values // quota for values in values_by_agent.values()],
            "largest": max_session_runs,
        },
        limits,
    )
    return {(agent, metric): SessionTotals(*totals) for agent, metric, *totals in rows}
