"""Incidents, and what operators do about them."""

from typing import Annotated

from fastapi import APIRouter, Query

from fleetlens_analytics.cohorts.acceptance import request_acceptance
from fleetlens_analytics.incidents import reads
from fleetlens_analytics.incidents.actions import act, add_note
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Finding, finding_model
from fleetlens_api.models.incident import (
    HeldBack,
    Id,
    Incident,
    IncidentDetail,
    Remark,
    incident_model,
)
from fleetlens_api.models.kinds import IncidentKind
from fleetlens_api.paging import (
    DEFAULT_LIMIT,
    Cursor,
    Int64,
    Limit,
    Page,
    decode_cursor,
    encode_cursor,
    paginate,
)
from fleetlens_api.parameters import Since, Text, Until, time_range
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident import ActionKind, IncidentStatus, Resolution, Severity
from fleetlens_core.store import Store, Values

router = APIRouter(prefix="/api/v1", tags=["incidents"])

_AnyOf = Query(max_length=50, description="Any of these.")


def find_incident(store: Store, incident_id: str, limits: Values) -> reads.IncidentView:
    if (view := reads.read_incident(store, incident_id, limits)) is None:
        raise ApiError(Code.NOT_FOUND, f"There is no incident {incident_id}.")
    return view


@router.get("/incidents")
def list_incidents(
    store: StoreDep,
    limits: LimitsDep,
    status: Annotated[tuple[IncidentStatus, ...], _AnyOf] = (),
    severity: Annotated[tuple[Severity, ...], _AnyOf] = (),
    kind: Annotated[tuple[IncidentKind, ...], _AnyOf] = (),
    agent: Annotated[tuple[Text, ...], _AnyOf] = (),
    environment: Annotated[tuple[Text, ...], _AnyOf] = (),
    flood_id: Annotated[Id | None, Query(description="Only those that this flood summary counts.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Page[Incident]:
    """Incidents that were going on in the time range, the latest to open first."""
    start, end = time_range(since, until)
    wanted = reads.IncidentFilter(
        statuses=status,
        severities=severity,
        kinds=kind,
        agents=agent,
        environments=environment,
        floods=[flood_id] if flood_id else [],
        since=start,
        until=end,
    )
    before = decode_cursor(cursor, tuple[Int64, str]) if cursor else None
    views = reads.list_incidents(store, wanted, before=before, limit=limit + 1, limits=limits)
    return paginate(views, limit, lambda view: (view.incident.opened_at, view.incident.id), incident_model)


@router.get("/incidents/{incident_id}")
def get_incident(incident_id: Id, store: StoreDep, limits: LimitsDep) -> IncidentDetail:
    """An incident, with its earlier occurrences and their notes."""
    return incident_detail(store, find_incident(store, incident_id, limits), limits)


def incident_detail(store: Store, view: reads.IncidentView, limits: Values) -> IncidentDetail:
    earlier = reads.earlier_occurrences(store, view.incident, limits)
    held_back = [
        HeldBack(
            destination=each.destination,
            flood_id=each.flood_id or None,
            created_at=to_datetime(each.created_at),
        )
        for each in reads.held_back(store, view.incident.id, limits)
    ]
    return IncidentDetail(
        **dict(incident_model(view)), held_back=held_back, earlier=[incident_model(each) for each in earlier]
    )


@router.get("/incidents/{incident_id}/findings")
def list_incident_findings(
    incident_id: Id, store: StoreDep, limits: LimitsDep, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Page[Finding]:
    """The findings that an incident is made of, by id."""
    find_incident(store, incident_id, limits)
    after = decode_cursor(cursor, str) if cursor else ""
    findings, last = reads.incident_findings(store, incident_id, after=after, limit=limit, limits=limits)
    return Page(items=[finding_model(each) for each in findings], next=last and encode_cursor(last))


@router.post("/incidents/{incident_id}/acknowledge")
def acknowledge_incident(
    incident_id: Id, store: StoreDep, limits: LimitsDep, remark: Remark | None = None
) -> Incident:
    """Say that someone is on it. It still escalates and resolves."""
    if find_incident(store, incident_id, limits).incident.ended_at is not None:
        raise ApiError(Code.CONFLICT, "This incident has ended. You can still add a note to it.")
    return _act(store, incident_id, ActionKind.ACKNOWLEDGE, remark or Remark(), limits)


@router.post("/incidents/{incident_id}/close")
def close_incident(
    incident_id: Id, store: StoreDep, limits: LimitsDep, remark: Remark | None = None
) -> Incident:
    """End an incident, or add a note to one that has ended. A recurrence will show the note."""
    if find_incident(store, incident_id, limits).incident.ended_at is not None:
        return note_incident(incident_id, remark or Remark(), store, limits)
    return _act(store, incident_id, ActionKind.CLOSE, remark or Remark(), limits)


@router.post("/incidents/{incident_id}/note")
def note_incident(incident_id: Id, remark: Remark, store: StoreDep, limits: LimitsDep) -> Incident:
    """Add a note, and change nothing else. A recurrence will show it."""
    history = find_incident(store, incident_id, limits).actions
    add_note(store, incident_id, history, author=remark.author or "", note=remark.note or "")
    return incident_model(find_incident(store, incident_id, limits))


@router.post("/incidents/{incident_id}/accept")
def accept_incident(
    incident_id: Id, store: StoreDep, limits: LimitsDep, remark: Remark | None = None
) -> Incident:
    """Make the level of each of its findings the normal one, and end the incident."""
    incident = find_incident(store, incident_id, limits).incident
    levels = reads.standing_levels(store, incident_id, limits)
    if incident.resolution == Resolution.ACCEPTED:
        return note_incident(incident_id, remark or Remark(), store, limits)
    if incident.ended_at is not None or not levels:
        raise ApiError(Code.CONFLICT, "Only an open incident about a cohort's metric has a level to accept.")
    request_acceptance(store, *levels)
    return _act(store, incident_id, ActionKind.ACCEPT, remark or Remark(), limits)


def _act(store: Store, incident_id: str, kind: ActionKind, remark: Remark, limits: Values) -> Incident:
    act(store, incident_id, kind, author=remark.author or "", note=remark.note or "")
    return incident_model(find_incident(store, incident_id, limits))
