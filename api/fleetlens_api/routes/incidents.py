"""Routes for findings, incidents, silences, alert deliveries and the log of actions."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from fleetlens_analytics.explanations.report import Explanation
from fleetlens_api.dependencies import CallerDep, RemarkDep, SettingsDep, StoreDep
from fleetlens_api.models.base import DEFAULT_LIMIT, Cursor, Id, Limit, Page, Since, Text, Until
from fleetlens_api.models.findings import Finding, FindingQuery
from fleetlens_api.models.incidents import (
    Delivery,
    Incident,
    IncidentDetail,
    IncidentQuery,
    IncidentSilence,
    LoggedAction,
    NewSilence,
    Remark,
    Silence,
)
from fleetlens_api.services import actions, alerts, explanations, findings, incidents, regression_set
from fleetlens_api.services.actions import signed
from fleetlens_core.model.notification import DeliveryState

router = APIRouter()


class JsonLines(StreamingResponse):
    media_type = "application/x-ndjson"


@router.get("/findings", tags=["findings"])
def list_findings(
    store: StoreDep, settings: SettingsDep, query: Annotated[FindingQuery, Query()]
) -> Page[Finding]:
    """List findings about runs and cohorts, newest first. `since` and `until` apply to `detected_at`."""
    return findings.list_findings(store, settings, query)


@router.get("/findings/{finding_id}", tags=["findings"])
def get_finding(store: StoreDep, settings: SettingsDep, finding_id: Text) -> Finding:
    """Get one finding, with its evidence."""
    return findings.get_finding(store, settings, finding_id)


@router.post("/findings/{finding_id}/accept", tags=["cohorts"], status_code=202)
def accept_level(store: StoreDep, settings: SettingsDep, finding_id: Text, remark: RemarkDep) -> Finding:
    """Accept the new level of a cohort's metric as normal.

    The cohort scan resolves the finding the next time that it runs.
    """
    return findings.accept_level(store, settings, finding_id, remark)


@router.get("/incidents", tags=["incidents"])
def list_incidents(
    store: StoreDep, settings: SettingsDep, query: Annotated[IncidentQuery, Query()]
) -> Page[Incident]:
    """List the incidents that were open at some time in the range, most recently opened first."""
    return incidents.list_incidents(store, settings, query)


@router.get("/incidents/{incident_id}", tags=["incidents"])
def get_incident(store: StoreDep, settings: SettingsDep, incident_id: Id) -> IncidentDetail:
    """Get one incident, with its earlier occurrences and their notes."""
    return incidents.get_incident(store, settings, incident_id)


@router.get("/incidents/{incident_id}/explanation", tags=["incidents"])
def explain_incident(store: StoreDep, settings: SettingsDep, incident_id: Id) -> Explanation:
    """Say what changed, what the bad runs share, who is affected, and whether the fix worked."""
    return explanations.explain_incident(store, settings, incident_id)


@router.get("/incidents/{incident_id}/regression-set", tags=["incidents"], response_class=JsonLines)
def export_regression_set(store: StoreDep, settings: SettingsDep, incident_id: Id) -> JsonLines:
    """Download the incident's kept bad runs as JSON Lines of task, input, output, scores and ids.

    It has at most the first 10,000. The header `Fleetlens-Bad-Runs` counts all the bad runs, kept or not.
    """
    found = regression_set.export_regression_set(store, settings, incident_id)
    headers = {
        "Content-Disposition": 'attachment; filename="regression-set.jsonl"',
        "Fleetlens-Bad-Runs": str(found.bad_runs),
    }
    return JsonLines(found.lines, headers=headers)


@router.get("/incidents/{incident_id}/findings", tags=["incidents"])
def list_incident_findings(
    store: StoreDep,
    settings: SettingsDep,
    incident_id: Id,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Page[Finding]:
    """List the findings of an incident, sorted by id."""
    return incidents.list_incident_findings(store, settings, incident_id, limit=limit, cursor=cursor)


@router.post("/incidents/{incident_id}/acknowledge", tags=["incidents"])
def acknowledge_incident(
    store: StoreDep, settings: SettingsDep, incident_id: Id, remark: RemarkDep
) -> Incident:
    """Record that someone is working on an incident. The incident can still escalate and resolve."""
    return incidents.acknowledge_incident(store, settings, incident_id, remark)


@router.post("/incidents/{incident_id}/close", tags=["incidents"])
def close_incident(store: StoreDep, settings: SettingsDep, incident_id: Id, remark: RemarkDep) -> Incident:
    """End an incident. If it has already ended, only add the note. Later occurrences show the note."""
    return incidents.close_incident(store, settings, incident_id, remark)


@router.post("/incidents/{incident_id}/note", tags=["incidents"])
def note_incident(
    store: StoreDep, settings: SettingsDep, caller: CallerDep, incident_id: Id, remark: Remark
) -> Incident:
    """Add a note to an incident without changing its status. Later occurrences show the note."""
    return incidents.note_incident(store, settings, incident_id, signed(remark, caller))


@router.post("/incidents/{incident_id}/accept", tags=["incidents"])
def accept_incident(store: StoreDep, settings: SettingsDep, incident_id: Id, remark: RemarkDep) -> Incident:
    """Accept the new metric level in each of the incident's findings as normal, and end the incident."""
    return incidents.accept_incident(store, settings, incident_id, remark)


@router.get("/silences", tags=["silences"])
def list_silences(
    store: StoreDep, settings: SettingsDep, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Page[Silence]:
    """List the active silences, newest first."""
    return alerts.list_silences(store, settings, limit=limit, cursor=cursor)


@router.post("/silences", tags=["silences"], status_code=201)
def create_silence(store: StoreDep, caller: CallerDep, body: NewSilence) -> Silence:
    """Mute the alerts of incidents by kind, agent and environment, for example during planned work."""
    return alerts.create_silence(store, signed(body, caller))


@router.post("/incidents/{incident_id}/silence", tags=["silences"], status_code=201)
def silence_incident(
    store: StoreDep, settings: SettingsDep, caller: CallerDep, incident_id: Id, body: IncidentSilence
) -> Silence:
    """Mute the alerts of one incident, and of later occurrences of the same problem."""
    return alerts.silence_incident(store, settings, incident_id, signed(body, caller))


@router.delete("/silences/{silence_id}", tags=["silences"])
def delete_silence(store: StoreDep, settings: SettingsDep, silence_id: Id, remark: RemarkDep) -> Silence:
    """End a silence now. The alerts that it muted are then sent, if their incidents are still open."""
    return alerts.end_silence(store, settings, silence_id, remark)


@router.get("/deliveries", tags=["deliveries"])
def list_deliveries(
    store: StoreDep,
    settings: SettingsDep,
    incident_id: Id | None = None,
    destination: Text | None = None,
    state: DeliveryState | None = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Page[Delivery]:
    """List notifications and the attempts to deliver them, newest first."""
    return alerts.list_deliveries(
        store,
        settings,
        incident_id=incident_id,
        destination=destination,
        state=state,
        limit=limit,
        cursor=cursor,
    )


@router.get("/actions", tags=["actions"])
def list_actions(
    store: StoreDep,
    settings: SettingsDep,
    author: Text | None = None,
    since: Since = None,
    until: Until = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Page[LoggedAction]:
    """List who did what, newest first: every successful write that needs `respond` or `admin`."""
    return actions.list_actions(
        store, settings, author=author, since=since, until=until, limit=limit, cursor=cursor
    )
