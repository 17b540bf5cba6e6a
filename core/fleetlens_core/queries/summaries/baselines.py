"""The summaries that the baselines job learns from, and that budgets are estimated from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from fleetlens_core.clock import HOUR
from fleetlens_core.model.norm import Norm, Quantiles
from fleetlens_core.model.run import REMOTE_PARENTS, Spending
from fleetlens_core.queries.common import IN_BATCHES, SLOW_QUERY
from fleetlens_core.queries.summaries import KNOWN_LLM_CALLS, LATEST_REVISION, SINCE_HOUR
from fleetlens_core.store import Store, Values

_MAX_GROUPS = 10_000  # agents or services in one answer
_MAX_SETTLED_SERVICES = 5000  # they must fit in one bound parameter
_NORM_FIGURES = {
    "llm_calls": KNOWN_LLM_CALLS,
    "tool_calls": "tool_calls",
    "tokens": "input_tokens + ifNull(output_tokens, 0)",
    "cost_usd": "cost_usd",
    "seconds": "(ended_at - started_at) / 1e9",
}


@dataclass(frozen=True)
class RecentRuns:
    """Selects the summaries that a learner reads: those in some batches, or else those in a time window."""

    batch_ids: Sequence[str] = ()
    since: int = 0
    """The start of the window. A trace is selected if it first arrived in that hour or later."""
    selected: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The learner's own selection from the batches, if it has one."""

    @property
    def table(self) -> str:
        """A subquery with the selected rows. Batches may hold several revisions of a trace."""
        if self.batch_ids:
            return f"(SELECT * FROM summaries WHERE {IN_BATCHES})"
        return f"(SELECT * FROM summaries FINAL WHERE {SINCE_HOUR})"

    def rows(self, store: Store, sql: str, **values: object) -> list[tuple[Any, ...]]:
        """Run a statement that reads from `table`. Reading a whole window may take minutes."""
        values |= {"ids": list(self.batch_ids), "since": self.since, "hour": self.since // HOUR}
        return store.rows(sql, values, None if self.batch_ids else SLOW_QUERY)


class ContextEnding(NamedTuple):
    """How a closed run ended after it was forecast to fill its context window."""

    trace_id: str
    agent: str
    service: str
    ended_at: int
    peak_share: float
    compacted_from: float
    ending: str


def count_traces(store: Store, recent: RecentRuns) -> int:
    return int(recent.rows(store, f"SELECT count() FROM {recent.table}")[0][0])


def settled_services(store: Store, recent: RecentRuns, max_open_share: float) -> tuple[int, list[int]]:
    """Return the number of runs, and the hashed names of the services that have few open runs."""
    [(runs, services)] = recent.rows(
        store,
        f"SELECT sum(runs), groupArrayIf({_MAX_SETTLED_SERVICES})(cityHash64(service), settled)"
        " FROM (SELECT service, count() AS runs, avg(state = 'open') <= {share:Float64} AS settled"
        f" FROM {recent.table} WHERE is_run GROUP BY service ORDER BY runs DESC)",
        share=max_open_share,
    )
    return runs, services


def norms_by_agent(store: Store, recent: RecentRuns, services: list[int], min_runs: int) -> dict[str, Norm]:
    """Measure the complete runs that did not loop. `services` comes from `settled_services`."""
    figures = ", ".join(
        f"if(count({figure}) >= {{min_runs:UInt32}}, quantilesDeterministic(0.5, 0.9, 0.99)"
        f"(toFloat64({figure}), cityHash64(trace_id)), [])"
        for figure in _NORM_FIGURES.values()
    )
    rows = recent.rows(
        store,
        f"SELECT agent, count() AS finished, {figures} FROM {recent.table}"
        " WHERE is_run AND state = 'complete' AND NOT has(finding_kinds, 'loop')"
        " AND cityHash64(service) IN {services:Array(UInt64)}"
        f" GROUP BY agent HAVING finished >= {{min_runs:UInt32}} ORDER BY finished DESC LIMIT {_MAX_GROUPS}",
        services=services,
        min_runs=min_runs,
    )
    return {
        agent: Norm(runs=runs, **dict(zip(_NORM_FIGURES, map(_quantiles, quantiles), strict=True)))
        for agent, runs, *quantiles in rows
    }


def agents_by_service(store: Store, recent: RecentRuns, max_agents: int) -> list[tuple[str, int, list[str]]]:
    """Return each service with the number of its complete runs, and up to `max_agents` of their agents."""
    return recent.rows(
        store,
        f"SELECT service, count() AS runs, groupUniqArray({max_agents:d})(toString(agent))"
        f" FROM {recent.table} WHERE is_run AND state = 'complete'"
        f" GROUP BY service ORDER BY runs DESC LIMIT {_MAX_GROUPS}",
    )


def _quantiles(values: list[float]) -> Quantiles | None:
    return Quantiles(p50=values[0], p90=values[1], p99=values[2]) if values else None


def remote_parent_shares(store: Store, recent: RecentRuns, min_traces: int) -> dict[str, float]:
    """For each service that is called remotely, return the share of closed traces with the caller's span."""
    rows = recent.rows(
        store,
        f"SELECT entry.1 AS called, avg(entry.2) FROM {recent.table}"
        f" ARRAY JOIN JSONExtractKeysAndValues(details, '{REMOTE_PARENTS}', 'UInt8') AS entry"
        " WHERE state != 'open' AND greatest(first_closed, last_seen) >= {since:Int64}"
        f" AND details LIKE '%{REMOTE_PARENTS}%'"
        f" GROUP BY called HAVING count() >= {{min_traces:UInt32}} ORDER BY count() DESC LIMIT {_MAX_GROUPS}",
        min_traces=min_traces,
    )
    return dict(rows)


def context_endings(store: Store, recent: RecentRuns) -> list[ContextEnding]:
    """Return the latest closed revision of each run whose context status has an ending, oldest first."""
    rows = recent.rows(
        store,
        "SELECT trace_id, agent, service, ended_at, measures['context_share'],"
        " JSONExtractFloat(details, 'context', 'compacted_from'),"
        " JSONExtractString(details, 'context', 'ending') AS ending FROM ("
        f""" SELECT * FROM {recent.table} WHERE is_run AND state != 'open' AND details LIKE '%"ending":"%'"""
        f" {LATEST_REVISION}) WHERE ending != '' ORDER BY started_at, trace_id",
    )
    return [ContextEnding(*row) for row in rows]


def latest_spending(
    store: Store, agent: str, category: str, since: int, max_runs: int, limits: Values = None
) -> list[Spending]:
    """Return an agent's latest closed runs that its environment did not fail. No category selects all."""
    return store.select(
        Spending,
        "FROM runs WHERE hour >= {hour:UInt32} AND agent = {agent:String} AND state != 'open'"
        " AND ({category:String} = '' OR dimensions['task_category'] = {category:String})"
        " AND measures['environment_failure'] = 0 ORDER BY ended_at DESC LIMIT {max_runs:UInt32}",
        {"hour": since // HOUR, "agent": agent, "category": category, "max_runs": max_runs},
        limits,
    )
