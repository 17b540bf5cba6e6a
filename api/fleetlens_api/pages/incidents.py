"""The list of incidents, an incident's page, and what is done from it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from fleetlens_analytics.incidents import reads
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_analytics.notifiers.deliveries import list_deliveries
from fleetlens_api import models
from fleetlens_api.dependencies import LimitsDep, SettingsDep, StoreDep
from fleetlens_api.incident_models import Id, Remark, incident_model
from fleetlens_api.pages.filters import Field
from fleetlens_api.pages.incident_charts import expected_band, rate_chart, runs_concerned, surroundings
from fleetlens_api.pages.periods import covering
from fleetlens_api.pages.rendering import render, see_other
from fleetlens_api.paging import Cursor
from fleetlens_api.routes import cohorts, incidents, silences
from fleetlens_core import lookup
from fleetlens_core.rows.incident import IncidentKind, IncidentStatus, Severity, Silence
from fleetlens_core.store import Store, Values

router = APIRouter()

_PAGE = 50
_MOST_FINDINGS = 10
_MOST_DELIVERIES = 20
_STATUSES = {
    "open": (IncidentStatus.OPEN, IncidentStatus.ACKNOWLEDGED),
    "ended": (IncidentStatus.RESOLVED, IncidentStatus.CLOSED),
}


class ActionForm(Remark):
    action: Literal["acknowledge", "silence", "unsilence", "accept", "close"]
    duration: Literal["1h", "4h", "1d", "7d"] = "4h"


@router.get("/incidents")
def show_incidents(
    request: Request,
    store: StoreDep,
    limits: LimitsDep,
    status: Literal["", "open", "ended"] = "",
    severity: Severity | Literal[""] = "",
    kind: IncidentKind | Literal[""] = "",
    agent: Field = "",
    cursor: Cursor = None,
) -> Response:
    page = incidents.list_incidents(
        store,
        limits,
        status=_STATUSES.get(status, ()),
        severity=(severity,) if severity else (),
        kind=(kind,) if kind else (),
        agent=(agent,) if agent else (),
        limit=_PAGE,
        cursor=cursor,
    )
    chosen = {"status": status, "severity": severity, "kind": kind, "agent": agent}
    choices = {"status": list(_STATUSES), "severity": list(Severity), "kind": list(IncidentKind)}
    return render(request, "incidents.html", page=page, cursor=cursor, chosen=chosen, choices=choices)


@router.get("/incidents/{incident_id}")
def show_incident(
    request: Request, incident_id: Id, store: StoreDep, settings: SettingsDep, limits: LimitsDep
) -> Response:
    view = incidents.find_incident(store, incident_id, limits)
    findings = _findings(store, incident_id, limits)
    scanned = [each for each in findings if each.evidence.get("series")]
    scanned.sort(key=lambda each: (each.metric != view.incident.metric, each.status != "active"))
    controls = next((each.controls for each in (*scanned, *findings) if each.controls), [])
    now = store.clock.now()
    runs = _runs(store, [*view.incident.examples, *controls], limits)
    examples = [runs[each] for each in view.incident.examples if each in runs]
    return render(
        request,
        "incident.html",
        incident=incident_model(view),
        period=covering(*surroundings(view.incident, now), now),
        concerned=runs_concerned(view.incident, settings),
        findings=findings,
        bands=[(finding, expected_band(finding)) for finding in scanned],
        rate=None if scanned else rate_chart(store, settings, view.incident),
        # The first is the one to open, and a trace that was not kept may have no spans left.
        examples=sorted(examples, key=lambda run: run.kept is False),
        controls=[runs[each] for each in controls if each in runs],
        earlier=[incident_model(each) for each in reads.earlier_occurrences(store, view.incident, limits)],
        deliveries=list_deliveries(store, incident_id=incident_id, limit=_MOST_DELIVERIES, limits=limits),
        may_accept=bool(_acceptable(findings)),
        silences=_own_silences(store, view, limits) if view.silenced_until else [],
    )


@router.post("/incidents/{incident_id}")
def act_on_incident(
    incident_id: Id,
    form: Annotated[ActionForm, Form()],
    store: StoreDep,
    settings: SettingsDep,
    limits: LimitsDep,
) -> Response:
    match form.action:
        case "acknowledge":
            incidents.acknowledge_incident(incident_id, store, limits, form)
        case "close":
            incidents.close_incident(incident_id, store, limits, form)
        case "silence":
            wanted = silences.IncidentSilence(duration=form.duration, author=form.author, note=form.note)
            silences.silence_incident(incident_id, wanted, store, limits)
        case "unsilence":
            for each in _own_silences(store, incidents.find_incident(store, incident_id, limits), limits):
                silences.delete_silence(each.id, store, limits)
        case "accept":
            for finding_id in _acceptable(_findings(store, incident_id, limits)):
                cohorts.accept_level(store, settings, finding_id)
            return see_other(f"/incidents/{incident_id}#accepted")
    return see_other(f"/incidents/{incident_id}")


def _findings(store: Store, incident_id: str, limits: Values) -> list[models.Finding]:
    found, _ = reads.incident_findings(store, incident_id, limit=_MOST_FINDINGS, limits=limits)
    return sorted(map(models.finding_model, found), key=lambda each: each.detected_at, reverse=True)


def _acceptable(findings: list[models.Finding]) -> list[str]:
    return [each.id for each in findings if each.status == "active" and "cannot_tell_from" in each.evidence]


def _own_silences(store: Store, view: reads.IncidentView, limits: Values) -> list[Silence]:
    """Those made for this incident or an earlier occurrence. A wider one is not this page's to end."""
    in_force = active_silences(store, limits=limits)
    return [each for each in in_force if each.cause and silenced_until(view.incident, [each])]


def _runs(store: Store, trace_ids: list[str], limits: Values) -> dict[str, models.Run]:
    keys = lookup.first_seen(store, trace_ids, limits)
    verdicts = lookup.verdicts(store, keys, limits)
    summaries = lookup.summaries(store, keys, limits)
    return {trace_id: models.run_model(run, verdicts.get(trace_id)) for trace_id, run in summaries.items()}
