"""Plain means of several metrics from one scan, for the charts that show no intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fleetlens_analytics.cohorts.metrics import metric_named
from fleetlens_analytics.cohorts.selection import check_dimensions, closed_between, matching, scan_limits
from fleetlens_core.clock import to_datetime
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


@dataclass(frozen=True)
class Mean:
    runs: int
    """Closed runs that show the metric."""
    value: float


@dataclass(frozen=True)
class StepMean(Mean):
    at: datetime


@dataclass(frozen=True)
class Means:
    """By metric. Where no run shows a metric, it is left out."""

    overall: dict[str, Mean]
    series: dict[str, list[StepMean]]
    agents: dict[str, dict[str, Mean]]
    """By agent first, from the busiest down."""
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
    """Only one of `names` may be a score. `agents` is how many to give. Counting `sessions` is slow."""
    check_dimensions(where or {}, settings)
    metrics = [metric_named(name) for name in names]
    values: dict[str, Any] = {"step": step, "agents": agents}
    for metric in metrics:
        values |= metric.parameters
    condition = f"{closed_between(since, until, values)} AND {matching(where or {}, 'where', values)}"
    shown = ", ".join(f"{metric.number} AS x{n}" for n, metric in enumerate(metrics))
    sums = ", ".join(f"(countIf(isFinite(x{n})), sumIf(x{n}, isFinite(x{n})))" for n in range(len(metrics)))
    session = "cityHash64(if(session_id = '', trace_id, session_id))" if sessions else "0"
    [(steps, busiest, session_count)] = store.rows(
        f"""
        SELECT arraySort(groupArrayIf((bucket, sums), of_step)),
            arraySlice(arraySort(groupArrayIf((-runs, agent, sums), NOT of_step)), 1, {{agents:UInt32}}),
            uniqExactArrayIf(sessions, of_step)
        FROM (
            SELECT bucket, agent, grouping(bucket) = 0 AS of_step, count() AS runs, [{sums}] AS sums,
                groupArrayIf(session, {sessions:d}) AS sessions
            FROM (
                SELECT intDiv(started_at, {{step:Int64}}) AS bucket, agent, {session} AS session, {shown}
                FROM runs WHERE {condition}
            )
            GROUP BY GROUPING SETS ((bucket), (agent))
        )""",
        values,
        scan_limits(settings),
    )
    series: dict[str, list[StepMean]] = {}
    for bucket, of_step in steps:
        for name, mean in _means(names, of_step).items():
            series.setdefault(name, []).append(StepMean(mean.runs, mean.value, to_datetime(bucket * step)))
    totals = [[sum(each[n][part] for _, each in steps) for part in (0, 1)] for n in range(len(names))]
    return Means(
        overall=_means(names, totals),
        series=series,
        agents={agent: _means(names, of_agent) for _, agent, of_agent in busiest},
        sessions=session_count if sessions else None,
    )


def _means(names: Sequence[str], sums: Sequence[Sequence[Any]]) -> dict[str, Mean]:
    return {name: Mean(runs, total / runs) for name, (runs, total) in zip(names, sums, strict=True) if runs}
