"""What an explanation reads from `summaries`: an incident's runs, and the runs that they are compared with.

`badness` is an SQL expression from `fleetlens_analytics.cohorts.metrics`, never from a request.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fleetlens_core.clock import DAY, END_OF_TIME, HOUR
from fleetlens_core.model.blame import DETAILS
from fleetlens_core.queries.summaries.cohorts import in_cohort
from fleetlens_core.store import Store, Values

BLOCKED_BY_ENVIRONMENT = f"JSONHas(details, '{DETAILS}', 'blow')"
"""An error from the environment stopped the run. Unlike the failure's cause, this needs no score."""
HAS_FINDING = "hasAny(finding_kinds, {kinds:Array(String)})"

UNNAMED = ""
"""The agent of a run that has a finding before its root span has named the agent."""

_MAIN_FINDINGS = (
    "incident_findings FINAL WHERE incident_id = {incident:String} AND status != 'withdrawn' AND NOT related"
)
# As in the incident's own figures, warnings count only until one of them has come true.
_IN_INCIDENT = (
    f"trace_id IN (SELECT trace_id FROM {_MAIN_FINDINGS} AND stage IN"
    f" (SELECT arrayJoin([0, argMax(stage, (NOT informational, sure, stage))]) FROM {_MAIN_FINDINGS}))"
)
_MAX_AGENTS = 200
_MAX_CASES = 10_000
_MAX_STRATA = 5000
_MAX_VALUES = 2000
_MOST_AFFECTED = 5
_GROUPS = {
    "agents": "named_agent",
    "tenants": "dimensions['tenant']",
    "users": "user_id",
    "sessions": "session_id",
}


@dataclass(frozen=True)
class Problem:
    """Divides some agents' runs into *affected* and *compared* ones, and each of those into bad and healthy.

    The affected runs have the values in `release`, and started from `onset` to `until`. The compared runs are
    the others since `since`. A run whose `badness` is NULL is in neither group.
    """

    agents: Sequence[str]
    onset: int
    badness: str
    since: int = 0
    until: int = END_OF_TIME
    where: Mapping[str, str] = field(default_factory=dict)
    """Dimension values that all the runs must have."""
    release: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    threshold: float = 0.5
    """A run is bad if its badness is above this."""
    incident_id: str = ""
    """If set, the bad affected runs are exactly those with a finding in this incident, even if still open."""


def _started(problem: Problem, values: dict[str, Any]) -> str:
    """Return the condition for the agents' runs in the period. A sender's clock may be a day ahead."""
    values.update(
        agents=list(problem.agents),
        since=problem.since,
        until=problem.until,
        hour=max(problem.since - DAY, 0) // HOUR,
    )
    agents = "agent IN {agents:Array(String)}" if problem.agents else "1"
    return (
        "hour >= {hour:UInt32} AND started_at >= {since:Int64} AND started_at < {until:Int64}"
        f" AND {agents} AND {in_cohort(problem.where, 'where', values)}"
    )


def _divided(problem: Problem) -> tuple[str, dict[str, Any]]:
    """Return a subquery that adds `named_agent`, `badness`, `affected` and `bad`, and its parameters."""
    values = {**problem.parameters, "onset": problem.onset, "threshold": problem.threshold}
    in_period = f"started_at >= {{onset:Int64}} AND {in_cohort(problem.release, 'release', values)}"
    badness = f"if(state = 'open', NULL, toFloat64({problem.badness}))"
    agent, selected = "agent", _started(problem, values)
    if problem.incident_id:
        agent = f"if({_IN_INCIDENT} AND agent = service AND NOT has_root, '{UNNAMED}', agent)"
        selected = f"hour >= {{hour:UInt32}} AND (({selected}) OR {_IN_INCIDENT})"
        values["incident"] = problem.incident_id
        # A run of the same period whose finding is in another incident is neither bad here nor healthy.
        badness = f"multiIf({_IN_INCIDENT}, 1, {in_period} AND {problem.badness}, NULL, {badness})"
        in_period = f"({in_period}) OR {_IN_INCIDENT}"
    return (
        f"(SELECT *, {agent} AS named_agent, {badness} AS badness, {in_period} AS affected,"
        " ifNull(badness > {threshold:Float64}, 0) AS bad"
        f" FROM runs WHERE {selected} AND badness IS NOT NULL)"
    ), values


def agents_and_runs(store: Store, problem: Problem, limits: Values) -> dict[str, int]:
    """Count the runs from `since` to `until`, for the busiest agents."""
    values: dict[str, Any] = {}
    sql = f"SELECT agent, count() AS n FROM runs WHERE {_started(problem, values)} GROUP BY agent"
    return dict(store.rows(f"{sql} ORDER BY n DESC, agent LIMIT {_MAX_AGENTS}", values, limits))


def usual_badness(store: Store, problem: Problem, quantile: float, limits: Values) -> float | None:
    """Return a quantile of the compared runs' badness, or None if there are none."""
    runs, values = _divided(problem)
    sql = f"SELECT quantileExactOrNull({quantile:f})(badness) FROM {runs} WHERE NOT affected"
    found: float | None = store.scalar(sql, values, limits)
    return found


class Stratum(NamedTuple):
    """Counts of the runs of one agent and task category."""

    agent: str
    category: str
    affected: int
    affected_bad: int
    compared: int
    compared_bad: int


def count_strata(store: Store, problem: Problem, limits: Values) -> list[Stratum]:
    """If there are too many categories, they are ids, and the runs are counted by agent alone."""
    runs, values = _divided(problem)
    for category in ("dimensions['task_category']", "''"):
        rows = store.rows(
            f"SELECT named_agent, {category} AS category, countIf(affected), countIf(affected AND bad),"
            f" countIf(NOT affected), countIf(NOT affected AND bad) FROM {runs}"
            f" GROUP BY named_agent, category LIMIT {_MAX_STRATA}",
            values,
            limits,
        )
        if len(rows) < _MAX_STRATA:
            break
    return [Stratum(*row) for row in rows]


class SampledRun(NamedTuple):
    trace_id: str
    first_seen: int
    agent: str
    affected: bool
    bad: bool
    spans: int


def sample_runs(store: Store, problem: Problem, each: int, limits: Values) -> list[SampledRun]:
    """Return up to `each` random runs of each of the four groups, in random order.

    The sampler's choice follows the trace id's last digits, so a hash of the id is independent of it.
    """
    runs, values = _divided(problem)
    rows = store.rows(
        f"SELECT trace_id, first_seen, named_agent, toBool(affected) AS a, toBool(bad) AS b, spans"
        f" FROM {runs} ORDER BY cityHash64(trace_id) LIMIT {each:d} BY a, b",
        values,
        limits,
    )
    return [SampledRun(*row) for row in rows]


def list_bad_runs(
    store: Store, problem: Problem, *, arrived_since: int = 0, kept: bool = False, limit: int, limits: Values
) -> dict[str, int]:
    """Return the `first_seen` time of the bad affected runs by trace id, the first to arrive first."""
    runs, values = _divided(problem)
    is_kept = "trace_id IN (SELECT trace_id FROM verdicts WHERE hour >= {first_hour:UInt32} AND kept)"
    rows = store.rows(
        f"SELECT trace_id, first_seen FROM {runs} WHERE affected AND bad AND first_seen >= {{arrived:Int64}}"
        f" AND {is_kept if kept else 1} ORDER BY first_seen, trace_id LIMIT {limit:d}",
        {**values, "arrived": arrived_since, "first_hour": values["hour"]},
        limits,
    )
    return dict(rows)


def regression_set_runs(store: Store, problem: Problem, limits: Values) -> dict[str, int]:
    """Return the kept bad runs that a regression set holds, as `list_bad_runs` does."""
    return list_bad_runs(store, problem, kept=True, limit=_MAX_CASES, limits=limits)


class GroupCount(NamedTuple):
    distinct: int
    runs_without: int
    largest: list[tuple[str, int]]


def count_affected(store: Store, problem: Problem, limits: Values) -> dict[str, GroupCount]:
    """Count the bad affected runs' `agents`, `tenants`, `users` and `sessions`."""
    runs, values = _divided(problem)
    pairs = ", ".join(f"('{name}', toString({sql}))" for name, sql in _GROUPS.items())
    rows = store.rows(
        "SELECT pair.1 AS part, countIf(pair.2 != ''), sumIf(n, pair.2 = ''),"
        f" groupArraySortedIf({_MOST_AFFECTED})((-toInt64(n), pair.2), pair.2 != '')"
        f" FROM (SELECT arrayJoin([{pairs}]) AS pair, count() AS n FROM {runs} WHERE affected AND bad"
        " GROUP BY pair) GROUP BY part",
        values,
        limits,
    )
    return dict.fromkeys(_GROUPS, GroupCount(0, 0, [])) | {
        part: GroupCount(distinct, without, [(name, -n) for n, name in largest])
        for part, distinct, without, largest in rows
    }


class UsedValue(NamedTuple):
    agent: str
    dimension: str
    value: str
    first_seen: int
    last_seen: int
    runs: int
    sessions: int


def used_values(store: Store, problem: Problem, dimensions: Sequence[str], limits: Values) -> list[UsedValue]:
    """Return when each agent used each value of these dimensions, the most used first."""
    values: dict[str, Any] = {"names": list(dimensions)}
    rows = store.rows(
        "SELECT agent, pair.1 AS dimension, pair.2 AS value, min(started_at), max(started_at), count() AS n,"
        " uniq(if(session_id = '', trace_id, session_id)) FROM runs ARRAY JOIN dimensions AS pair"
        f" WHERE {_started(problem, values)} AND dimension IN {{names:Array(String)}}"
        f" GROUP BY agent, dimension, value ORDER BY n DESC, agent, dimension, value LIMIT {_MAX_VALUES}",
        values,
        limits,
    )
    return [UsedValue(*row) for row in rows]


def runs_before(
    store: Store, problem: Problem, times: Sequence[int], limits: Values
) -> dict[str, dict[int, int]]:
    """Return, by agent and time, the number of runs that started before that time."""
    values: dict[str, Any] = {"times": list(times)}
    rows = store.rows(
        "SELECT agent, sumForEach(arrayMap(at -> started_at < at, {times:Array(Int64)})) FROM runs"
        f" WHERE {_started(problem, values)} GROUP BY agent",
        values,
        limits,
    )
    return {agent: dict(zip(times, counts, strict=True)) for agent, counts in rows}


def bad_runs_by_value(
    store: Store, problem: Problem, dimensions: Sequence[str], limits: Values
) -> dict[tuple[str, str, str], tuple[int, int]]:
    """Count the bad affected runs, and all runs since the onset, by agent, dimension and value."""
    runs, values = _divided(problem)
    rows = store.rows(
        "SELECT agent, pair.1 AS dimension, pair.2 AS value, countIf(affected AND bad) AS n, count()"
        f" FROM {runs} ARRAY JOIN dimensions AS pair"
        " WHERE (affected OR started_at >= {onset:Int64}) AND dimension IN {names:Array(String)}"
        f" GROUP BY agent, dimension, value ORDER BY n DESC LIMIT {_MAX_VALUES}",
        {**values, "names": list(dimensions)},
        limits,
    )
    return {(agent, dimension, value): (bad, runs) for agent, dimension, value, bad, runs in rows}
