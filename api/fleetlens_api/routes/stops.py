"""Routes with which responders stop runs."""

from fastapi import APIRouter, Request

from fleetlens_api.dependencies import RemarkDep, SettingsDep, StoreDep, stop_list_of
from fleetlens_api.models.base import Id, TraceId
from fleetlens_api.models.stops import RunsStopped, RunStop
from fleetlens_api.services import stops
from fleetlens_api.services.incidents import require_incident

router = APIRouter(tags=["stops"])


@router.get("/runs/{trace_id}/stop")
def get_stop(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> RunStop:
    """Get the record of a run's stop: why, by whom, and whether the run obeyed."""
    return stops.get_stop(store, settings, trace_id)


@router.post("/runs/{trace_id}/stop")
def stop_run(
    request: Request, store: StoreDep, settings: SettingsDep, trace_id: TraceId, remark: RemarkDep
) -> RunStop:
    """Make a run's verdict say stop. This cannot be undone, and works only if the agent asks."""
    return stops.stop_run(store, settings, stop_list_of(request), trace_id, remark)


@router.post("/incidents/{incident_id}/stop")
def stop_incident(
    request: Request, store: StoreDep, settings: SettingsDep, incident_id: Id, remark: RemarkDep
) -> RunsStopped:
    """Stop the open runs that have a finding in the incident. Runs that join it later are not stopped."""
    view = require_incident(store, settings, incident_id)
    return stops.stop_incident(store, settings, stop_list_of(request), view, remark)
