"""Reads incidents, and records what operators do about them."""

from fleetlens_analytics.incidents import reads
from fleetlens_analytics.incidents.actions import add_note, record_action
from fleetlens_analytics.incidents.reads import IncidentView
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Page
from fleetlens_api.models.findings import Finding, finding_model
from fleetlens_api.models.incidents import (
    HeldBack,
    Incident,
    IncidentDetail,
    IncidentQuery,
    Remark,
    incident_model,
)
from fleetlens_api.services.parameters import (
    decode_cursor,
    decode_time_and_id,
    encode_cursor,
    paginate,
    time_range,
)
from fleetlens_api.services.stops import count_stops
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident import ActionKind, IncidentStatus, Resolution, Severity
from fleetlens_core.queries import alert_decisions
from fleetlens_core.queries.acceptances import request_acceptance
from fleetlens_core.queries.incident_findings import acceptable_finding_ids
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.queries.limited import SHARED_INCIDENT, SharedError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

ONGOING = (IncidentStatus.OPEN, IncidentStatus.ACKNOWLEDGED)

_MAX_RANKED = 200


def find_incident(store: Store, settings: Settings, incident_id: str) -> IncidentView | None:
    return reads.read_incident(store, incident_id, settings.queries.limits())


def require_incident(store: Store, settings: Settings, incident_id: str) -> IncidentView:
    if (view := find_incident(store, settings, incident_id)) is None:
        raise ApiError(Code.NOT_FOUND, f"There is no incident {incident_id}.")
    return view


def require_own_incident(store: Store, settings: Settings, incident_id: str) -> IncidentView:
    """Return an incident that the caller may act on."""
    if (view := require_incident(store, settings, incident_id)).shared:
        raise SharedError(SHARED_INCIDENT)
    return view


def get_incident(store: Store, settings: Settings, incident_id: str) -> IncidentDetail:
    return incident_detail(store, settings, require_incident(store, settings, incident_id))


def incident_detail(store: Store, settings: Settings, view: IncidentView) -> IncidentDetail:
    limits = settings.queries.limits()
    earlier = [incident_model(each) for each in reads.earlier_occurrences(store, view.incident, limits)]
    held_back = [
        HeldBack(
            destination=decision.destination,
            flood_id=decision.flood_id or None,
            created_at=to_datetime(decision.created_at),
        )
        for decision in alert_decisions.held_back(store, view.incident.id, limits)
    ]
    stops = count_stops(store, settings, view.incident.id)
    return IncidentDetail(**dict(incident_model(view)), held_back=held_back, stops=stops, earlier=earlier)


def list_incidents(store: Store, settings: Settings, query: IncidentQuery) -> Page[Incident]:
    since, until = time_range(query.since, query.until)
    wanted = IncidentFilter(
        statuses=query.status,
        severities=query.severity,
        kinds=query.kind,
        agents=query.agent,
        environments=query.environment,
        floods=[query.flood_id] if query.flood_id else [],
        since=since,
        until=until,
    )
    views = reads.list_incidents(
        store,
        wanted,
        before=decode_time_and_id(query.cursor),
        limit=query.limit + 1,
        limits=settings.queries.limits(),
    )
    return paginate(
        views, query.limit, lambda view: (view.incident.opened_at, view.incident.id), incident_model
    )


def most_urgent_incidents(store: Store, settings: Settings, limit: int) -> tuple[list[Incident], bool]:
    """Return up to `limit` ongoing incidents, and whether there are more.

    The most severe come first. Within a severity, those that nobody has acknowledged come first.
    """

    def newest(*severities: Severity) -> list[IncidentView]:
        wanted = IncidentFilter(statuses=ONGOING, severities=severities, hide_flooded=True)
        return reads.list_incidents(store, wanted, limit=limit + 1, limits=settings.queries.limits())

    views = newest()
    if len(views) > limit:  # many new, minor incidents must not hide an old, severe one
        views = [view for severity in Severity for view in newest(severity)]
    incidents = [incident_model(view) for view in views]
    incidents.sort(key=lambda each: (-each.severity.rank, each.status is not IncidentStatus.OPEN))
    return incidents[:limit], len(incidents) > limit


def worst_incidents(store: Store, settings: Settings, limit: int) -> tuple[list[Incident], bool]:
    """Like `most_urgent_incidents`, but within a severity those that affect the most sessions come first."""
    incidents, more = most_urgent_incidents(store, settings, _MAX_RANKED)
    incidents.sort(key=lambda each: (-each.severity.rank, -(each.impact.sessions or 0)))
    return incidents[:limit], more or len(incidents) > limit


def list_incident_findings(
    store: Store, settings: Settings, incident_id: str, *, limit: int, cursor: str | None = None
) -> Page[Finding]:
    require_incident(store, settings, incident_id)
    after = decode_cursor(cursor, str) if cursor else ""
    findings, last_id = reads.incident_findings(
        store, incident_id, after=after, limit=limit, limits=settings.queries.limits()
    )
    return Page(items=[finding_model(each) for each in findings], next=last_id and encode_cursor(last_id))


def sample_findings(store: Store, settings: Settings, view: IncidentView, limit: int) -> list[Finding]:
    """Return up to `limit` of the incident's findings. They are chosen by id, then sorted newest first."""
    findings, _ = reads.incident_findings(
        store, view.incident.id, limit=limit, limits=settings.queries.limits()
    )
    return sorted(map(finding_model, findings), key=lambda each: each.detected_at, reverse=True)


def has_level_to_accept(store: Store, settings: Settings, view: IncidentView) -> bool:
    incident = view.incident
    return incident.standing and bool(acceptable_finding_ids(store, incident.id, settings.queries.limits()))


def acknowledge_incident(store: Store, settings: Settings, incident_id: str, remark: Remark) -> Incident:
    if require_own_incident(store, settings, incident_id).incident.ended_at is not None:
        raise ApiError(Code.CONFLICT, "This incident has ended. You can still add a note to it.")
    return _record(store, settings, incident_id, ActionKind.ACKNOWLEDGE, remark)


def close_incident(store: Store, settings: Settings, incident_id: str, remark: Remark) -> Incident:
    """End an incident. If it has already ended, only add the note."""
    if require_incident(store, settings, incident_id).incident.ended_at is not None:
        return note_incident(store, settings, incident_id, remark)
    return _record(store, settings, incident_id, ActionKind.CLOSE, remark)


def note_incident(store: Store, settings: Settings, incident_id: str, remark: Remark) -> Incident:
    history = require_own_incident(store, settings, incident_id).actions
    add_note(store, incident_id, history, author=remark.author or "", note=remark.note or "")
    return incident_model(require_incident(store, settings, incident_id))


def accept_incident(store: Store, settings: Settings, incident_id: str, remark: Remark) -> Incident:
    """Accept the levels in all of the incident's findings. If that is already done, only add the note."""
    incident = require_own_incident(store, settings, incident_id).incident
    if incident.resolution == Resolution.ACCEPTED:
        return note_incident(store, settings, incident_id, remark)
    finding_ids = acceptable_finding_ids(store, incident_id, settings.queries.limits())
    if incident.ended_at is not None or not finding_ids:
        raise ApiError(Code.CONFLICT, "Only an open incident about a cohort's metric has a level to accept.")
    request_acceptance(store, *finding_ids)
    return _record(store, settings, incident_id, ActionKind.ACCEPT, remark)


def _record(store: Store, settings: Settings, incident_id: str, kind: ActionKind, remark: Remark) -> Incident:
    record_action(store, incident_id, kind, author=remark.author or "", note=remark.note or "")
    return incident_model(require_incident(store, settings, incident_id))
