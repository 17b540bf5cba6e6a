"""Lets responders stop runs, and reports what the stopped runs then did."""

from collections import Counter
from collections.abc import Mapping

from fleetlens_analytics.incidents.actions import record_action
from fleetlens_analytics.incidents.reads import IncidentView
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.incidents import Remark
from fleetlens_api.models.stops import RunsStopped, RunStop, StopCounts
from fleetlens_api.services.runs import require_run
from fleetlens_api.services.stop_list import MAX_STOPS, StopList
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident import ActionKind, Incident
from fleetlens_core.model.owners import Owners
from fleetlens_core.model.run import State
from fleetlens_core.model.stop import Obedience, StopEvent, StopEventKind, StopReason, obedience
from fleetlens_core.queries.stops import insert_stop_events, read_stops, runs_of_incident
from fleetlens_core.queries.summaries.stopping import read_activity
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_COUNTED = 10_000
_ONLY_OTHERS_LEFT = (
    "No run was stopped: none of yours is left to stop. This incident also has runs that are outside your"
    " limits, or have not named their owner yet. They may be open. Ask someone whose access covers them."
)


def find_stop(store: Store, settings: Settings, trace_id: str) -> RunStop | None:
    limits = settings.queries.limits()
    if (stop := read_stops(store, [trace_id], limits).get(trace_id)) is None:
        return None
    return RunStop(
        reason=stop.reason,
        created_at=to_datetime(stop.created_at),
        author=stop.author or None,
        note=stop.note or None,
        withdrawn=stop.withdrawn,
        told_at=to_datetime(stop.told_at) if stop.told_at else None,
        obedience=obedience(stop, read_activity(store, [trace_id], limits).get(trace_id)),
    )


def get_stop(store: Store, settings: Settings, trace_id: str) -> RunStop:
    require_run(store, settings, trace_id)
    if (stop := find_stop(store, settings, trace_id)) is None:
        raise ApiError(Code.NOT_FOUND, f"Run {trace_id} has no stop.")
    return stop


def stop_run(store: Store, settings: Settings, stop_list: StopList, trace_id: str, remark: Remark) -> RunStop:
    """An incomplete run can be stopped too: it may only be waiting for a slow call."""
    run, _ = require_run(store, settings, trace_id)
    if run.state is State.COMPLETE:
        raise ApiError(Code.CONFLICT, "This run has already ended.")
    _stop(store, stop_list, {trace_id: run.owners}, remark.author, remark.note)
    return get_stop(store, settings, trace_id)


def stop_incident(
    store: Store, settings: Settings, stop_list: StopList, view: IncidentView, remark: Remark
) -> RunsStopped:
    """A limited caller stops only their own runs, whoever else has runs in the incident."""
    incident = view.incident
    if incident.standing or incident.is_flood:
        raise ApiError(Code.CONFLICT, "This incident is not about single runs, so it has none to stop.")
    runs, partial = _runs_to_stop(store, settings, incident.id, MAX_STOPS)
    if view.in_part and not runs:
        raise ApiError(Code.CONFLICT, _ONLY_OTHERS_LEFT)
    if view.shared:  # the caller may not write to the incident, so the note goes with their runs
        _stop(store, stop_list, runs, remark.author, remark.note)
    elif runs:
        # The note stays with the incident, because the runs may be several teams' and each can read its stop.
        record_action(store, incident.id, ActionKind.STOP, author=remark.author or "", note=remark.note or "")
        _stop(store, stop_list, runs, remark.author)
    return RunsStopped(stopped=len(runs), partial=partial, only_own=view.in_part)


def count_runs_to_stop(store: Store, settings: Settings, incident: Incident) -> int | None:
    """Return how many runs `stop_incident` would stop, or None if the incident has too many to count."""
    if incident.standing or incident.is_flood:
        return 0
    runs, partial = _runs_to_stop(store, settings, incident.id, _MAX_COUNTED)
    return None if partial else len(runs)


def count_stops(store: Store, settings: Settings, incident_id: str) -> StopCounts | None:
    """Return None if none of the incident's runs has a stop."""
    limits = settings.queries.limits()
    trace_ids = runs_of_incident(store, incident_id, _MAX_COUNTED + 1, limits)
    stops = read_stops(store, trace_ids[:_MAX_COUNTED], limits)
    activity = read_activity(store, stops, limits)
    for trace_id, run in activity.items():
        if run.ended_before(stops[trace_id]):
            del stops[trace_id]
    if not stops:
        return None
    counts = Counter(obedience(stop, activity.get(trace_id)) for trace_id, stop in stops.items())
    return StopCounts(
        runs=len(stops), partial=len(trace_ids) > _MAX_COUNTED, **{each: counts[each] for each in Obedience}
    )


def _runs_to_stop(
    store: Store, settings: Settings, incident_id: str, most: int
) -> tuple[dict[str, Owners], bool]:
    """Look at the incident's latest `most` runs. Also return whether it has more."""
    limits = settings.queries.limits()
    trace_ids = runs_of_incident(store, incident_id, most + 1, limits)
    activity = read_activity(store, trace_ids[:most], limits)
    runs = {each: run.owners for each, run in activity.items() if run.state is State.OPEN and not run.stopped}
    for trace_id, stop in read_stops(store, runs, limits).items():
        if stop.reason is StopReason.RESPONDER:
            del runs[trace_id]
    return runs, len(trace_ids) > most


def _stop(
    store: Store, stop_list: StopList, runs: Mapping[str, Owners], author: str | None, note: str | None = None
) -> None:
    now, kind = store.clock.now(), StopEventKind.RESPONDER
    events = [
        StopEvent(
            trace_id=each, kind=kind, created_at=now, author=author or "", note=note or "", owners=owners
        )
        for each, owners in runs.items()
    ]
    insert_stop_events(store, events)
    stop_list.expire()
