"""Flood summaries. A flood summary is one incident that counts the rate-limited incidents of one kind.

It has nothing to do with a trace's summary. In the code, a `flood` is the `Incident` that holds one.

Its figures are recounted from the stored rate limit decisions. Each destination gets a version that
counts only the incidents that were held back from that destination, so its routing filters still apply.
"""

from collections.abc import Iterable

import msgspec

from fleetlens_analytics.incidents.actions import apply_actions, read_actions
from fleetlens_analytics.incidents.kinds import INCIDENT_TYPES
from fleetlens_analytics.incidents.rate_limits import RATE_LIMIT_WINDOW
from fleetlens_analytics.incidents.resolution import mark_resolved, relapse_factor
from fleetlens_core.clock import DAY
from fleetlens_core.model.incident import Impact, Incident, Resolution, Severity, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incidents
from fleetlens_core.queries.incidents import FloodTotals
from fleetlens_core.store import Store
from fleetlens_core.text import plural


class FloodSummaries:
    """Opens, recounts and resolves the flood summaries during one update."""

    def __init__(self, store: Store, loaded: Iterable[Incident], resolve_after: int, now: int) -> None:
        self.by_id = {flood.id: flood for flood in loaded}
        self._store = store
        self._resolve_after = resolve_after
        self._now = now
        self._current_ids: dict[Kind, str] = {}

    def flood_id_for(self, incident: Incident) -> str:
        """Return the id of the summary that should count the incident. A new summary is stored at once."""
        if incident.kind not in self._current_ids:
            self._current_ids[incident.kind] = self._find_or_open(incident.kind).id
        return self._current_ids[incident.kind]

    def recount(self, flood: Incident) -> dict[str, Incident]:
        """Update a summary and resolve it if it is over. Return its version for each destination."""
        overall, by_destination = incidents.flood_totals(self._store, flood.id)
        if overall:
            _apply_totals(flood, overall)
        else:
            flood.impact, flood.active = Impact(incidents=0), False
        if flood.ended_at is None and (end := self.earliest_end(flood)) and end <= self._now:
            mark_resolved(flood, _resolution(overall), self._now)
        return {name: _version_for_destination(flood, totals) for name, totals in by_destination.items()}

    def earliest_end(self, flood: Incident) -> int | None:
        """Return when the summary can be resolved, or None while any of its incidents is still open."""
        return None if flood.active else flood.last_seen + self._resolve_after * relapse_factor(flood)

    def _find_or_open(self, kind: Kind) -> Incident:
        cause, now = stable_id("flood", kind), self._now
        flood = Incident(
            id=stable_id(cause, 1),
            kind=kind,
            cause=cause,
            sequence=1,
            title=f"More incidents: {INCIDENT_TYPES[kind].title}",
            impact=Impact(incidents=0),
            started_at=now,
            opened_at=now,
            last_seen=now,
        )
        if latest := incidents.latest_with_cause(self._store, cause):
            apply_actions(latest, read_actions(self._store, [latest.id]).get(latest.id, ()))
            # A summary can stay open for days. A flood that starts after a pause needs a new alert.
            if latest.ended_at is None and now - latest.last_seen < RATE_LIMIT_WINDOW:
                return self.by_id.setdefault(latest.id, latest)
            flood.sequence = flood.occurrence = latest.sequence + 1
            flood.id, flood.previous_id = stable_id(cause, flood.sequence), latest.id
            flood.relapses = latest.relapses + 1 if now - latest.last_seen < DAY else 0
        incidents.insert(self._store, [flood])
        self.by_id[flood.id] = flood
        return flood


def _resolution(totals: FloodTotals | None) -> Resolution:
    if totals is None:
        return Resolution.WITHDRAWN
    return Resolution.RECOVERED if totals.recovered == totals.incidents else Resolution.LAPSED


def _apply_totals(flood: Incident, totals: FloodTotals) -> None:
    flood.title = f"{plural(totals.incidents, 'more incident')}: {INCIDENT_TYPES[flood.kind].title}"
    flood.summary = (
        "There were too many similar incidents to send one by one, so this alert counts the rest and any"
        f" that follow. So far it covers {plural(totals.findings, 'finding')}"
        f" from {plural(totals.agent_count, 'agent')}."
        " Check whether the name of an agent, service, environment or tool contains an id."
        f" Examples: {'; '.join(totals.titles)}."
    )
    flood.severity = max([flood.severity, *map(Severity, totals.severities)], key=lambda each: each.rank)
    flood.reasons = ["The highest severity among the incidents in this summary"]
    flood.impact = Impact(findings=totals.findings, wasted_usd=totals.wasted_usd, incidents=totals.incidents)
    flood.agents = [agent for agent in totals.agents if agent]
    flood.environment = totals.environments[0] if len(totals.environments) == 1 else ""
    flood.examples, flood.sure, flood.active = totals.examples, bool(totals.sure), bool(totals.ongoing)
    flood.started_at, flood.last_seen = totals.started_at, totals.last_held_at


def _version_for_destination(flood: Incident, totals: FloodTotals) -> Incident:
    version = msgspec.structs.replace(flood, severity=Severity.INFO, opened_at=totals.first_held_at)
    _apply_totals(version, totals)
    # Receivers may route by agent, so name the agent if all the incidents have the same one.
    version.agent = totals.agents[0] if totals.agent_count == 1 else ""
    return version
