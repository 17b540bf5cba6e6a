"""Incidents as people see them: with the operators' actions and silences laid over the stored rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_analytics.incidents.actions import apply_actions, lately_acted_on, read_actions
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_core.rows.finding import Finding
from fleetlens_core.rows.incident import Action, Incident, IncidentKind, IncidentStatus, Severity
from fleetlens_core.store import Store, Values

_LATEST = 2**63 - 1
_MOST_EARLIER = 20

# An action that the job has not yet written into the row decides the status too.
_STATUS = """multiIf(id IN {closed:Array(String)}, 'closed',
    status = 'open' AND id IN {acknowledged:Array(String)}, 'acknowledged', toString(status))"""


@dataclass(frozen=True)
class IncidentView:
    incident: Incident
    actions: list[Action]
    silenced_until: int | None


@dataclass(frozen=True, kw_only=True)
class IncidentFilter:
    """An empty sequence allows any value."""

    statuses: Sequence[IncidentStatus] = ()
    severities: Sequence[Severity] = ()
    kinds: Sequence[IncidentKind] = ()
    agents: Sequence[str] = ()
    environments: Sequence[str] = ()
    since: int = 0
    until: int = _LATEST
    """Incidents that were going on at some time from `since` to before this."""


def list_incidents(
    store: Store,
    wanted: IncidentFilter,
    *,
    before: tuple[int, str] | None = None,
    limit: int,
    limits: Values = None,
) -> list[IncidentView]:
    """Newest first. `before` is the `opened_at` and `id` of the last one already read."""
    at, incident_id = before or (_LATEST, "")
    acted_on = lately_acted_on(store, limits=limits) if wanted.statuses else {}
    choices = {
        "statuses": (f"{_STATUS} IN {{statuses:Array(String)}}", wanted.statuses),
        "severities": ("severity IN {severities:Array(String)}", wanted.severities),
        "kinds": ("kind IN {kinds:Array(String)}", wanted.kinds),
        "agents": ("hasAny(arrayPushBack(agents, agent), {agents:Array(String)})", wanted.agents),
        "environments": ("environment IN {environments:Array(String)}", wanted.environments),
    }
    conditions = "".join(f" AND {condition}" for condition, values in choices.values() if values)
    incidents = store.select(
        Incident,
        "FROM incidents FINAL WHERE resolution != 'withdrawn' AND (opened_at, id) < ({at:Int64}, {id:String})"
        " AND started_at < {until:Int64} AND ifNull(ended_at >= {since:Int64}, true)"
        f"{conditions} ORDER BY opened_at DESC, id DESC LIMIT {{limit:UInt32}}",
        {
            **{name: [str(value) for value in values] for name, (_, values) in choices.items()},
            "closed": [key for key, closed in acted_on.items() if closed],
            "acknowledged": [key for key, closed in acted_on.items() if not closed],
            "at": at,
            "id": incident_id,
            "since": wanted.since,
            "until": wanted.until,
            "limit": limit,
        },
        limits,
    )
    return _views(store, incidents, limits)


def read_incident(store: Store, incident_id: str, limits: Values = None) -> IncidentView | None:
    found = store.select(Incident, "FROM incidents FINAL WHERE id = {id:String}", {"id": incident_id}, limits)
    return _views(store, found, limits)[0] if found else None


def earlier_occurrences(store: Store, incident: Incident, limits: Values = None) -> list[IncidentView]:
    """Newest first. Those with notes are preferred to later ones without."""
    if not incident.previous_id:
        return []
    before = dict(
        store.rows(
            "SELECT DISTINCT id, previous_id FROM incidents WHERE cause = {cause:String}"
            " AND opened_at <= {opened_at:Int64} ORDER BY opened_at DESC LIMIT 2000",
            {"cause": incident.cause, "opened_at": incident.opened_at},
            limits,
        )
    )
    chain, at = [], incident.previous_id
    while at in before:
        chain.append(at)
        at = before.pop(at)
    noted = [
        key for key, actions in read_actions(store, chain, limits).items() if any(a.note for a in actions)
    ]
    incidents = store.select(
        Incident,
        "FROM incidents FINAL WHERE id IN {ids:Array(String)} AND resolution != 'withdrawn'"
        f" ORDER BY id IN {{noted:Array(String)}} DESC, opened_at DESC LIMIT {_MOST_EARLIER}",
        {"ids": [*chain[:_MOST_EARLIER], *noted], "noted": noted},
        limits,
    )
    return _views(store, sorted(incidents, key=lambda each: -each.occurrence), limits)


def incident_findings(
    store: Store, incident_id: str, *, after: str = "", limit: int, limits: Values = None
) -> tuple[list[Finding], str | None]:
    """A page by id, and the `after` of the next. It is short where findings have expired."""
    members = store.rows(
        "SELECT trace_id, finding_id FROM incident_findings FINAL WHERE incident_id = {id:String}"
        " AND finding_id > {after:String} AND status != 'withdrawn' ORDER BY finding_id LIMIT {limit:UInt32}",
        {"id": incident_id, "after": after, "limit": limit + 1},
        limits,
    )
    page = members[:limit]
    findings = store.select(
        Finding,
        "FROM findings FINAL WHERE trace_id IN {traces:Array(String)} AND id IN {ids:Array(String)}"
        " ORDER BY id",
        {"traces": [trace for trace, _ in page], "ids": [finding for _, finding in page]},
        limits,
    )
    return findings, page[-1][1] if len(members) > limit else None


def _views(store: Store, incidents: Sequence[Incident], limits: Values) -> list[IncidentView]:
    actions = read_actions(store, [incident.id for incident in incidents], limits)
    silences = active_silences(store, limits=limits) if incidents else []
    views = []
    for incident in incidents:
        own = actions.get(incident.id, [])
        apply_actions(incident, own)
        until = silenced_until(incident, silences) if incident.ended_at is None else None
        views.append(IncidentView(incident, own, until))
    return views
