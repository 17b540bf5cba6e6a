"""Describes an incident that spans teams, from only the findings that a limited caller may see."""

from collections.abc import Sequence

from fleetlens_analytics.incidents.kinds import title
from fleetlens_core.model.incident import MAX_EXAMPLES, Impact, Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incident_findings
from fleetlens_core.store import Store

_REASON = "The severity and the status come from all of this incident's runs, some of which you cannot see"


def describe_own_part(store: Store, shared: Sequence[Incident]) -> None:
    """Fill in what a limited store has left blank. That store counts only the caller's findings."""
    totals = incident_findings.totals(store, [each.id for each in shared], store.clock.now())
    for incident in shared:
        incident.reasons = [_REASON]
        if (own := totals.get(incident.id)) is None:
            continue
        incident.agents = own.agents or own.owners.get("agent", [])
        incident.agent, incident.environment = next(iter(incident.agents), ""), own.environment
        incident.kind = Kind(own.kind) if own.kind else incident.kind
        incident.kinds = sorted({incident.kind, *own.kinds} - {""})
        incident.subject, incident.cohort, incident.metric = own.subject, own.cohort, own.metric
        incident.title, incident.summary = title(incident, own, len(incident.agents)), own.summary
        incident.examples = [each for each in dict.fromkeys(own.examples) if each][:MAX_EXAMPLES]
        incident.example_span_id, incident.sure = own.span_id, bool(own.sure)
        incident.started_at, incident.last_seen = own.onset, own.last_seen
        incident.impact = Impact(
            findings=own.findings,
            sessions=None if incident.standing else own.sessions,
            wasted_usd=own.wasted_usd,
            recent_sessions=None if incident.standing else own.recent_sessions,
            effect=own.effect,
        )
