"""The runs that an incident could have touched: how many, and whether they were healthy or ended."""

from typing import Any, NamedTuple

from fleetlens_analytics.incidents.members import RECENT
from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.feed import batch_floor
from fleetlens_core.rows.incident import Incident
from fleetlens_core.store import Store

# Even if 100 more sessions begin each second meanwhile, a count that stands is short by only a tenth.
_STANDING_PER_SESSION = SECOND // 1000
_LONGEST_STANDING = 2 * MINUTE

# `batch_id` bounds the read to recent revisions. FINAL would read the runs' whole partitions.
_CURRENT = """
    SELECT trace_id, session_id, agent, service, dimensions['environment'] AS environment, state, first_seen,
        started_at, ended_at, finding_kinds
    FROM summaries WHERE is_run AND batch_id >= {floor:String}
        AND ({any_agent:Bool} OR service = {service:String} OR agent IN {agents:Array(String)})
    ORDER BY version DESC LIMIT 1 BY trace_id
"""
_OWN = """
    ({any_agent:Bool} OR {provisional:Bool} OR agent IN {agents:Array(String)}
        OR (agent = service AND state = 'open'))
    AND (environment = {environment:String} OR {any_environment:Bool})
"""


def _values(incident: Incident, since: int) -> dict[str, Any]:
    return {
        "floor": batch_floor(since),
        "service": incident.service,
        "agents": incident.agents,
        "environment": incident.environment,
        "provisional": incident.provisional,
        "any_agent": not incident.agent,
        "any_environment": not incident.environment and (incident.provisional or not incident.agent),
    }


class Exposure(NamedTuple):
    """What was under way in the stretch that ends at an incident's latest finding."""

    runs: int
    sessions: int


class Exposures:
    """Counting reads a quarter of an hour of summaries, so a large count stands for a while."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts: dict[str, tuple[range, Exposure]] = {}
        """For each scope, with the ends of the stretches that it stands for."""

    def standing(self, incident: Incident, last_at: int, now: int) -> Exposure | None:
        self._counts = {scope: each for scope, each in self._counts.items() if now in each[0]}
        ends, exposure = self._counts.get(repr(_values(incident, 0)), (range(0), None))
        return exposure if last_at in ends else None

    def count(self, incident: Incident, last_at: int, now: int) -> Exposure:
        ((runs, sessions),) = self._store.rows(
            f"SELECT count(), uniqExact(if(session_id = '', trace_id, session_id)) FROM ({_CURRENT})"
            f" WHERE {_OWN} AND ended_at > {{start:Int64}}",
            {**_values(incident, max(last_at, now - HOUR) - RECENT), "start": last_at - RECENT},
        )
        stands = min(sessions * _STANDING_PER_SESSION, _LONGEST_STANDING)
        ends = range(last_at, now + stands) if stands >= SECOND else range(0)
        self._counts[repr(_values(incident, 0))] = ends, Exposure(runs, sessions)
        return Exposure(runs, sessions)


def healthy_run_since(store: Store, incident: Incident, since: int) -> bool:
    """Whether a run that began to arrive after the incident's last evidence has closed without it."""
    return bool(
        store.scalar(
            f"SELECT count() FROM ({_CURRENT}) WHERE {_OWN} AND state != 'open'"
            " AND first_seen > {after:Int64} AND NOT has(finding_kinds, {kind:String})",
            {**_values(incident, since), "after": incident.last_seen, "kind": incident.kind.value},
        )
    )


def all_runs_completed(store: Store, incident: Incident, since: int) -> bool:
    """Whether the runs with such a finding were seen to end. One that fell silent may still be going."""
    return bool(
        store.scalar(
            f"SELECT count() > 0 AND countIf(state != 'complete') = 0 FROM ({_CURRENT})"
            f" WHERE {_OWN} AND has(finding_kinds, {{kind:String}})",
            {**_values(incident, since), "kind": incident.kind.value},
        )
    )
