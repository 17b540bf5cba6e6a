"""Incidents as people see them: with the operators' actions and silences laid over the stored rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_analytics.incidents.actions import apply_actions, lately_acted_on, read_actions
from fleetlens_analytics.incidents.history import read_histories
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import Action, Incident, IncidentStatus, Severity, Silence
from fleetlens_core.model.incident_notification import Decision
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store import Store, Values

_LATEST = 2**63 - 1
_MOST_EARLIER = 20
_MOST_LEVELS = 10_000

# An action that the job has not yet written into the row decides the status too.
_STATUS = """multiIf(ended_at IS NOT NULL, toString(status), id IN {closed:Array(String)}, 'closed',
    id IN {resolved:Array(String)}, 'resolved', id IN {acknowledged:Array(String)}, 'acknowledged',
    toString(status))"""
_IN_FLOOD = "id IN (SELECT incident_id FROM page_decisions FINAL WHERE flood_id IN {floods:Array(String)})"
_NOT_FLOODED = """id NOT IN (
    SELECT incident_id FROM page_decisions FINAL GROUP BY incident_id HAVING min(flood_id != ''))"""


@dataclass(frozen=True)
class IncidentView:
    incident: Incident
    actions: list[Action]
    """Oldest first, with the starts and ends of silences."""
    silenced_until: int | None
    silences: dict[str, Silence]
    """Those in `actions`, by id."""


@dataclass(frozen=True, kw_only=True)
class IncidentFilter:
    """An empty sequence allows any value."""

    statuses: Sequence[IncidentStatus] = ()
    severities: Sequence[Severity] = ()
    kinds: Sequence[Kind] = ()
    agents: Sequence[str] = ()
    environments: Sequence[str] = ()
    floods: Sequence[str] = ()
    """Incidents that one of these floods counts."""
    hide_flooded: bool = False
    """Leave out the incidents that every destination heard of only in a flood."""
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
        "floods": (_IN_FLOOD, wanted.floods),
    }
    conditions = "".join(f" AND {condition}" for condition, values in choices.values() if values)
    conditions += f" AND {_NOT_FLOODED}" if wanted.hide_flooded else ""
    incidents = store.select(
        Incident,
        "FROM incidents FINAL WHERE resolution != 'withdrawn' AND (opened_at, id) < ({at:Int64}, {id:String})"
        " AND started_at < {until:Int64} AND ifNull(ended_at >= {since:Int64}, true)"
        f"{conditions} ORDER BY opened_at DESC, id DESC LIMIT {{limit:UInt32}}",
        {
            **{name: [str(value) for value in values] for name, (_, values) in choices.items()},
            **{
                status: [key for key, given in acted_on.items() if given == status]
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
            "SELECT id, any(previous_id) FROM incidents WHERE cause = {cause:String}"
            " AND opened_at <= {opened_at:Int64} GROUP BY id"
            # Other agents and environments may have had thousands with the same cause.
            " ORDER BY id = {previous:String} DESC,"
            " max(agent = {agent:String}) + max(environment = {place:String}) DESC,"
            " max(opened_at) DESC LIMIT 2000",
            {
                "cause": incident.cause,
                "opened_at": incident.opened_at,
                "previous": incident.previous_id,
                "agent": incident.agent,
                "place": incident.environment,
            },
            limits,
        )
    )
    chain, at = [], incident.previous_id
    while at in before:
        chain.append(at)
        at = before.pop(at)
    noted = [
        key
        for (key,) in store.rows(
            "SELECT DISTINCT incident_id FROM (SELECT incident_id, note FROM incident_actions"
            " UNION ALL SELECT incident_id, note FROM silences)"
            " WHERE note != '' AND incident_id IN {ids:Array(String)}",
            {"ids": chain},
            limits,
        )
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


def standing_levels(store: Store, incident_id: str, limits: Values = None) -> list[str]:
    """Return the ids of an incident's active findings that have a level to accept."""
    rows = store.rows(
        "SELECT finding_id FROM incident_findings FINAL WHERE incident_id = {id:String}"
        f" AND status = 'active' AND metric != '' AND trace_id = '' LIMIT {_MOST_LEVELS}",
        {"id": incident_id},
        limits,
    )
    return [finding_id for (finding_id,) in rows]


def held_back(store: Store, incident_id: str, limits: Values = None) -> list[Decision]:
    """Return a decision for each destination that was not sent the incident because of a limit."""
    clauses = "FROM page_decisions FINAL WHERE incident_id = {id:String} AND NOT sent ORDER BY destination"
    return store.select(Decision, clauses, {"id": incident_id}, limits)


def _views(store: Store, incidents: Sequence[Incident], limits: Values) -> list[IncidentView]:
    actions = read_actions(store, [incident.id for incident in incidents], limits)
    for incident in incidents:
        apply_actions(incident, actions.get(incident.id, ()))
    histories = read_histories(store, incidents, actions, limits)
    in_force = active_silences(store, limits=limits) if incidents else []
    return [
        IncidentView(
            incident,
            histories[incident.id].actions,
            silenced_until(incident, in_force) if incident.ended_at is None else None,
            histories[incident.id].silences,
        )
        for incident in incidents
    ]
