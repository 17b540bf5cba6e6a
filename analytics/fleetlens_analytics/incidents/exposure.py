"""The runs that incidents could have touched: how many, and whether they were healthy or ended.

Each question is answered for many incidents in one statement. With a statement for each, a flood of
incidents would delay every other alert by minutes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fleetlens_analytics.incidents.members import RECENT
from fleetlens_analytics.incidents.names import hashed, name_hash
from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import batch_floor

# Even if 100 more sessions begin each second meanwhile, a count that stands is short by only a tenth.
_STANDING_PER_SESSION = SECOND // 1000
_LONGEST_STANDING = 2 * MINUTE
_KEYS_PER_QUERY = 500

# A run is joined to the incidents with which it shares a key. See `_Scope.keys`.
# `batch_id` bounds the read to recent revisions. FINAL would read the runs' whole partitions.
_RUNS_BY_QUESTION = f"""
    FROM (
        SELECT *, key FROM (
            SELECT trace_id, session_id, state, first_seen, ended_at, finding_kinds, batch_id,
                [0, {hashed("'agent'", "agent")}, {hashed("'service'", "service")},
                    if(agent = service AND state = 'open', {hashed("'unnamed'", "service")}, 1)] AS owners,
                {hashed("'environment'", "dimensions['environment']")} AS place
            FROM summaries WHERE is_run AND batch_id >= {{floor:String}} AND ({{any_agent:Bool}}
                OR {hashed("service")} IN {{services:Array(UInt64)}}
                OR {hashed("'agent'", "agent")} IN {{owners:Array(UInt64)}})
            ORDER BY version DESC LIMIT 1 BY trace_id
        ) ARRAY JOIN arrayFilter(key -> key IN {{keys:Array(UInt64)}},
            arrayConcat(owners, arrayMap(owner -> bitXor(owner, place), owners))) AS key
    ) AS runs
    JOIN (
        SELECT key, question, since_batch, at FROM system.one
        ARRAY JOIN {{keys:Array(UInt64)}} AS key, {{questions:Array(UInt32)}} AS question,
            {{floors:Array(String)}} AS since_batch, {{times:Array(Int64)}} AS at
    ) AS asked USING key
    WHERE batch_id >= since_batch
"""


class _Scope(NamedTuple):
    """The runs that an incident concerns. None stands for any."""

    agents: tuple[str, ...] | None
    service: str
    provisional: bool
    environment: str | None

    def owners(self) -> list[int]:
        """Its agents' runs, and its service's: all of those while it has no agent, else the unnamed ones."""
        if self.agents is None:
            return [0]
        service = name_hash("service" if self.provisional else "unnamed", self.service)
        return [service, *(name_hash("agent", agent) for agent in self.agents)]

    def keys(self) -> list[int]:
        place = 0 if self.environment is None else name_hash("environment", self.environment)
        return [owner ^ place for owner in self.owners()]


def _scope(incident: Incident) -> _Scope:
    any_environment = not incident.environment and (incident.provisional or not incident.agent)
    return _Scope(
        agents=tuple(incident.agents) if incident.agent else None,
        service=incident.service,
        provisional=incident.provisional,
        environment=None if any_environment else incident.environment,
    )


class _Question(NamedTuple):
    scope: _Scope
    since: int
    """Only runs that were revised since this time are read."""
    at: int
    """A time that the SQL can use as `at`."""


def _answers(
    store: Store, columns: str, questions: Mapping[str, _Question], values: Mapping[str, str]
) -> dict[str, list[Any]]:
    """Return the aggregates in `columns` by incident id. An incident with no runs is left out."""
    found: dict[_Question, list[Any]] = {}
    for chunk in _chunks(sorted(set(questions.values()), key=lambda each: each.since)):
        keyed = [(key, number, each) for number, each in enumerate(chunk) for key in each.scope.keys()]  # noqa: SIM118
        rows = store.rows(
            f"SELECT question, {columns} {_RUNS_BY_QUESTION} GROUP BY question",
            {
                **values,
                "floor": batch_floor(chunk[0].since),
                "any_agent": any(each.scope.agents is None for each in chunk),
                "services": list({name_hash(each.scope.service) for each in chunk}),
                "owners": list({owner for each in chunk for owner in each.scope.owners()}),
                "keys": [key for key, _, _ in keyed],
                "questions": [number for _, number, _ in keyed],
                "floors": [batch_floor(each.since) for _, _, each in keyed],
                "times": [each.at for _, _, each in keyed],
            },
        )
        found.update((chunk[number], answer) for number, *answer in rows)
    return {key: found[question] for key, question in questions.items() if question in found}


def _chunks(questions: Sequence[_Question]) -> Iterator[list[_Question]]:
    chunk: list[_Question] = []
    keys = 0
    for question in questions:
        chunk.append(question)
        keys += len(question.scope.owners())
        if keys >= _KEYS_PER_QUERY:
            yield chunk
            chunk, keys = [], 0
    if chunk:
        yield chunk


class Exposure(NamedTuple):
    """What was under way in the stretch that ends at an incident's latest finding."""

    runs: int
    sessions: int


class Exposures:
    """Counting reads a quarter of an hour of summaries, so a large count stands for a while."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts: dict[_Scope, tuple[range, Exposure]] = {}
        """For each scope, with the ends of the stretches that it stands for."""

    def standing(self, incident: Incident, last_at: int, now: int) -> Exposure | None:
        ends, exposure = self._counts.get(_scope(incident), (range(0), None))
        return exposure if last_at in ends and now in ends else None

    def count(self, incidents: Sequence[tuple[Incident, int]], now: int) -> dict[str, Exposure]:
        """Count for each incident, which comes with the time of its latest finding."""
        questions = {
            incident.id: _Question(_scope(incident), max(last_at, now - HOUR) - RECENT, last_at)
            for incident, last_at in incidents
        }
        recent = f"ended_at > at - {RECENT}"
        columns = (
            f"uniqExactIf(trace_id, {recent}),"
            f" uniqExactIf(if(session_id = '', trace_id, session_id), {recent})"
        )
        answers = _answers(self._store, columns, questions, {})
        counts = {key: Exposure(*answers.get(key, (0, 0))) for key in questions}
        self._counts = {scope: each for scope, each in self._counts.items() if now in each[0]}
        for key, question in questions.items():
            stands = min(counts[key].sessions * _STANDING_PER_SESSION, _LONGEST_STANDING)
            if stands >= SECOND:
                self._counts[question.scope] = range(question.at, now + stands), counts[key]
        return counts


def with_healthy_run(store: Store, incidents: Sequence[Incident]) -> set[str]:
    """Return the ids for which a run began to arrive after the last evidence, and closed without it."""
    test = "max(state != 'open' AND first_seen > at AND NOT has(finding_kinds, {kind:String}))"
    return _passing(store, test, [(each, each.last_seen) for each in incidents])


def with_all_runs_completed(store: Store, incidents: Sequence[Incident]) -> set[str]:
    """Return the ids whose runs with such a finding were seen to end. A silent run may still be going."""
    test = "minIf(state = 'complete', has(finding_kinds, {kind:String}))"
    return _passing(store, test, [(each, each.opened_at - RECENT) for each in incidents])


def _passing(store: Store, test: str, incidents: Sequence[tuple[Incident, int]]) -> set[str]:
    by_kind: dict[Kind, dict[str, _Question]] = {}
    for incident, since in incidents:
        by_kind.setdefault(incident.kind, {})[incident.id] = _Question(_scope(incident), since, since)
    return {
        key
        for kind, questions in by_kind.items()
        for key, (passes,) in _answers(store, test, questions, {"kind": kind.value}).items()
        if passes
    }
