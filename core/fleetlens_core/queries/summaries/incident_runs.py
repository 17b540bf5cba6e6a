"""What the incidents job reads from `summaries`: traffic counts, and the runs that an incident could affect.

Each function answers for many incidents in one statement. With one statement for each incident, a flood
of incidents would delay every other alert by minutes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fleetlens_core.clock import MINUTE
from fleetlens_core.model.incident import IMPACT_WINDOW, Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.score import JUDGE_CHANCE
from fleetlens_core.queries.name_hashes import name_hash, name_hash_sql
from fleetlens_core.queries.traffic import SLOT, TrafficCount, counts_from
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import batch_floor

_KEYS_PER_QUERY = 500


def count_traffic(store: Store, since: int, until: int, limit: int) -> list[TrafficCount]:
    """Count runs and scores by slot, in the summaries written during the period.

    A run counts in every slot in which its spans arrived. A summary that was written only because the run
    timed out does not count as the arrival of a score. A judge's scores are not counted, because steering
    moves them from one agent to another.
    """
    rows = store.rows(
        f"""
        SELECT intDiv(if(score = '', last_seen, inserted_at), {SLOT}) AS slot,
            dimensions['environment'] AS environment, service, agent, score, uniqExact(trace_id)
        FROM summaries ARRAY JOIN arrayPushFront(CAST(mapKeys(scores), 'Array(String)'), '') AS score
        WHERE is_run AND batch_id >= {{first:String}} AND batch_id < {{end:String}}
            AND NOT mapContains(measures, '{JUDGE_CHANCE}' || score)
            AND (score = '' OR state != 'incomplete' OR inserted_at - first_closed > {MINUTE})
        GROUP BY slot, environment, service, agent, score ORDER BY slot DESC LIMIT {limit:d}
        """,
        {"first": batch_floor(since), "end": batch_floor(until)},
    )
    return counts_from(rows)


class RunScope(NamedTuple):
    """Selects the runs that an incident could affect. None means any agent or any environment."""

    agents: tuple[str, ...] | None
    service: str
    agent_unknown: bool
    environment: str | None

    @classmethod
    def of(cls, incident: Incident) -> "RunScope":
        any_environment = not incident.environment and (incident.agent_unknown or not incident.agent)
        return cls(
            agents=tuple(incident.agents) if incident.agent else None,
            service=incident.service,
            agent_unknown=incident.agent_unknown,
            environment=None if any_environment else incident.environment,
        )


class Lookup(NamedTuple):
    """The runs to examine for one incident."""

    scope: RunScope
    revised_since: int
    """Only runs whose summary was written since this time are read."""
    at: int
    """The time with which the runs are compared. Each function below says how."""


def count_recent(store: Store, lookups: Mapping[str, Lookup]) -> dict[str, tuple[int, int]]:
    """Return, by incident id, the number of runs and of sessions that ended after `at - IMPACT_WINDOW`."""
    recent = f"ended_at > at - {IMPACT_WINDOW}"
    columns = (
        f"uniqExactIf(trace_id, {recent}), uniqExactIf(if(session_id = '', trace_id, session_id), {recent})"
    )
    found = _aggregate(store, columns, lookups, {})
    return dict.fromkeys(lookups, (0, 0)) | {key: (runs, sessions) for key, (runs, sessions) in found.items()}


def with_healthy_run(store: Store, kind: Kind, lookups: Mapping[str, Lookup]) -> set[str]:
    """Return the incidents for which a run first arrived after `at` and closed with no finding of `kind`."""
    condition = "max(state != 'open' AND first_seen > at AND NOT has(finding_kinds, {kind:String}))"
    return _passing(store, condition, kind, lookups)


def with_all_runs_complete(store: Store, kind: Kind, lookups: Mapping[str, Lookup]) -> set[str]:
    """Return the incidents for which every run with a finding of `kind` is complete.

    A run that only timed out is not complete, because it may still be running.
    """
    return _passing(store, "minIf(state = 'complete', has(finding_kinds, {kind:String}))", kind, lookups)


def _passing(store: Store, condition: str, kind: Kind, lookups: Mapping[str, Lookup]) -> set[str]:
    results = _aggregate(store, condition, lookups, {"kind": kind.value})
    return {incident_id for incident_id, (passes,) in results.items() if passes}


# Runs are matched to lookups with an equality join on hashed keys. A run has four "owner" keys:
#   0                        matches a scope with any agent
#   hash("agent", name)      matches a scope that lists the run's agent
#   hash("service", name)    matches a scope of the run's service whose agent is unknown
#   hash("unnamed", name)    matches any other scope of the run's service, if the run has not named its agent
# Each of them is also XORed with the hash of the run's environment, to match a scope with one environment.
#
# The condition on `batch_id` limits the read to recent summaries. FINAL would read whole partitions.
_RUNS_BY_LOOKUP = f"""
    FROM (
        SELECT *, key FROM (
            SELECT trace_id, session_id, state, first_seen, ended_at, finding_kinds, batch_id,
                [0, {name_hash_sql("'agent'", "agent")}, {name_hash_sql("'service'", "service")},
                    if(agent = service AND state = 'open', {name_hash_sql("'unnamed'", "service")}, 1)
                ] AS owners,
                {name_hash_sql("'environment'", "dimensions['environment']")} AS environment_key
            FROM summaries WHERE is_run AND batch_id >= {{floor:String}} AND ({{any_agent:Bool}}
                OR {name_hash_sql("service")} IN {{services:Array(UInt64)}}
                OR {name_hash_sql("'agent'", "agent")} IN {{owners:Array(UInt64)}})
            ORDER BY version DESC LIMIT 1 BY trace_id
        ) ARRAY JOIN arrayFilter(key -> key IN {{keys:Array(UInt64)}},
            arrayConcat(owners, arrayMap(owner -> bitXor(owner, environment_key), owners))) AS key
    ) AS runs
    JOIN (
        SELECT key, lookup, since_batch, at FROM system.one
        ARRAY JOIN {{keys:Array(UInt64)}} AS key, {{lookups:Array(UInt32)}} AS lookup,
            {{floors:Array(String)}} AS since_batch, {{times:Array(Int64)}} AS at
    ) AS wanted USING key
    WHERE batch_id >= since_batch
"""


def _owner_keys(scope: RunScope) -> list[int]:
    if scope.agents is None:
        return [0]
    service = name_hash("service" if scope.agent_unknown else "unnamed", scope.service)
    return [service, *(name_hash("agent", agent) for agent in scope.agents)]


def _join_keys(scope: RunScope) -> list[int]:
    environment = 0 if scope.environment is None else name_hash("environment", scope.environment)
    return [owner ^ environment for owner in _owner_keys(scope)]


def _aggregate(
    store: Store, columns: str, lookups: Mapping[str, Lookup], values: Mapping[str, str]
) -> dict[str, list[Any]]:
    """Return the aggregates in `columns` by incident id. An incident with no runs is left out."""
    found: dict[Lookup, list[Any]] = {}
    for chunk in _chunks(sorted(set(lookups.values()), key=lambda lookup: lookup.revised_since)):
        keyed = [
            (key, index, lookup) for index, lookup in enumerate(chunk) for key in _join_keys(lookup.scope)
        ]
        rows = store.rows(
            f"SELECT lookup, {columns} {_RUNS_BY_LOOKUP} GROUP BY lookup",
            {
                **values,
                "floor": batch_floor(chunk[0].revised_since),
                "any_agent": any(lookup.scope.agents is None for lookup in chunk),
                "services": list({name_hash(lookup.scope.service) for lookup in chunk}),
                "owners": list({owner for lookup in chunk for owner in _owner_keys(lookup.scope)}),
                "keys": [key for key, _, _ in keyed],
                "lookups": [index for _, index, _ in keyed],
                "floors": [batch_floor(lookup.revised_since) for _, _, lookup in keyed],
                "times": [lookup.at for _, _, lookup in keyed],
            },
        )
        found.update((chunk[index], aggregates) for index, *aggregates in rows)
    return {incident_id: found[lookup] for incident_id, lookup in lookups.items() if lookup in found}


def _chunks(lookups: Sequence[Lookup]) -> Iterator[list[Lookup]]:
    chunk: list[Lookup] = []
    keys = 0
    for lookup in lookups:
        chunk.append(lookup)
        keys += len(_owner_keys(lookup.scope))
        if keys >= _KEYS_PER_QUERY:
            yield chunk
            chunk, keys = [], 0
    if chunk:
        yield chunk
