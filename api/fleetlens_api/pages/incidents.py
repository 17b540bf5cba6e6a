"""The list of incidents, an incident's page, and what is done from it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from fleetlens_analytics.alerts.deliveries import list_deliveries, silenced
from fleetlens_analytics.incidents import reads
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_api import models
from fleetlens_api.dependencies import LimitsDep, SettingsDep, StoreDep
from fleetlens_api.models.incident import Id, IncidentDetail, Remark
from fleetlens_api.models.kinds import IncidentKind
from fleetlens_api.pages.filters import Field
from fleetlens_api.pages.incident_charts import expected_band, rate_chart, runs_concerned, surroundings
from fleetlens_api.pages.periods import covering
from fleetlens_api.pages.rendering import render, see_other
from fleetlens_api.paging import Cursor
from fleetlens_api.routes import incidents, silences
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident import IncidentStatus, Severity, Silence
from fleetlens_core.model.incident_notification import Notification
from fleetlens_core.queries import lookup
from fleetlens_core.store import Store, Values

router = APIRouter()

_PAGE = 50
_MOST_FINDINGS = 10
_MOST_DELIVERIES = 20
_MOST_COUNTED = 10
_STATUSES = {
    "open": (IncidentStatus.OPEN, IncidentStatus.ACKNOWLEDGED),
    "ended": (IncidentStatus.RESOLVED, IncidentStatus.CLOSED),
}


class ActionForm(Remark):
    action: Literal["acknowledge", "silence", "unsilence", "accept", "close", "note"]
    duration: Literal["1h", "4h", "1d", "7d"] = "4h"


@dataclass(frozen=True)
class Entry:
    """One line of an incident's history."""

    at: datetime
    kind: Literal["opened", "delivery", "held_back", "action", "ended"]
    item: object = None


@router.get("/incidents")
def show_incidents(
    request: Request,
    store: StoreDep,
    limits: LimitsDep,
    status: Literal["", "open", "ended"] = "",
    severity: Severity | Literal[""] = "",
    kind: IncidentKind | Literal[""] = "",
    agent: Field = "",
    flood_id: Id | None = None,
    cursor: Cursor = None,
) -> Response:
    page = incidents.list_incidents(
        store,
        limits,
        status=_STATUSES.get(status, ()),
        severity=(severity,) if severity else (),
        kind=(kind,) if kind else (),
        agent=(agent,) if agent else (),
        flood_id=flood_id,
        limit=_PAGE,
        cursor=cursor,
    )
    chosen = {"status": status, "severity": severity, "kind": kind, "agent": agent}
    choices = {"status": list(_STATUSES), "severity": list(Severity), "kind": list(IncidentKind)}
    return render(
        request, "incidents.html", page=page, cursor=cursor, chosen=chosen, choices=choices, flood_id=flood_id
    )


@router.get("/incidents/{incident_id}")
def show_incident(
    request: Request, incident_id: Id, store: StoreDep, settings: SettingsDep, limits: LimitsDep
) -> Response:
    view = incidents.find_incident(store, incident_id, limits)
    incident = incidents.incident_detail(store, view, limits)
    findings = _findings(store, incident_id, limits)
    deliveries = list_deliveries(store, incident_id=incident_id, limit=_MOST_DELIVERIES, limits=limits)
    is_flood = view.incident.is_flood
    scanned = [each for each in findings if each.evidence.get("series")]
    scanned.sort(key=lambda each: (each.metric != view.incident.metric, each.status != "active"))
    controls = next((each.controls for each in (*scanned, *findings) if each.controls), [])
    now = store.clock.now()
    runs = _runs(store, [*view.incident.examples, *controls], limits)
    examples = [runs[each] for each in view.incident.examples if each in runs]
    return render(
        request,
        "incident.html",
        incident=incident,
        period=covering(*surroundings(view.incident, now), now),
        concerned=runs_concerned(view.incident, settings),
        findings=findings,
        bands=[(finding, expected_band(finding)) for finding in scanned],
        rate=None if scanned else rate_chart(store, settings, view.incident),
        # The first is the one to open, and a trace that was not kept may have no spans left.
        examples=sorted(examples, key=lambda run: run.kept is False),
        controls=[runs[each] for each in controls if each in runs],
        history=_history(incident, deliveries),
        silenced=silenced(store, deliveries, limits),
        counted=incidents.list_incidents(store, limits, flood_id=incident_id, limit=_MOST_COUNTED)
        if is_flood
        else None,
        may_accept=view.incident.standing and bool(reads.standing_levels(store, incident_id, limits)),
        silences=_own_silences(store, view, limits) if view.silenced_until else [],
    )


@router.post("/incidents/{incident_id}")
def act_on_incident(
    incident_id: Id,
    form: Annotated[ActionForm, Form()],
    store: StoreDep,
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
            own = _own_silences(store, incidents.find_incident(store, incident_id, limits), limits)
            for number, each in enumerate(own):
                silences.delete_silence(
                    each.id, store, limits, Remark(author=form.author) if number else form
                )
            if not own:  # it ran out while the note was being written
                incidents.note_incident(incident_id, form, store, limits)
        case "accept":
            incidents.accept_incident(incident_id, store, limits, form)
        case "note":
            incidents.note_incident(incident_id, form, store, limits)
    return see_other(f"/incidents/{incident_id}")


def _findings(store: Store, incident_id: str, limits: Values) -> list[models.Finding]:
    found, _ = reads.incident_findings(store, incident_id, limit=_MOST_FINDINGS, limits=limits)
    return sorted(map(models.finding_model, found), key=lambda each: each.detected_at, reverse=True)


def _history(incident: IncidentDetail, deliveries: list[Notification]) -> list[Entry]:
    """Entries of the same instant stay in this order, which puts causes first."""
    entries = [Entry(incident.opened_at, "opened")]
    entries += [Entry(each.created_at, "action", each) for each in incident.actions]
    if incident.ended_at and not any(each.created_at == incident.ended_at for each in incident.actions):
        entries.append(Entry(incident.ended_at, "ended"))
    entries += [Entry(each.created_at, "held_back", each) for each in incident.held_back]
    entries += [Entry(to_datetime(each.created_at), "delivery", each) for each in reversed(deliveries)]
    return sorted(entries, key=lambda entry: entry.at)


def _own_silences(store: Store, view: reads.IncidentView, limits: Values) -> list[Silence]:
    """Those made for this incident or an earlier occurrence. A wider one is not this page's to end."""
    in_force = active_silences(store, limits=limits)
    return [each for each in in_force if each.cause and silenced_until(view.incident, [each])]


def _runs(store: Store, trace_ids: list[str], limits: Values) -> dict[str, models.Run]:
    keys = lookup.first_seen(store, trace_ids, limits)
    verdicts = lookup.verdicts(store, keys, limits)
    summaries = lookup.summaries(store, keys, limits)
    return {trace_id: models.run_model(run, verdicts.get(trace_id)) for trace_id, run in summaries.items()}
