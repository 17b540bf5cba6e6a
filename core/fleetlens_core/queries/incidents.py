"""The table `incidents`: one row for each occurrence of a problem.

A row may not show an operator's latest action yet. The incidents job writes that on its next tick.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.model.incident import MAX_EXAMPLES, Incident, IncidentStatus, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.name_hashes import name_hash, name_hash_sql
from fleetlens_core.store import Store, Values, in_chunks

TABLE = "incidents"

_MAX_IDS = 1000
_MAX_CHAIN_LINKS = 2000
_MAX_FLOOD_AGENTS = 20
_MAX_FLOOD_TITLES = 3


def insert(store: Store, incidents: Sequence[Incident]) -> None:
    store.insert(TABLE, incidents)


def by_ids(store: Store, ids: Iterable[str], limits: Values = None) -> list[Incident]:
    clauses = "FROM incidents FINAL WHERE id IN {ids:Array(String)}"
    return [
        incident
        for chunk in in_chunks(ids)
        for incident in store.select(Incident, clauses, {"ids": chunk}, limits)
    ]


def newest_open(store: Store, limit: int, *, notified_only: bool = False) -> list[Incident]:
    notified = " AND id IN (SELECT incident_id FROM notifications)" if notified_only else ""
    return store.select(
        Incident,
        f"FROM incidents FINAL WHERE ended_at IS NULL{notified} ORDER BY opened_at DESC LIMIT {limit:d}",
    )


def active_ids(store: Store, kinds: Sequence[Kind], limit: int) -> list[str]:
    """Return the newest incidents of these kinds that have an active finding, even if they were closed."""
    rows = store.rows(
        "SELECT id FROM incidents FINAL WHERE kind IN {kinds:Array(String)} AND active"
        f" ORDER BY opened_at DESC LIMIT {limit:d}",
        {"kinds": [kind.value for kind in kinds]},
    )
    return [incident_id for (incident_id,) in rows]


# Occurrences of a cause


def latest_with_cause(store: Store, cause: str) -> Incident | None:
    clauses = "FROM incidents FINAL WHERE cause = {cause:String} ORDER BY sequence DESC LIMIT 1"
    return next(iter(store.select(Incident, clauses, {"cause": cause})), None)


def latest_occurrences(
    store: Store,
    *,
    causes: Collection[str],
    services: Collection[str],
    agents: Collection[str],
    environments: Collection[str],
) -> list[Incident]:
    """Return the latest incident for each cause, service, agent and environment.

    An incident must have one of the causes, and one of the services or agents. All names that were not
    asked for count as a single name, because one cause may have occurred under any number of names.
    """
    service, agent, environment = (
        f"{name_hash_sql(column)} IN {{{column}s:Array(UInt64)}}"
        for column in ("service", "agent", "environment")
    )
    return store.select(
        Incident,
        f"""
        FROM incidents FINAL WHERE cause IN {{causes:Array(String)}} AND ({service} OR {agent})
        ORDER BY if({service}, sequence, 0) DESC, opened_at DESC
        LIMIT 1 BY cause, agent = service, if({service}, service, NULL), if({agent}, agent, NULL),
            if({environment}, environment, NULL)
        """,
        {
            "causes": list(causes),
            "services": [name_hash(name) for name in services],
            "agents": [name_hash(name) for name in agents],
            "environments": [name_hash(name) for name in environments],
        },
    )


def occurrences_since(
    store: Store, causes: Collection[str], agent_environments: Collection[tuple[str, str]], since: int
) -> dict[str, tuple[str, tuple[str, str]]]:
    """Return the cause and the (agent, environment) of each incident that had not ended by `since`, by id."""
    by_hash = {name_hash(*names): names for names in agent_environments}
    rows = store.rows(
        f"SELECT id, cause, {name_hash_sql('agent', 'environment')} AS names FROM incidents FINAL"
        " WHERE cause IN {causes:Array(String)} AND names IN {names:Array(UInt64)}"
        " AND ifNull(ended_at >= {since:Int64}, true)"
        f" ORDER BY opened_at DESC LIMIT {_MAX_IDS} BY cause, names",
        {"causes": list(causes), "names": list(by_hash), "since": since},
    )
    return {incident_id: (cause, by_hash[names]) for incident_id, cause, names in rows}


def previous_ids(store: Store, incident: Incident, limits: Values = None) -> dict[str, str]:
    """Return `previous_id` by id, for the incidents with the same cause that opened no later than this one.

    Other agents and environments may have had thousands of such incidents, so the incident's own come first.
    """
    rows = store.rows(
        "SELECT id, any(previous_id) FROM incidents WHERE cause = {cause:String}"
        " AND opened_at <= {opened_at:Int64} GROUP BY id ORDER BY id = {previous:String} DESC,"
        " max(agent = {agent:String}) + max(environment = {environment:String}) DESC,"
        f" max(opened_at) DESC LIMIT {_MAX_CHAIN_LINKS}",
        {
            "cause": incident.cause,
            "opened_at": incident.opened_at,
            "previous": incident.previous_id,
            "agent": incident.agent,
            "environment": incident.environment,
        },
        limits,
    )
    return dict(rows)


def newest_among(
    store: Store, ids: Sequence[str], *, preferred: Sequence[str], limit: int, limits: Values = None
) -> list[Incident]:
    """Return the `preferred` incidents and then the newest of `ids`. Withdrawn incidents are left out."""
    return store.select(
        Incident,
        "FROM incidents FINAL WHERE id IN {ids:Array(String)} AND resolution != 'withdrawn'"
        f" ORDER BY id IN {{preferred:Array(String)}} DESC, opened_at DESC LIMIT {limit:d}",
        {"ids": [*ids, *preferred], "preferred": list(preferred)},
        limits,
    )


# Lists for the API


@dataclass(frozen=True, kw_only=True)
class IncidentFilter:
    """An empty sequence allows any value."""

    statuses: Sequence[IncidentStatus] = ()
    severities: Sequence[Severity] = ()
    kinds: Sequence[Kind] = ()
    agents: Sequence[str] = ()
    environments: Sequence[str] = ()
    floods: Sequence[str] = ()
    """Ids of flood summaries. Selects the incidents that they count."""
    hide_flooded: bool = False
    """Leave out the incidents that reached every destination only as part of a flood summary."""
    since: int = 0
    until: int = END_OF_TIME
    """Selects the incidents that were ongoing at some time from `since` up to, but excluding, `until`."""


_CURRENT_STATUS = """multiIf(ended_at IS NOT NULL, toString(status), id IN {closed:Array(String)}, 'closed',
    id IN {resolved:Array(String)}, 'resolved', id IN {acknowledged:Array(String)}, 'acknowledged',
    toString(status))"""
_IN_FLOOD = "id IN (SELECT incident_id FROM alert_decisions FINAL WHERE flood_id IN {floods:Array(String)})"
_NOT_FLOODED = """id NOT IN (
    SELECT incident_id FROM alert_decisions FINAL GROUP BY incident_id HAVING min(flood_id != ''))"""


def matching(
    store: Store,
    wanted: IncidentFilter,
    statuses_from_actions: Mapping[str, str],
    *,
    before: tuple[int, str] | None = None,
    limit: int,
    limits: Values = None,
) -> list[Incident]:
    """Return a page of incidents, newest first. `before` is the `opened_at` and `id` of the last one read.

    When filtering by status, `statuses_from_actions` (by id) overrides the status of an open incident.
    """
    at, incident_id = before or (END_OF_TIME, "")
    filters = {
        "statuses": (f"{_CURRENT_STATUS} IN {{statuses:Array(String)}}", wanted.statuses),
        "severities": ("severity IN {severities:Array(String)}", wanted.severities),
        "kinds": ("kind IN {kinds:Array(String)}", wanted.kinds),
        "agents": ("hasAny(arrayPushBack(agents, agent), {agents:Array(String)})", wanted.agents),
        "environments": ("environment IN {environments:Array(String)}", wanted.environments),
        "floods": (_IN_FLOOD, wanted.floods),
    }
    conditions = "".join(f" AND {condition}" for condition, values in filters.values() if values)
    conditions += f" AND {_NOT_FLOODED}" if wanted.hide_flooded else ""
    return store.select(
        Incident,
        "FROM incidents FINAL WHERE resolution != 'withdrawn' AND (opened_at, id) < ({at:Int64}, {id:String})"
        " AND started_at < {until:Int64} AND ifNull(ended_at >= {since:Int64}, true)"
        f"{conditions} ORDER BY opened_at DESC, id DESC LIMIT {{limit:UInt32}}",
        {
            **{name: [str(value) for value in values] for name, (_, values) in filters.items()},
            **{
                status: [key for key, given in statuses_from_actions.items() if given == status]
                for status in ("closed", "resolved", "acknowledged")
            },
            "at": at,
            "id": incident_id,
            "since": wanted.since,
            "until": wanted.until,
            "limit": limit,
        },
        limits,
    )


# Flood summaries


class FloodTotals(NamedTuple):
    """Totals over the incidents in a flood summary. The lists, except `severities`, are only samples."""

    incidents: int
    ongoing: int
    recovered: int
    severities: list[str]
    sure: bool
    findings: int
    wasted_usd: float | None
    agent_count: int
    agents: list[str]
    environments: list[str]
    titles: list[str]
    examples: list[str]
    started_at: int
    first_held_at: int
    last_held_at: int


_HELD_BACK = "FROM alert_decisions FINAL WHERE flood_id = {id:String}"
# Each decision counts twice: under its destination's name, and under '' for the overall totals.
_FLOOD_TOTALS = f"""
    SELECT name, count(), countIf(ended_at IS NULL), countIf(resolution = 'recovered'),
        groupUniqArray(toString(severity)), max(sure), sum(findings), sum(wasted_usd), uniqExact(agent),
        arraySort(groupUniqArray({_MAX_FLOOD_AGENTS})(agent)), groupUniqArray(2)(environment),
        groupArraySorted({_MAX_FLOOD_TITLES})(title),
        groupArraySortedIf({MAX_EXAMPLES})(example, example != ''),
        min(started_at), min(held_at), max(held_at)
    FROM (
        SELECT id, ended_at, resolution, severity, sure, agent, environment, title, started_at,
            examples[1] AS example, JSONExtractUInt(impact, 'findings') AS findings,
            JSONExtract(impact, 'wasted_usd', 'Nullable(Float64)') AS wasted_usd
        FROM incidents FINAL WHERE resolution != 'withdrawn' AND id IN (SELECT incident_id {_HELD_BACK})
    ) AS held
    JOIN (
        SELECT incident_id AS id, arrayJoin([toString(destination), '']) AS name, max(created_at) AS held_at
        {_HELD_BACK} GROUP BY id, name
    ) AS decisions USING id
    GROUP BY name
"""


def flood_totals(store: Store, flood_id: str) -> tuple[FloodTotals | None, dict[str, FloodTotals]]:
    """Return a flood summary's overall totals (None if it is empty), and its totals for each destination."""
    totals = {name: FloodTotals(*values) for name, *values in store.rows(_FLOOD_TOTALS, {"id": flood_id})}
    return totals.pop("", None), totals
