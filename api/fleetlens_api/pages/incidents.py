"""The list and detail pages for incidents and findings, and the form to act on an incident."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from fleetlens_api.dependencies import CallerDep, SettingsDep, StoreDep, stop_list_of, store_of
from fleetlens_api.models.base import Cursor, FindingKind, Id, IncidentKind, Text
from fleetlens_api.models.findings import FindingQuery, FindingSort
from fleetlens_api.models.incidents import Delivery, IncidentDetail, IncidentQuery, IncidentSilence, Remark
from fleetlens_api.pages.forms import FormRoute, Mistake, on_mistake
from fleetlens_api.pages.incident_charts import affected_dimensions, chart_range, cohort_chart, rate_chart
from fleetlens_api.pages.parameters import FormText, period_covering
from fleetlens_api.pages.rendering import redirect, render
from fleetlens_api.services import alerts, incidents, stops
from fleetlens_api.services.actions import signed
from fleetlens_api.services.explanations import BackgroundExplanations
from fleetlens_api.services.findings import get_finding, list_findings
from fleetlens_api.services.runs import find_runs
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import IncidentStatus, Severity
from fleetlens_core.model.kinds import FINDING_KINDS, Kind
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

router = APIRouter(route_class=FormRoute)

_EXPLANATIONS = BackgroundExplanations()
_PAGE_SIZE = 50
_MAX_FINDINGS = 10
_MAX_DELIVERIES = 20
_MAX_FLOOD_INCIDENTS = 10
_STATUS_FILTERS = {"open": incidents.ONGOING, "ended": (IncidentStatus.RESOLVED, IncidentStatus.CLOSED)}


class ActionForm(Remark):
    action: Literal["acknowledge", "silence", "unsilence", "accept", "close", "note", "stop"]
    duration: Literal["1h", "4h", "1d", "7d"] = "4h"


@dataclass(frozen=True)
class HistoryEntry:
    """One line of an incident's history."""

    at: datetime
    kind: Literal["opened", "delivery", "held_back", "action", "ended"]
    item: object = None


@router.get("/incidents")
def show_incidents(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    status: Literal["", "open", "ended"] = "",
    severity: Severity | Literal[""] = "",
    kind: IncidentKind | Literal[""] = "",
    agent: FormText = "",
    flood_id: Id | None = None,
    cursor: Cursor = None,
) -> Response:
    query = IncidentQuery(
        status=list(_STATUS_FILTERS.get(status, ())),
        severity=[severity] if severity else [],
        kind=[kind] if kind else [],
        agent=[agent] if agent else [],
        flood_id=flood_id,
        limit=_PAGE_SIZE,
        cursor=cursor,
    )
    return render(
        request,
        "incidents.html",
        page=incidents.list_incidents(store, settings, query),
        cursor=cursor,
        chosen={"status": status, "severity": severity, "kind": kind, "agent": agent},
        choices={"status": list(_STATUS_FILTERS), "severity": list(Severity), "kind": list(Kind)},
        flood_id=flood_id,
    )


@router.get("/incidents/{incident_id}")
def show_incident(request: Request, store: StoreDep, settings: SettingsDep, incident_id: Id) -> Response:
    return _render_incident(request, store, settings, incident_id)


def _show_again(request: Request, mistake: Mistake) -> Response:
    settings, incident_id = request.app.state.settings, request.path_params["incident_id"]
    return _render_incident(request, store_of(request), settings, incident_id, mistake)


def _render_incident(
    request: Request, store: Store, settings: Settings, incident_id: str, mistake: Mistake | None = None
) -> Response:
    view = incidents.require_incident(store, settings, incident_id)
    incident = incidents.incident_detail(store, settings, view)
    findings = incidents.sample_findings(store, settings, view, _MAX_FINDINGS)
    # An incident about single runs may explain a regression, whose cohort is then not to blame.
    main = [each for each in findings if view.incident.standing or each.trace_id]
    charted = [finding for finding in main if finding.metric_series]
    charted.sort(key=lambda each: (each.metric != incident.metric, each.status is not FindingStatus.ACTIVE))
    controls = next((each.controls for each in (*charted, *main) if each.controls), [])
    runs = find_runs(store, settings, [*incident.examples, *controls])
    examples = [runs[trace_id] for trace_id in incident.examples if trace_id in runs]
    # The page's main button opens the first example, and a trace that was dropped may have no spans left.
    examples.sort(key=lambda run: run.kept is False)
    deliveries = alerts.list_deliveries(store, settings, incident_id=incident_id, limit=_MAX_DELIVERIES)
    in_flood = IncidentQuery(flood_id=incident_id, limit=_MAX_FLOOD_INCIDENTS)
    now = store.clock.now()
    return render(
        request,
        "incident.html",
        status=mistake.status if mistake else 200,
        mistake=mistake,
        incident=incident,
        explanation=_EXPLANATIONS.get(store, settings, view.incident),
        period=period_covering(*chart_range(view.incident, now), now),
        affected=affected_dimensions(view.incident, settings),
        findings=findings,
        cohort_charts=[(finding, cohort_chart(finding, settings)) for finding in charted],
        rate=None if charted else rate_chart(store, settings, view.incident),
        examples=examples,
        controls=[runs[trace_id] for trace_id in controls if trace_id in runs],
        history=_history(incident, deliveries.items),
        flood_incidents=incidents.list_incidents(store, settings, in_flood)
        if view.incident.is_flood
        else None,
        runs_to_stop=stops.count_runs_to_stop(store, settings, view.incident),
        may_accept=incidents.has_level_to_accept(store, settings, view),
        silences=alerts.own_silences(store, settings, view) if view.silenced_until else [],
    )


def _history(incident: IncidentDetail, deliveries: list[Delivery]) -> list[HistoryEntry]:
    """The sort is stable, so entries with the same time keep the order below, which puts causes first."""
    entries = [HistoryEntry(incident.opened_at, "opened")]
    entries += [HistoryEntry(each.created_at, "action", each) for each in incident.actions]
    if incident.ended_at and not any(each.created_at == incident.ended_at for each in incident.actions):
        entries.append(HistoryEntry(incident.ended_at, "ended"))
    entries += [HistoryEntry(each.created_at, "held_back", each) for each in incident.held_back]
    entries += [HistoryEntry(each.created_at, "delivery", each) for each in reversed(deliveries)]
    return sorted(entries, key=lambda entry: entry.at)


@router.post("/incidents/{incident_id}")
@on_mistake(_show_again)
def act_on_incident(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    caller: CallerDep,
    incident_id: Id,
    form: Annotated[ActionForm, Form()],
) -> Response:
    form = signed(form, caller)
    match form.action:
        case "acknowledge":
            incidents.acknowledge_incident(store, settings, incident_id, form)
        case "close":
            incidents.close_incident(store, settings, incident_id, form)
        case "accept":
            incidents.accept_incident(store, settings, incident_id, form)
        case "note":
            incidents.note_incident(store, settings, incident_id, form)
        case "stop":
            view = incidents.require_incident(store, settings, incident_id)
            stops.stop_incident(store, settings, stop_list_of(request), view, form)
        case "silence":
            silence = IncidentSilence(duration=form.duration, author=form.author, note=form.note)
            alerts.silence_incident(store, settings, incident_id, silence)
        case "unsilence":
            alerts.unsilence_incident(store, settings, incident_id, form)
    return redirect(f"/incidents/{incident_id}")


@router.get("/findings")
def show_findings(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    kind: FindingKind | Literal[""] = "",
    agent: FormText = "",
    sort: FindingSort = "-detected_at",
    cursor: Cursor = None,
) -> Response:
    kinds = [kind] if kind else []
    query = FindingQuery(kind=kinds, agent=agent or None, sort=sort, limit=_PAGE_SIZE, cursor=cursor)
    page = list_findings(store, settings, query)
    return render(request, "findings.html", page=page, query=query, kind=kind, kinds=FINDING_KINDS)


@router.get("/findings/{finding_id}")
def show_finding(request: Request, store: StoreDep, settings: SettingsDep, finding_id: Text) -> Response:
    finding = get_finding(store, settings, finding_id)
    chart = cohort_chart(finding, settings) if finding.metric_series else None
    return render(request, "finding.html", finding=finding, chart=chart)
